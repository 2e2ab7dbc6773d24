"""Eager kernels on NumPy or CuPy arrays, built once and called often."""

from daskmap.api.batches import GemmBatch
from daskmap.api.stencils import StencilSweep
from daskmap.api.ttm import Ttm

__all__ = ["GemmBatch", "StencilSweep", "Ttm"]
