"""The kernels of `daskmap.prepared`, which run at once on NumPy or CuPy arrays."""
