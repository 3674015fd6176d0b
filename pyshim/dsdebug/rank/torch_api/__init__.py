"""All that we use of torch's internals. Each module comes from the program's own import."""
