"""The preload by which a Dask-CUDA worker is known."""
