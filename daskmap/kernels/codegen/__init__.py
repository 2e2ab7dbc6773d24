"""The kernel generator: formulas and loops as LLVM IR and as CUDA, compiled once and cached.

Every kernel takes one block of eight-byte slots, which hold its addresses, extents, strides and scalars.
"""

import struct
from collections.abc import Iterable

from daskmap.kernels.arrays import on_gpu
from daskmap.program.op import Array


def address(array: Array) -> int:
    return array.data.ptr if on_gpu(array) else array.ctypes.data


def slots(integers: Iterable[int]) -> bytes:
    values = tuple(integers)
    return struct.pack(f"{len(values)}q", *values)
