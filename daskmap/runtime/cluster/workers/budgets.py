"""How much of a worker's memory a plan may take by default, and what the rest has room for."""

from daskmap.kernels.codegen.cpu import LLVM_BYTES
from daskmap.kernels.transfer import PINNED_BYTES

GPU_SHARE = 0.8
"""Of a GPU's memory. Above it, Dask-CUDA starts to spill."""
POOL_SHARE = 0.9
"""Of a GPU's memory, for RMM's pool. The rest is for CUDA's contexts, and for cuBLAS and cuSOLVER."""
PAUSE_SHARE = 0.8
"""Of a worker's memory limit. Dask pauses a worker whose process grows past this."""
_SPILL_SHARE = 0.6
"""Dask spills data above it."""
_PROCESS_BYTES = 180 << 20
"""Set aside for Python, its libraries, BLAS's buffers and Dask's own state."""
_CUDA_BYTES = (1 << 30) + PINNED_BYTES
"""Set aside on a GPU worker's host for CUDA's libraries, and for the buffer through which tiles are copied."""


def cpu_budget(limit: int) -> int:
    return int(min(_SPILL_SHARE * limit, max(PAUSE_SHARE * limit - _PROCESS_BYTES, limit / 16)))


def host_budget(limit: int) -> int:
    """For the tiles that pass through the host's memory on their way to and from a worker's GPU."""
    return cpu_budget(max(limit - _CUDA_BYTES, limit // 2))


def has_room_for_llvm(limit: int) -> bool:
    return cpu_budget(limit) + _PROCESS_BYTES + LLVM_BYTES <= PAUSE_SHARE * limit
