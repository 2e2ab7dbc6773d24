"""Spans: the rules that say which elements along an axis of a tensor a box of an Op's indices reads.

A span computes on integers and on arrays of them alike. So the same few lines give the lowering its boxes, and the
mapper its tables over thousands of candidate mappings.

Further spans are in `index_spans.py`, `row_spans.py` and `symmetry/reach.py`. Only halos have code of their own in the
mapper, which chooses their rounds of time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from daskmap.program.box import Shape, row_major_strides
from daskmap.program.chunks import mean_length_read, most_chunks
from daskmap.program.items import Ints, Items

Bounds = Sequence[Any] | Mapping[int, Any]
"""An integer, or an array of integers, for each index that a span depends on."""


class Interval(NamedTuple):
    """Like `range`, over integers or arrays of them. It is empty if it stops before it starts."""

    start: Any
    stop: Any
    step: int = 1


Segment = tuple[Interval, ...]
"""A box of the tensor, with an interval for each axis that the span covers."""


class RoundCuts(NamedTuple):
    """How candidate mappings cut an Op. Each array has a row for each index, and a column for each candidate."""

    parts: Ints
    """Into how many parts the nodes, the devices and the rounds together cut an index."""
    lengths: Any
    """The length of the longest part."""
    extents: Ints
    grains: Ints


class Span(ABC):
    """One or more axes of a tensor, which fill one axis of the tile that a kernel is given.

    A new kind of span is a frozen dataclass with the three abstract members. The other members only sharpen the cost
    model, and their defaults are safe.
    """

    __slots__ = ()

    is_additive: ClassVar[bool] = False
    """Whether the parts of a box read disjoint elements, however the box is cut."""
    allows_rounds: ClassVar[bool] = False
    """Whether a tensor that the devices hold may be read through it in rounds, though it is not additive."""
    allows_following: ClassVar[bool] = False
    """Whether a step that reads through it may follow tiles, though it does not read its axis as it lies."""
    is_contiguous: ClassVar[bool] = False
    """Whether it has one segment, so that a tile can be read from storage without being joined from several."""
    is_partial: ClassVar[bool] = False
    """Whether it reads each element of its axis once, though the axis has another extent than the index."""
    is_halo: ClassVar[bool] = False
    """Whether neighbouring boxes read overlapping intervals, by as much as `overlap` says."""

    @property
    @abstractmethod
    def indices(self) -> tuple[int, ...]:
        """The Op's indices that run along it."""

    @abstractmethod
    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        """Return what the box from `lo` up to `hi` reads. The kernel's tile has these segments end to end."""

    @abstractmethod
    def longest(self, lengths: Any, parts: Ints) -> Any:
        """Return the most elements that one box reads, given each index's longest part and its number of parts."""

    @property
    def rank(self) -> int:
        """How many axes of the tensor it covers."""
        return 1

    @property
    def is_identity(self) -> bool:
        """Whether it reads the element at the index's own position, or else the first element."""
        return False

    @property
    def items(self) -> Items | None:
        """The items of unequal size between which its axis is cut, if there are any."""
        return None

    @property
    def stride(self) -> int:
        """The distance between neighbouring elements that it reads."""
        return 1

    def reading_range(self, extent: int) -> range:
        """Return the positions, along an index of this extent, at which it reads an element."""
        return range(extent)

    def cuts_for(self, cuts: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the cuts of its index that follow these of its axis, or None if its boxes do not cover the axis."""
        return cuts if self.is_identity else None

    def overlap(self, parts: Ints, lengths: Any) -> Any:
        """Return how many parts read an element, on average."""
        return 1.0

    def extra_pieces(self, inner_cuts: Any, tiles: Ints, boxes: Ints, lengths: Any) -> Any:
        """Return how many pieces the boxes gather along it, beyond one each.

        The axis lies in so many `tiles`, and `inner_cuts` of the cuts between those fall inside a box.
        """
        return inner_cuts

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        """Return how many times its own elements a box reads from storage, which gives only whole chunks."""
        return 1.0

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        """Return the most chunks that one box touches, given the chunks and the shape of the axes that it covers."""
        return math.prod(-(-extent // chunk) for extent, chunk in zip(shape, chunks, strict=True))


@dataclass(frozen=True, slots=True)
class Affine(Span):
    """Reads the element at `start + step * index`, or the one at `start` if there is no index.

    The tile ascends even if the step is negative.
    """

    index: int | None
    start: int = 0
    step: int = 1

    is_additive = True
    is_contiguous = True

    @property
    def indices(self) -> tuple[int, ...]:
        return () if self.index is None else (self.index,)

    @property
    def is_identity(self) -> bool:
        return self.start == 0 and self.step == 1

    @property
    def stride(self) -> int:
        return abs(self.step)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        if self.index is None:
            return [(Interval(self.start, self.start + 1),)]
        first = self.start + self.step * lo[self.index]
        last = self.start + self.step * (hi[self.index] - 1)
        if self.step < 0:
            first, last = last, first
        return [(Interval(first, last + 1, abs(self.step)),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return 1.0 if self.index is None else lengths[self.index]

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        if self.index is None:
            return min(chunk, extent)
        points = cuts.extents[self.index, 0]
        if not points:
            return 1.0
        parts = cuts.parts[self.index]
        length_read = mean_length_read(points, parts, cuts.grains[self.index], chunk)
        at_the_cuts = length_read * parts / points
        between_elements = min(abs(self.step), chunk)
        amplification = at_the_cuts * between_elements
        if points == extent:
            return amplification
        # However thin a slice is, each of its parts reads a chunk.
        return np.maximum(amplification, min(chunk, extent) * parts / points)

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        if self.index is None:
            return 1
        length = cuts.lengths[self.index]
        if self.is_identity and cuts.grains[self.index, 0] % chunks[0] == 0:
            touched = np.ceil(length / chunks[0])
        else:
            touched = most_chunks((length - 1) * abs(self.step) + 1, shape[0], chunks[0])
        return np.minimum(touched, length)


@dataclass(frozen=True, slots=True)
class Cyclic(Span):
    """Reads the element at `(index - shift) % extent`, as `roll` does. The shift lies between 0 and the extent."""

    index: int
    shift: int
    extent: int

    is_additive = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start = lo[self.index] - self.shift
        stop = hi[self.index] - self.shift
        wrapped = Interval(start + self.extent, np.minimum(stop, 0) + self.extent)
        rest = Interval(np.maximum(start, 0), stop)
        return [(wrapped,), (rest,)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return lengths[self.index]


@dataclass(frozen=True, slots=True)
class Clipped(Span):
    """Reads the element at `index - start` where that lies within the extent, as `concatenate` does."""

    index: int
    start: int
    extent: int

    is_additive = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start = np.clip(lo[self.index] - self.start, 0, self.extent)
        stop = np.clip(hi[self.index] - self.start, 0, self.extent)
        return [(Interval(start, stop),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.minimum(lengths[self.index], self.extent)

    def reading_range(self, extent: int) -> range:
        return range(self.start, self.start + self.extent)


@dataclass(frozen=True, slots=True)
class Flattened(Span):
    """Reads axes of `shape` at the row-major position that some indices have in their `extents`, as `reshape` does.

    A box must be one run of such positions, which `Role.TRAILING` ensures.
    """

    over: tuple[int, ...]
    extents: Shape
    shape: Shape

    @property
    def indices(self) -> tuple[int, ...]:
        return self.over

    @property
    def rank(self) -> int:
        return len(self.shape)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        weights = list(zip(self.over, row_major_strides(self.extents), strict=True))
        start = sum(lo[index] * stride for index, stride in weights)
        stop = sum((hi[index] - 1) * stride for index, stride in weights) + 1
        strides = row_major_strides(self.shape)
        segments = []
        # Finish the open row, then the open plane, ...; then take whole planes, whole rows, and the rest.
        for level in range(1 - self.rank, self.rank):
            axis = abs(level)
            end = stop - stop % strides[axis]
            if level < 0:
                end = np.minimum(end, start + -start % strides[axis - 1])
            end = np.maximum(end, start)
            *outer, first = (start // strides[each] % self.shape[each] for each in range(axis + 1))
            segments.append(
                (
                    *(Interval(position, position + 1) for position in outer),
                    Interval(first, first + (end - start) // strides[axis]),
                    *(Interval(0, extent) for extent in self.shape[axis + 1 :]),
                )
            )
            start = end
        return segments

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return lengths[list(self.over)].prod(axis=0)


@dataclass(frozen=True, slots=True)
class ItemSpan(Span):
    """Reads whole items of unequal size, such as the matrices of a batch, along the tensor's first axis.

    The tensor's items go one for one with those of the index, from the index's item `first` on.
    """

    index: int
    index_items: Items
    tensor_items: Items
    first: int = 0

    is_additive = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def items(self) -> Items:
        return self.tensor_items

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Interval(self._element_at(lo[self.index]), self._element_at(hi[self.index])),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        offsets = self.index_items.offsets
        return self.index_items.largest(lambda item: self._element_at(offsets[item]), parts[self.index])

    def _element_at(self, point: Any) -> Any:
        """Return where the tensor's item starts that goes with the index's item at this point."""
        item = self.index_items.item_at(point) - self.first
        return self.tensor_items.offsets.take(item, mode="clip")


@dataclass(frozen=True, slots=True)
class Halo(Span):
    """Reads as far around the box as a stencil reaches in the box's steps along the index `time`.

    If the axis wraps and the two sides meet, it reads all of the axis, from its start. The other spans of its Access
    are halos too, or have no index.
    """

    index: int
    time: int
    radius: int
    extent: int
    wraps: bool

    is_halo = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def reach(self, lo: Any, hi: Any, steps: Any) -> tuple[Any, Any]:
        """Return the start and the stop of what is read. On an axis that wraps, they may lie outside the extent."""
        start = lo - self.radius * steps
        stop = hi + self.radius * steps
        if not self.wraps:
            return np.maximum(start, 0), np.minimum(stop, self.extent)
        is_all = stop - start >= self.extent
        return np.where(is_all, 0, start), np.where(is_all, self.extent, stop)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = self.reach(lo[self.index], hi[self.index], hi[self.time] - lo[self.time])
        if not self.wraps:
            return [(Interval(start, stop),)]
        before = Interval(start + self.extent, self.extent)
        inside = Interval(np.maximum(start, 0), np.minimum(stop, self.extent))
        after = Interval(0, stop - self.extent)
        return [(before,), (inside,), (after,)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        sides = 1 + (self.wraps | (parts[self.index] > 2))
        halo_length = sides * self.radius * lengths[self.time]
        return np.minimum(lengths[self.index] + halo_length, self.extent)

    def overlap(self, parts: Ints, lengths: Any) -> Any:
        count = parts[self.index]
        length = self.extent / count
        width = self.radius * lengths[self.time]
        if self.wraps:
            return np.minimum(1 + 2 * width / length, count)
        cuts_near_an_end = np.minimum(width // length, count - 1)
        in_clipped_halos = length * cuts_near_an_end * (cuts_near_an_end + 1)
        in_full_halos = 2 * width * (count - 1 - cuts_near_an_end)
        return 1 + (in_clipped_halos + in_full_halos) / self.extent

    def extra_pieces(self, inner_cuts: Any, tiles: Ints, boxes: Ints, lengths: Any) -> Any:
        tiles_in_a_halo = np.ceil(self.radius * lengths[self.time] * tiles / self.extent)
        halos = 2 * (boxes - (boxes == 1 if self.wraps else 1))
        if_each_reads_all = boxes * (tiles - 1) + halos * self.wraps // 2
        return np.minimum(inner_cuts + halos * tiles_in_a_halo, if_each_reads_all)

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        return _amplification(self.longest(cuts.lengths, cuts.parts), chunk, self.extent)


@dataclass(frozen=True, slots=True)
class Blocks(Span):
    """Reads a block of `length` elements for each position of the index."""

    index: int
    length: int

    allows_following = True
    is_additive = True
    is_contiguous = True
    is_partial = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Interval(lo[self.index] * self.length, hi[self.index] * self.length),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return lengths[self.index] * self.length

    def cuts_for(self, cuts: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted({cut // self.length for cut in cuts}))

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        return _amplification(self.longest(cuts.lengths, cuts.parts), chunk, extent)

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self.longest(cuts.lengths, cuts.parts), shape[0], chunks[0])


@dataclass(frozen=True, slots=True)
class PreviousBlock(Span):
    """Of an axis with an element for each block of `length` positions, reads that of the last block before the box."""

    index: int
    length: int

    allows_rounds = True
    allows_following = True
    is_contiguous = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        blocks_before = lo[self.index] // self.length
        return [(Interval(np.maximum(blocks_before - 1, 0), blocks_before),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.ones_like(lengths[self.index])


@dataclass(frozen=True, slots=True)
class Lead(Span):
    """Reads what lies before the box in the block of `length` elements in which the box starts."""

    index: int
    length: int

    allows_rounds = True
    allows_following = True
    is_contiguous = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start = lo[self.index]
        return [(Interval(start - start % self.length, start),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return (parts[self.index] > 1) * (self.length - 1.0)

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        return _amplification(self.length, chunk, extent)

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self.length, shape[0], chunks[0])


@dataclass(frozen=True, slots=True)
class Window(Span):
    """For each position of the index, reads `width` elements from `step * index - before` on, within the extent."""

    index: int
    width: int
    before: int
    extent: int
    step: int = 1

    allows_rounds = True
    is_contiguous = True
    is_halo = True

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    @property
    def after(self) -> int:
        """How far a window reaches past its own position."""
        return self.width - 1 - self.before

    @property
    def keeps_positions(self) -> bool:
        """Whether each window has the element at its own position."""
        return self.step == 1 and 0 <= self.before < self.width

    def after_widening(self, reach: "Window") -> "Window":
        """Return the span that reads the windows of all the positions that `reach` covers."""
        width = self.width + self.step * (reach.width - 1)
        return Window(self.index, width, self.before + self.step * reach.before, self.extent, self.step)

    def reach(self, lo: Any, hi: Any) -> tuple[Any, Any]:
        """Return the start and the stop of these positions' windows, which may lie outside the extent."""
        return self.step * lo - self.before, self.step * (hi - 1) - self.before + self.width

    def covered(self, positions: range) -> range:
        """Return the elements that the windows at these positions read."""
        start, stop = self.reach(positions.start, positions.stop)
        return range(min(max(start, 0), self.extent), min(max(stop, 0), self.extent))

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = self.reach(lo[self.index], hi[self.index])
        return [(Interval(np.maximum(start, 0), np.minimum(stop, self.extent)),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        return np.minimum(self.step * (lengths[self.index] - 1) + self.width, self.extent)

    def overlap(self, parts: Ints, lengths: Any) -> Any:
        shared = min(max(self.width - self.step, 0), self.extent)
        return 1 + (parts[self.index] - 1) * shared / self.extent

    def extra_pieces(self, inner_cuts: Any, tiles: Ints, boxes: Ints, lengths: Any) -> Any:
        tiles_in_halos = sum(np.ceil(max(side, 0) * tiles / self.extent) for side in (self.before, self.after))
        return np.minimum(inner_cuts + (boxes - 1) * tiles_in_halos, boxes * (tiles - 1))

    def read_amplification(self, chunk: int, extent: int, cuts: RoundCuts) -> Any:
        return _amplification(self.longest(cuts.lengths, cuts.parts), chunk, extent)

    def chunks_touched(self, chunks: Shape, shape: Shape, cuts: RoundCuts) -> Any:
        return most_chunks(self.longest(cuts.lengths, cuts.parts), shape[0], chunks[0])


def _amplification(length: Any, chunk: int, extent: int) -> Any:
    """Return how many times its own length an interval reads from storage, if its ends fall anywhere in a chunk."""
    return np.minimum(length + chunk - 1, extent) / length
