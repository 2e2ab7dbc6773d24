"""How much of a worker's memory a plan may take by default, and what is set aside for other uses.

Libraries that a worker has only just imported are not counted. dask.array imports CuPy and pydata sparse if they are
installed, which takes up to 200 MB.
"""

from daskmap.kernels.codegen.cpu import LLVM_BYTES
from daskmap.kernels.transfer import PINNED_BYTES

GPU_SHARE = 0.8
"""The share of a GPU's memory that a plan may take. Above it, Dask-CUDA starts to spill."""
POOL_SHARE = 0.9
"""The share of a GPU's memory that RMM's pool takes. The rest is for CUDA's contexts, and for cuBLAS and cuSOLVER."""
PAUSE_SHARE = 0.8
"""Dask pauses a worker whose process grows past this share of its memory limit."""
_SPILL_SHARE = 0.6
"""Dask spills a worker's data when that takes more than this share of its memory limit."""
_PROCESS_BYTES = 180 << 20
"""This much is set aside for Python, its libraries, BLAS's buffers and Dask's own state."""
_CUDA_BYTES = (1 << 30) + PINNED_BYTES
"""This much of a GPU worker's host is set aside for CUDA's libraries, and for the buffer that tiles pass through."""


def cpu_budget(limit: int) -> int:
    """Return the bytes that a plan may take of a worker's memory limit, so that Dask neither spills nor pauses."""
    before_pausing = max(PAUSE_SHARE * limit - _PROCESS_BYTES, limit / 16)
    return int(min(_SPILL_SHARE * limit, before_pausing))


def host_budget(limit: int) -> int:
    """Return the bytes of a GPU worker's host that tiles may take on their way to and from the GPU."""
    return cpu_budget(max(limit - _CUDA_BYTES, limit // 2))


def can_load_llvm(limit: int) -> bool:
    """Return whether a worker with this memory limit can hold LLVM beside a plan that takes its whole budget."""
    return cpu_budget(limit) + _PROCESS_BYTES + LLVM_BYTES <= PAUSE_SHARE * limit
