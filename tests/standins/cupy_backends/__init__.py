"""Without this file, an installed CuPy's package of this name would be found first."""
