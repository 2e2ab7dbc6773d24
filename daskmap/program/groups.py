"""Runs of a sparse tensor's entries that sum to one row of a result: fibres, or pieces of long ones."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.items import Items, equal_cuts, running_total

Indices = NDArray[np.signedinteger[Any]]

_MOST_ITEMS = 1 << 14
"""Places at which the mapper may cut."""
_SHARES, _SHORT = 512, 64
"""A group is too long if it has more than one such share of the entries, and more than so many."""
_ROW = 1 / 16
"""The work of a row where some are empty, beside an entry's. Without it, a run of empty rows could not be cut."""


def index_dtype(most: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if most < 2**31 else np.int64)


class Lengths(NamedTuple):
    least: int
    mean: float
    most: int
    deviation: float
    changes: float
    """The share of groups that are not as long as the one before, which a processor's branches mispredict."""


class Groups:
    def __init__(self, offsets: Indices) -> None:
        """`offsets` has the entries before each group, and after the last."""
        self.entries = int(offsets[-1])
        self.offsets = offsets.astype(index_dtype(self.entries), copy=False)
        self.ends = self.offsets[1:]
        self._filled: Groups | None = None

    def __len__(self) -> int:
        return len(self.ends)

    def _sizes(self) -> Indices:
        return self.ends - self.offsets[:-1]

    @cached_property
    def rows(self) -> Indices:
        """The group of each entry."""
        return np.repeat(np.arange(len(self), dtype=index_dtype(len(self))), self._sizes())

    @cached_property
    def lengths(self) -> Lengths:
        each = self._sizes() if len(self) else np.zeros(1, int)
        changes = np.count_nonzero(each[1:] != each[:-1]) / len(each)
        return Lengths(int(each.min()), self.entries / len(each), int(each.max()), float(each.std()), changes)

    @cached_property
    def items(self) -> tuple[Items, Items]:
        """Of groups and of entries, which are cut alike: between groups, at equal counts of entries."""
        work = self.offsets + np.arange(len(self) + 1) * (0.0 if self.lengths.least else _ROW)
        cuts = np.unique(equal_cuts(work, np.arange(_MOST_ITEMS + 1), _MOST_ITEMS))
        return Items(cuts, work[cuts]), Items(self.offsets[cuts].astype(np.int64), work[cuts])

    @cached_property
    def split(self) -> tuple["Groups", "Groups"] | None:
        """If some group is too long for devices to balance: the entries in pieces, and the pieces in these groups."""
        if self.lengths.most <= (limit := max(self.entries // _SHARES, _SHORT)):
            return None
        counts = -(-self._sizes().astype(np.int64) // limit)
        before = running_total(counts)
        starts = np.repeat(self.offsets[:-1] - limit * before[:-1], counts) + limit * np.arange(before[-1])
        return Groups(np.append(starts, self.entries)), Groups(before)

    def filled(self, positions: Indices, count: int) -> "Groups":
        """At these ascending positions among `count`, with empty groups between. Groups have one such form."""
        if self._filled is None and count > len(self):
            lengths = np.zeros(count, self.offsets.dtype)
            lengths[positions] = self._sizes()
            self._filled = Groups(running_total(lengths))
        return self if self._filled is None else self._filled
