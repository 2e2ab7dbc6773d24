"""Spans between one long axis and the rows into which it is folded."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.program.box import Shape
from daskmap.program.chunks import most_chunks
from daskmap.program.items import Ints
from daskmap.program.spans import Bounds, Flattened, Interval, RoundCuts, Segment, Span


@dataclass(frozen=True, slots=True)
class Rows(Span):
    """The index counts rows of `width` elements. This reads their elements, as far as those lie within the extent."""

    index: int
    width: int
    extent: int
    start: int = 0
    """Where along the axis the rows, and their extent, begin."""

    is_additive = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start = np.minimum(lo[self.index] * self.width, self.extent)
        stop = np.minimum(hi[self.index] * self.width, self.extent)
        return [(Interval(self.start + start, self.start + stop),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.minimum(lengths[self.index] * self.width, self.extent)

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        length = self.longest(cuts.lengths, cuts.parts)
        return np.minimum(length + chunk - 1, extent) / length

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self.longest(cuts.lengths, cuts.parts), shape[0], chunks[0])


@dataclass(frozen=True, slots=True)
class RowsAround(Span):
    """The index counts the elements of a matrix. This reads the rows that they lie in, and a `margin` of others."""

    index: int
    height: int
    width: int
    margin: int

    allows_rounds = True
    is_contiguous = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def rank(self) -> int:
        return 2

    def reach(self, elements: range) -> range:
        """Return the elements that are read for these."""
        start, stop = self._rows(elements.start, elements.stop)
        return range(start * self.width, stop * self.width)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Interval(*self._rows(lo[self.index], hi[self.index])), Interval(0, self.width))]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return self._most_rows(lengths) * self.width

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        # Each round reads its margins again.
        rows_read = np.minimum(self._most_rows(cuts.lengths) + chunk - 1, extent)
        return rows_read * self.width / cuts.lengths[self.index]

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self._most_rows(cuts.lengths), self.height, chunks[0]) * -(-self.width // chunks[1])

    def _rows(self, lo: Any, hi: Any) -> tuple[Any, Any]:
        start = lo // self.width - self.margin
        stop = -(-hi // self.width) + self.margin
        return np.maximum(start, 0), np.minimum(stop, self.height)

    def _most_rows(self, lengths: Any) -> Any:
        return np.minimum(np.ceil(lengths[self.index] / self.width) + 1 + 2 * self.margin, self.height)


@dataclass(frozen=True, slots=True)
class Groups(Span):
    """The index and the axis are each cut evenly into `count` groups. This reads each group that a box touches."""

    index: int
    index_extent: int
    extent: int
    count: int

    allows_rounds = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        first = self._group_at(lo[self.index])
        last = self._group_at(hi[self.index] - 1)
        return [(Interval(first * self.extent // self.count, (last + 1) * self.extent // self.count),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        groups = np.ceil((lengths[self.index] - 1) * self.count / self.index_extent) + 1
        return np.minimum(np.ceil(groups * self.extent / self.count), self.extent)

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        length = self.longest(cuts.lengths, cuts.parts)
        return np.minimum(length + chunk - 1, extent) / (cuts.lengths[self.index] * self.extent / self.index_extent)

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self.longest(cuts.lengths, cuts.parts), shape[0], chunks[0])

    def _group_at(self, position: Any) -> Any:
        return ((position + 1) * self.count - 1) // self.index_extent


@dataclass(frozen=True, slots=True)
class Unfolded(Span):
    """Reads two axes of this `shape` at the row-major position `index - start`, where that is not negative."""

    index: int
    start: int
    shape: Shape

    allows_rounds = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def rank(self) -> int:
        return 2

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = (np.maximum(bound[self.index] - self.start, 0) for bound in (lo, hi))
        return Flattened((0,), (math.prod(self.shape),), self.shape).segments([start], [stop])

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.minimum(lengths[self.index], math.prod(self.shape))

    def reading_range(self, extent: int) -> range:
        return range(self.start, extent)
