"""NumPy's functions that are a few of the basic ones. Most are reached only through NumPy, or as methods."""
