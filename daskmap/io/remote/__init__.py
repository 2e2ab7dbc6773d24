"""Reads and writes Zarr arrays in object stores, with many requests in flight."""
