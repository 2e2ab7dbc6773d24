"""NumPy's functions on Tensors. Each registers itself with `@implements`."""
