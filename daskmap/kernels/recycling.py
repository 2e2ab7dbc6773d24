"""Keeps the memory of freed arrays for new ones of the same size.

Dask starts its workers with a `malloc` that hands every block above 128 KiB back to the operating system. A new tile
then takes a page fault for each 4 KiB, which costs more than most kernels on tiles of a few MiB.
"""

import ctypes
import platform
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from daskmap.program.op import Array, DType

MIN_BYTES = 1 << 20
"""Smaller blocks are left to `malloc`."""
_MAX_BLOCKS = 64
_MIN_BYTES_IN_A_LOOP = 1 << 17
"""When several such blocks are freed together, `malloc` hands them back too."""
_SLACK_IN_A_LOOP = 1 / 2
"""The blocks of a chain are cut evenly, and so differ a little in size."""
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def keep_small_blocks() -> None:
    """Have glibc's `malloc` reuse the blocks below `MIN_BYTES`, and keep a few of them when they are freed."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, MIN_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * MIN_BYTES)


class SpareBlocks:
    """Blocks of memory that no array uses, oldest first.

    A block may come back in any thread and between any two statements, so there is no lock: whoever pops it owns it.
    """

    def __init__(self, least_bytes: int = MIN_BYTES, slack: float = 0.0) -> None:
        """Arrays under `least_bytes` are left to `malloc`. A block may exceed its array by the fraction `slack`."""
        self._least_bytes = least_bytes
        self._slack = slack
        self.limit = 0
        """The most bytes that are kept."""
        self._blocks: dict[int, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.copy().values())

    def empty(self, size: int, dtype: DType) -> Array:
        """Return an uninitialised vector, whose memory comes back here once it and all its views are gone."""
        nbytes = size * dtype.itemsize
        if nbytes < self._least_bytes or not self.limit:
            return np.empty(size, dtype)
        block = self._take(nbytes)
        # The memoryview makes each view refer to this vector, where NumPy would have it refer to the block.
        vector = np.frombuffer(block.data, dtype, size)
        weakref.finalize(vector, self._give_back, block).atexit = False
        return vector

    def set_limit(self, nbytes: int) -> None:
        """Keep at most so many bytes from now on."""
        is_lower = nbytes < self.limit
        self.limit = nbytes
        if is_lower:
            self._trim()

    def _take(self, nbytes: int) -> Array:
        for key, block in reversed(self._blocks.copy().items()):
            if nbytes <= block.nbytes <= nbytes * (1 + self._slack) and self._blocks.pop(key, None) is not None:
                return block
        return np.empty(nbytes, np.uint8)

    def _give_back(self, block: Array) -> None:
        if block.nbytes <= self.limit:
            self._blocks[id(block)] = block
            self._trim()

    def _trim(self) -> None:
        blocks = self._blocks.copy()
        excess_bytes = sum(block.nbytes for block in blocks.values()) - self.limit
        for position, (key, block) in enumerate(blocks.items()):
            if excess_bytes <= 0 and len(blocks) - position <= _MAX_BLOCKS:
                return
            self._blocks.pop(key, None)
            excess_bytes -= block.nbytes


spare_blocks = SpareBlocks()
"""Those of this process. A run on a worker sets their limit to what its present step leaves of the plan's peak."""


blocks_in_use: ContextVar[SpareBlocks] = ContextVar("blocks_in_use", default=spare_blocks)
"""Those from which the present kernel takes its arrays."""


@contextmanager
def recycled_in_a_loop(nbytes: int) -> Iterator[None]:
    """Keep up to so many bytes of what one trip of a loop frees, for the next.

    Each trip asks for arrays of about the same sizes, so the loop holds little more than one trip does.
    """
    blocks = SpareBlocks(_MIN_BYTES_IN_A_LOOP, _SLACK_IN_A_LOOP)
    blocks.set_limit(nbytes)
    token = blocks_in_use.set(blocks)
    try:
        yield
    finally:
        blocks_in_use.reset(token)
        blocks.set_limit(0)
