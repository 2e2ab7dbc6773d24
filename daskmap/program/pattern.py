"""Where a sparse tensor has entries. Patterns stay on the client, and cache each ordering that is asked of them.

A sparse product reads a pattern's tables as ordinary inputs, so the mapper, the lowering and recovery know nothing of
sparsity.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskmap.program.box import Shape
from daskmap.program.groups import Groups, Indices, index_dtype
from daskmap.program.sorting import sort_permutation

Order = tuple[int, ...]
"""Axes, slowest first."""


class Pattern:
    """Distinct coordinates in lexicographic order: a row for each axis, and a column for each entry.

    Entries that agree on all but the last axes are neighbours, so it is a hierarchy of fibres, and nothing is unfolded.
    """

    def __init__(self, coords: Indices, extents: Shape) -> None:
        self.coords = coords
        self.extents = extents
        self._transposes: dict[Order, tuple[Pattern, Indices | None]] = {}
        self._levels: dict[int, tuple[Groups, Pattern]] = {}
        self._positions: dict[Order, Indices] = {}

    @classmethod
    def of(cls, coords: Sequence[Indices], values: NDArray[Any], extents: Shape) -> tuple["Pattern", NDArray[Any]]:
        """Return the pattern and the values of entries given in any order. Entries at one place are summed."""
        permutation = sort_permutation(coords, extents, len(values))
        table = _stack_rows(coords, permutation, extents, len(values))
        values = values.copy() if permutation is None else values[permutation]
        is_first = _differs_from_previous(table)
        if not is_first.all():
            starts = np.flatnonzero(is_first)
            table = table.take(starts, axis=1)
            values = np.add.reduceat(values, starts, dtype=values.dtype)
        return cls(table, extents), values

    def __len__(self) -> int:
        return self.coords.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.coords, self.extents)

    def matches(self, other: "Pattern") -> bool:
        """Return whether the two have the same extents and coordinates."""
        if other is self:
            return True
        return self.extents == other.extents and np.array_equal(self.coords, other.coords)

    @property
    def density(self) -> float:
        return len(self) / max(math.prod(self.extents), 1)

    def transpose(self, order: Order) -> tuple["Pattern", Indices | None]:
        """Return the pattern with its axes in that order, and the old position of each entry, or None if none moved."""
        if list(order) == sorted(order):
            return self, None
        if order not in self._transposes:
            rows = [self.coords[axis] for axis in order]
            extents = tuple(self.extents[axis] for axis in order)
            # A stable sort need not look at last axes that were in order already.
            key_count = next(n for n in range(len(order)) if list(order[n:]) == sorted(order[n:]))
            permutation = sort_permutation(rows[:key_count], extents[:key_count], len(self))
            coords = _stack_rows(rows, permutation, extents, len(self))
            self._transposes[order] = Pattern(coords, extents), permutation
        return self._transposes[order]

    def fibres(self, depth: int) -> tuple[Groups, "Pattern"]:
        """Return the entries grouped by their first `depth` coordinates, and the pattern of those groups."""
        if depth not in self._levels:
            starts = np.flatnonzero(_differs_from_previous(self.coords[:depth]))
            heads = Pattern(self.coords[:depth].take(starts, axis=1), self.extents[:depth])
            self._levels[depth] = Groups(np.append(starts, len(self))), heads
        return self._levels[depth]

    def positions(self, axes: Order) -> Indices:
        """Return where each entry lies in a row-major array that has these axes."""
        if axes not in self._positions:
            if len(axes) == 1:
                self._positions[axes] = self.coords[axes[0]]
            else:
                positions = np.zeros(len(self), np.int64)
                for axis in axes:
                    positions = positions * self.extents[axis] + self.coords[axis]
                size = math.prod(self.extents[axis] for axis in axes)
                self._positions[axes] = positions.astype(index_dtype(size))
        return self._positions[axes]

    @cached_property
    def diagonal(self) -> tuple["Pattern", Indices]:
        """The pattern of the entries whose last two coordinates are equal, less the last axis, and their positions."""
        picks = np.flatnonzero(self.coords[-1] == self.coords[-2])
        return Pattern(self.coords[:-1].take(picks, axis=1), self.extents[:-1]), picks


def _stack_rows(rows: Sequence[Indices], permutation: Indices | None, extents: Shape, count: int) -> Indices:
    """Return the rows of coordinates as one narrow array, with the entries permuted."""
    table = np.empty((len(rows), count), index_dtype(max(extents, default=0)))
    for line, row in zip(table, rows, strict=True):
        if permutation is None:
            line[:] = row
        else:
            line[:] = row.astype(table.dtype, order="C", copy=False)[permutation]
    return table


def _differs_from_previous(coords: Indices) -> NDArray[np.bool_]:
    """Return a mask of the columns that differ from the one before. The first column counts as such."""
    differs = np.zeros(coords.shape[1], bool)
    differs[:1] = True
    for row in coords:
        differs[1:] |= row[1:] != row[:-1]
    return differs
