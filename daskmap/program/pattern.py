"""Where a sparse tensor has entries. Patterns stay on the client, and keep each layout that was asked of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskmap.program.box import Shape
from daskmap.program.groups import Groups, Indices, index_dtype
from daskmap.program.sorting import sorting

Order = tuple[int, ...]
"""Axes, slowest first."""


class Pattern:
    """Distinct coordinates in lexicographic order: a row for each axis, and a column for each entry.

    Entries that agree on all but the last axes are neighbours, so it is a hierarchy of fibres, and nothing is unfolded.
    """

    def __init__(self, coords: Indices, extents: Shape) -> None:
        self.coords, self.extents = coords, extents
        self._transposes: dict[Order, tuple[Pattern, Indices | None]] = {}
        self._levels: dict[int, tuple[Groups, Pattern]] = {}
        self._positions: dict[Order, Indices] = {}

    @classmethod
    def of(cls, coords: Sequence[Indices], values: NDArray[Any], extents: Shape) -> tuple["Pattern", NDArray[Any]]:
        """Of entries in any order. Those in one place are summed."""
        permutation = sorting(coords, extents, len(values))
        table = _table(coords, permutation, extents, len(values))
        values = values.copy() if permutation is None else values[permutation]
        if not (is_first := _changes(table)).all():
            starts = np.flatnonzero(is_first)
            table, values = table.take(starts, axis=1), np.add.reduceat(values, starts, dtype=values.dtype)
        return cls(table, extents), values

    def __len__(self) -> int:
        return self.coords.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.coords, self.extents)

    def matches(self, other: "Pattern") -> bool:
        return other is self or (self.extents == other.extents and np.array_equal(self.coords, other.coords))

    @property
    def density(self) -> float:
        return len(self) / max(math.prod(self.extents), 1)

    def transposed(self, order: Order) -> tuple["Pattern", Indices | None]:
        """With its axes in that order; and which entry each of the new ones is, unless none has moved."""
        if list(order) == sorted(order):
            return self, None
        if order not in self._transposes:
            rows, extents = [self.coords[axis] for axis in order], tuple(self.extents[axis] for axis in order)
            # A stable sort need not look at last axes that were in order already.
            keys = next(n for n in range(len(order)) if list(order[n:]) == sorted(order[n:]))
            permutation = sorting(rows[:keys], extents[:keys], len(self))
            self._transposes[order] = Pattern(_table(rows, permutation, extents, len(self)), extents), permutation
        return self._transposes[order]

    def fibres(self, depth: int) -> tuple[Groups, "Pattern"]:
        """The entries, grouped by their first `depth` coordinates; and the pattern of those groups."""
        if depth not in self._levels:
            starts = np.flatnonzero(_changes(self.coords[:depth]))
            heads = Pattern(self.coords[:depth].take(starts, axis=1), self.extents[:depth])
            self._levels[depth] = Groups(np.append(starts, len(self))), heads
        return self._levels[depth]

    def positions(self, axes: Order) -> Indices:
        """Where each entry lies in a row-major array that has these axes."""
        if axes not in self._positions:
            if len(axes) == 1:
                self._positions[axes] = self.coords[axes[0]]
            else:
                positions = np.zeros(len(self), np.int64)
                for axis in axes:
                    positions = positions * self.extents[axis] + self.coords[axis]
                self._positions[axes] = positions.astype(index_dtype(math.prod(self.extents[axis] for axis in axes)))
        return self._positions[axes]

    @cached_property
    def diagonal(self) -> tuple["Pattern", Indices]:
        """The entries whose last two coordinates are equal, without the last axis; and which they are."""
        picks = np.flatnonzero(self.coords[-1] == self.coords[-2])
        return Pattern(self.coords[:-1].take(picks, axis=1), self.extents[:-1]), picks


def _table(rows: Sequence[Indices], permutation: Indices | None, extents: Shape, count: int) -> Indices:
    table = np.empty((len(rows), count), index_dtype(max(extents, default=0)))
    for line, row in zip(table, rows, strict=True):
        line[:] = row if permutation is None else row.astype(table.dtype, order="C", copy=False)[permutation]
    return table


def _changes(coords: Indices) -> NDArray[np.bool_]:
    """Which columns differ from the one before."""
    differs = np.zeros(coords.shape[1], bool)
    differs[:1] = True
    for row in coords:
        differs[1:] |= row[1:] != row[:-1]
    return differs
