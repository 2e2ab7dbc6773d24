"""How much of a worker's memory a plan may take by default, and what the rest has room for."""

from daskmap.kernels.codegen.cpu import LLVM_BYTES

GPU_SHARE = 0.8
"""Of a GPU's memory. Above it, Dask-CUDA starts to spill."""
PAUSE_SHARE = 0.8
"""Of a worker's memory limit. Dask pauses a worker whose process grows past this."""
_SPILL_SHARE = 0.6
"""Dask spills data above it."""
_PROCESS_BYTES = 180 << 20
"""Set aside for Python, its libraries, BLAS's buffers and Dask's own state."""


def cpu_budget(limit: int) -> int:
    return int(min(_SPILL_SHARE * limit, max(PAUSE_SHARE * limit - _PROCESS_BYTES, limit / 16)))


def has_room_for_llvm(limit: int) -> bool:
    return cpu_budget(limit) + _PROCESS_BYTES + LLVM_BYTES <= PAUSE_SHARE * limit
