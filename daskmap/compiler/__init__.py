"""Turns expressions into an Executable. It knows nothing of Dask."""
