"""Fourier transforms of one tile, by SciPy on a CPU and by cuFFT on a GPU."""
