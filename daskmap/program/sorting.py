"""Puts a sparse tensor's entries in lexicographic order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.box import Shape
from daskmap.program.groups import Indices, index_dtype

_BLOCK = 1 << 15
"""Keys that stay in the cache."""


def _ascend(rows: Sequence[Indices], count: int) -> bool:
    is_tied = np.ones(max(count - 1, 0), bool)
    for row in rows:
        if (is_tied & (row[1:] < row[:-1])).any():
            return False
        is_tied &= row[1:] == row[:-1]
    return True


class _Bits(NamedTuple):
    row: Indices
    first: int
    length: int


def _packed(fields: Sequence[_Bits], count: int) -> NDArray[np.int64]:
    keys = np.zeros(count, np.int64)
    for start in range(0, count, _BLOCK):
        block = keys[start : start + _BLOCK]
        for row, first, length in fields:
            block <<= length
            block |= row[start : start + _BLOCK] >> first & np.int64((1 << length) - 1)
    return keys


def sorting(rows: Sequence[Indices], extents: Shape, count: int) -> Indices | None:
    """The permutation of a stable lexicographic sort, or None if the entries are in order.

    NumPy sorts integers several times faster than it finds their order. So each pass packs as many bits of the
    coordinates as fit above an entry's position, the least significant first.
    """
    if _ascend(rows, count):
        return None
    low = count.bit_length()
    passes: list[list[_Bits]] = []
    room = 0
    for row, extent in zip(reversed(rows), reversed(extents), strict=True):
        done, bits = 0, max(extent - 1, 0).bit_length()
        while done < bits:
            if not room:
                passes.append([])
                room = 63 - low
            passes[-1].insert(0, _Bits(row, done, taken := min(bits - done, room)))
            done, room = done + taken, room - taken

    permutation = None
    for fields in passes:
        keys = _packed(fields, count) if permutation is None else _packed(fields, count)[permutation]
        keys <<= low
        keys |= np.arange(count, dtype=index_dtype(count))
        keys.sort()
        keys &= (1 << low) - 1
        permutation = keys.astype(index_dtype(count)) if permutation is None else permutation[keys]
    return permutation
