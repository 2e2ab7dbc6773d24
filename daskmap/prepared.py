"""Eager kernels on NumPy or CuPy arrays, built once and called often."""

from daskmap.api.batches import GemmBatch

__all__ = ["GemmBatch"]
