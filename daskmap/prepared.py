"""Eager kernels on NumPy or CuPy arrays, built once and called often.

They run in this process, without a plan. Their lazy forms are `daskmap.gemm_batch`, `daskmap.stencil` and
`daskmap.ttm`.
"""

from daskmap.api.batches.prepared import GemmBatch
from daskmap.api.sparse.prepared import Ttm
from daskmap.api.stencils.prepared import StencilSweep

__all__ = ["GemmBatch", "StencilSweep", "Ttm"]
