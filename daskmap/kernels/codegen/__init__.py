"""The kernel generator. It writes formulas and loops as LLVM IR or as CUDA C, compiles them once and caches them.

Every kernel takes one block of eight-byte slots, which hold its addresses, extents, strides and scalars.
"""

from array import array
from collections.abc import Iterable

SLOT_BYTES = 8


def slots(integers: Iterable[int]) -> bytes:
    """Pack integers as a kernel's arguments, one to a slot."""
    return array("q", integers).tobytes()
