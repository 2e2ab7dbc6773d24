"""Eager kernels on NumPy or CuPy arrays, built once and called often."""

from daskmap.api.eager.batch import GemmBatch
from daskmap.api.eager.stencil import StencilSweep
from daskmap.api.eager.ttm import Ttm

__all__ = ["GemmBatch", "StencilSweep", "Ttm"]
