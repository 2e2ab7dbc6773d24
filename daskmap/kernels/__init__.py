"""The kernels that compute one tile. They take and return NumPy or CuPy arrays, and know nothing of a cluster."""
