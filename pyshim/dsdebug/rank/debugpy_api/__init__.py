"""All that we use of debugpy's internals, and of pydevd inside it. Importing these loads neither."""
