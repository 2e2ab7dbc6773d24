"""`jit`: traces a function once, and runs the same Executable at each call."""
