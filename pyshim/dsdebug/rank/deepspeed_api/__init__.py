"""All that we use of DeepSpeed's internals. Each module comes from the program's own import."""
