"""Runs of a sparse tensor's entries that sum to one row of a result: fibres, or pieces of long ones."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskmap.program.items import Items, equal_cuts, running_total

Indices = NDArray[np.signedinteger[Any]]

_MAX_ITEMS = 1 << 14
"""The mapper may cut between groups in at most this many places."""
_SHARES = 512
"""A group is split if it has more than one of this many equal shares of the entries."""
_NEVER_SPLIT = 64
"""A group with no more entries than this stays whole."""
_ROW_WORK = 1 / 16
"""If some rows are empty, each row counts as this much of an entry. Otherwise a run of empty rows could not be cut."""


def index_dtype(most: int) -> np.dtype[Any]:
    """Return the narrower of int32 and int64 that holds numbers up to `most`."""
    return np.dtype(np.int32 if most < 2**31 else np.int64)


class Lengths(NamedTuple):
    """Statistics of the number of entries in a group."""

    least: int
    mean: float
    most: int
    deviation: float
    changes: float
    """The share of groups that are not as long as the one before, which a processor's branches mispredict."""


class Groups:
    """A partition of a sequence of entries into consecutive runs, as the row pointers of CSR give it."""

    def __init__(self, offsets: Indices) -> None:
        """`offsets` has the position at which each group starts, and then the number of entries."""
        self.entries = int(offsets[-1])
        self.offsets = offsets.astype(index_dtype(self.entries), copy=False)
        self.ends = self.offsets[1:]
        self._padded: Groups | None = None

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
        sizes = self._sizes() if len(self) else np.zeros(1, int)
        return Lengths(
            least=int(sizes.min()),
            mean=self.entries / len(sizes),
            most=int(sizes.max()),
            deviation=float(sizes.std()),
            changes=np.count_nonzero(sizes[1:] != sizes[:-1]) / len(sizes),
        )

    @cached_property
    def items(self) -> tuple[Items, Items]:
        """The Items of the groups and of the entries. Both are cut between groups, at equal counts of entries."""
        row_work = 0.0 if self.lengths.least else _ROW_WORK
        work = self.offsets + np.arange(len(self) + 1) * row_work
        cuts = np.unique(equal_cuts(work, np.arange(_MAX_ITEMS + 1), _MAX_ITEMS))
        return Items(cuts, work[cuts]), Items(self.offsets[cuts].astype(np.int64), work[cuts])

    @cached_property
    def split(self) -> tuple["Groups", "Groups"] | None:
        """The entries grouped into short pieces, and those pieces grouped into these groups.

        It is None unless some group is too long for the devices to balance their work.
        """
        limit = max(self.entries // _SHARES, _NEVER_SPLIT)
        if self.lengths.most <= limit:
            return None
        piece_counts = -(-self._sizes().astype(np.int64) // limit)
        pieces_before = running_total(piece_counts)
        shifts = np.repeat(self.offsets[:-1] - limit * pieces_before[:-1], piece_counts)
        starts = shifts + limit * np.arange(pieces_before[-1])
        return Groups(np.append(starts, self.entries)), Groups(pieces_before)

    def with_empty_groups(self, positions: Indices, count: int) -> "Groups":
        """Return `count` groups, with these at the ascending `positions` and empty ones between them.

        The result is cached, so every call must give the same arguments.
        """
        if self._padded is None and count > len(self):
            lengths = np.zeros(count, self.offsets.dtype)
            lengths[positions] = self._sizes()
            self._padded = Groups(running_total(lengths))
        return self if self._padded is None else self._padded
