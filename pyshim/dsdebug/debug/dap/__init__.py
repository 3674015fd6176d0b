"""The Debug Adapter Protocol front end."""
