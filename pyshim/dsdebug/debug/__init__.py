"""A group of ranks as one debuggee, and the front ends that drive it."""
