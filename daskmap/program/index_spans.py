"""The spans of assignments to slices, of masks, and of operands that only one position reads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.program.box import Shape
from daskmap.program.items import Ints, Items
from daskmap.program.spans import Bounds, Flattened, Interval, Segment, Span


@dataclass(frozen=True, slots=True)
class Placed(Span):
    """Reads element `n` where the index is `start + step * n`, as an assignment to a slice does."""

    index: int
    start: int
    step: int
    extent: int

    is_additive = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Interval(self._elements_before(lo[self.index]), self._elements_before(hi[self.index])),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.minimum(np.ceil(lengths[self.index] / self.step), self.extent)

    def reading_range(self, extent: int) -> range:
        return range(self.start, self.start + self.step * (self.extent - 1) + 1)

    def _elements_before(self, position: Any) -> Any:
        return np.minimum(np.maximum(-((self.start - position) // self.step), 0), self.extent)


@dataclass(frozen=True, slots=True)
class Selected(Span):
    """Reads the part of a mask's axes that holds its true elements of some numbers, which the index counts.

    The axes have this `shape`, and are taken in row-major order. Only the count of each block of that order is known,
    so the span reads whole blocks.
    """

    index: int
    shape: Shape
    block_length: int
    counts: Items
    """It has an item for each block, whose size is the block's count."""

    allows_rounds = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def run(self, lo: Any, hi: Any) -> tuple[Any, Any]:
        """Return the row-major start and stop of the blocks that hold the true elements from `lo` up to `hi`."""
        first_block = np.searchsorted(self.counts.offsets, lo, "right") - 1
        blocks_end = np.searchsorted(self.counts.offsets, hi)
        size = np.prod(self.shape)
        start = np.minimum(first_block * self.block_length, size)
        stop = np.minimum(blocks_end * self.block_length, size)
        return start, np.where(hi > lo, stop, start)[()]

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = self.run(lo[self.index], hi[self.index])
        return Flattened((0,), (int(np.prod(self.shape)),), self.shape).segments([start], [stop])

    def longest(self, lengths: Any, parts: Ints) -> Any:
        distinct, which = np.unique(np.ceil(lengths[self.index]).astype(np.int64), return_inverse=True)
        # A box reaches furthest if it starts at a block's last true element.
        starts = np.unique(self.counts.offsets)[1:, None] - 1
        start, stop = self.run(starts, np.minimum(starts + distinct, self.counts.offsets[-1]))
        return (stop - start).max(axis=0).astype(float)[which]


@dataclass(frozen=True, slots=True)
class OnlyAt(Span):
    """Reads all of its axes if the box has this position of the index, and otherwise nothing."""

    index: int
    position: int
    shape: Shape

    allows_rounds = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        has_position = (lo[self.index] <= self.position) & (self.position < hi[self.index])
        return [tuple(Interval(0 * has_position, extent * has_position) for extent in self.shape)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.full_like(lengths[self.index], math.prod(self.shape))

    def reading_range(self, extent: int) -> range:
        return range(self.position, self.position + 1)
