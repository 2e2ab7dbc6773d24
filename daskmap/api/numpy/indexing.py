"""NumPy's functions that gather and scatter elements."""
