"""Puts a sparse tensor's entries in lexicographic order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.box import Shape
from daskmap.program.groups import Indices, index_dtype

_BLOCK = 1 << 15
"""Keys are packed this many at a time, so that they stay in the cache."""
_KEY_BITS = 63
"""The bits of an int64 below its sign."""


def _is_sorted(rows: Sequence[Indices], count: int) -> bool:
    is_tied = np.ones(max(count - 1, 0), bool)
    for row in rows:
        if (is_tied & (row[1:] < row[:-1])).any():
            return False
        is_tied &= row[1:] == row[:-1]
    return True


class _BitField(NamedTuple):
    """Some bits of each entry's coordinate along one axis: `length` of them, from bit `first` upward."""

    row: Indices
    first: int
    length: int


def _pack_keys(fields: Sequence[_BitField], count: int) -> NDArray[np.int64]:
    """Return a sort key for each entry. The first field takes its most significant bits."""
    keys = np.zeros(count, np.int64)
    for start in range(0, count, _BLOCK):
        block = keys[start : start + _BLOCK]
        for row, first, length in fields:
            block <<= length
            block |= row[start : start + _BLOCK] >> first & np.int64((1 << length) - 1)
    return keys


def _split_into_passes(rows: Sequence[Indices], extents: Shape, bits_per_pass: int) -> list[list[_BitField]]:
    """Return the fields by which each pass sorts. The first pass has the least significant bits."""
    passes: list[list[_BitField]] = []
    free_bits = 0
    for row, extent in zip(reversed(rows), reversed(extents), strict=True):
        row_bits = max(extent - 1, 0).bit_length()
        first = 0
        while first < row_bits:
            if not free_bits:
                passes.append([])
                free_bits = bits_per_pass
            length = min(row_bits - first, free_bits)
            passes[-1].insert(0, _BitField(row, first, length))
            first += length
            free_bits -= length
    return passes


def sort_permutation(rows: Sequence[Indices], extents: Shape, count: int) -> Indices | None:
    """Return the permutation of a stable lexicographic sort, or None if the entries are in order.

    NumPy sorts integers several times faster than it finds their order. So each pass packs as many bits of the
    coordinates as fit above an entry's position, the least significant first.
    """
    if _is_sorted(rows, count):
        return None
    position_bits = count.bit_length()
    permutation = None
    for fields in _split_into_passes(rows, extents, _KEY_BITS - position_bits):
        keys = _pack_keys(fields, count)
        if permutation is not None:
            keys = keys[permutation]
        keys <<= position_bits
        keys |= np.arange(count, dtype=index_dtype(count))
        keys.sort()
        keys &= (1 << position_bits) - 1
        permutation = keys.astype(index_dtype(count)) if permutation is None else permutation[keys]
    return permutation
