"""Reads and writes Zarr arrays on a file system, and has what remote ones share with them."""
