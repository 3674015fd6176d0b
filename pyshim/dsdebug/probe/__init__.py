"""Short-lived child processes that ask the user's own interpreter a question."""
