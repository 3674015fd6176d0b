"""A running job: its supervisor, its registry and the protocol that reaches them."""
