"""Lazy forms of `numpy.linalg`."""
