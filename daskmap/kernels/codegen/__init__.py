"""The kernel generator: formulas and loops as LLVM IR and as CUDA, compiled once and cached.

Every kernel takes one block of eight-byte slots, which hold its addresses, extents, strides and scalars.
"""

from array import array
from collections.abc import Iterable


def slots(integers: Iterable[int]) -> bytes:
    return array("q", integers).tobytes()
