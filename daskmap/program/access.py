"""Which parts of a tensor a box of an Op's index space touches.

An `Access` is a row of spans. Each span covers one or more axes of the tensor and fills one axis of the tile
that the kernel sees, with segments laid end to end. Spans compute on integers and on arrays of them alike,
so the mapper's tables and the lowered graph come from the same few lines.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskmap.program.box import Box, Shape, Slices, row_major_strides, volume
from daskmap.program.items import Ints, Items

Bounds = Sequence[Any] | Mapping[int, Any]
"""An integer, or an array of integers, for each index that the access depends on."""


class Stretch(NamedTuple):
    """Like `range`, over integers or arrays of them."""

    start: Any
    stop: Any
    step: int = 1


Segment = tuple[Stretch, ...]


@dataclass(frozen=True, slots=True)
class Along:
    """One axis, at `start + step * index`; at `start` alone if there is no index. The tile ascends."""

    index: int | None
    start: int = 0
    step: int = 1

    @property
    def indices(self) -> tuple[int, ...]:
        return () if self.index is None else (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        if self.index is None:
            return [(Stretch(self.start, self.start + 1),)]
        first, last = (self.start + self.step * i for i in (lo[self.index], hi[self.index] - 1))
        if self.step < 0:
            first, last = last, first
        return [(Stretch(first, last + 1, abs(self.step)),)]


@dataclass(frozen=True, slots=True)
class Wrapped:
    """One axis, at `(index - shift) % extent`, where 0 < shift < extent."""

    index: int
    shift: int
    extent: int

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = lo[self.index] - self.shift, hi[self.index] - self.shift
        return [
            (Stretch(start + self.extent, np.minimum(stop, 0) + self.extent),),
            (Stretch(np.maximum(start, 0), stop),),
        ]


@dataclass(frozen=True, slots=True)
class Clipped:
    """One axis, at `index - start`, as far as that lies within its extent."""

    index: int
    start: int
    extent: int

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Stretch(*(np.clip(end[self.index] - self.start, 0, self.extent) for end in (lo, hi))),)]


@dataclass(frozen=True, slots=True)
class Flattened:
    """Axes of `shape`, at the row-major position that `indices` have in `extents`.

    The box must be one run of such positions, which `Role.TRAILING` ensures.
    """

    indices: tuple[int, ...]
    extents: Shape
    shape: Shape

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        weights = list(zip(self.indices, row_major_strides(self.extents), strict=True))
        start = sum(lo[index] * stride for index, stride in weights)
        stop = sum((hi[index] - 1) * stride for index, stride in weights) + 1
        strides, rank = row_major_strides(self.shape), len(self.shape)
        segments = []
        # Finish the open row, then the open plane, ...; then take whole planes, whole rows, and the rest.
        for level in range(1 - rank, rank):
            axis = abs(level)
            end = stop - stop % strides[axis]
            if level < 0:
                end = np.minimum(end, start + -start % strides[axis - 1])
            end = np.maximum(end, start)
            at = [start // strides[a] % self.shape[a] for a in range(axis + 1)]
            segments.append(
                (
                    *(Stretch(position, position + 1) for position in at[:-1]),
                    Stretch(at[-1], at[-1] + (end - start) // strides[axis]),
                    *(Stretch(0, extent) for extent in self.shape[axis + 1 :]),
                )
            )
            start = end
        return segments


@dataclass(frozen=True, slots=True)
class Itemwise:
    """The first axis of a tensor of items. They go one for one with the index's own, from its item `first` on."""

    index: int
    own: Items
    items: Items
    first: int = 0

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def _at(self, point: Any) -> Any:
        return self.items.offsets.take(self.own.item_at(point) - self.first, mode="clip")

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        return [(Stretch(self._at(lo[self.index]), self._at(hi[self.index])),)]

    def longest(self, parts: Ints) -> Any:
        return self.own.largest(lambda item: self._at(self.own.offsets[item]), parts)


@dataclass(frozen=True, slots=True)
class Halo:
    """One axis, as far around the box as its steps along the index `time` reach.

    If the axis wraps and the two sides meet, it is all of the axis, from its start.
    """

    index: int
    time: int
    radius: int
    extent: int
    wraps: bool

    @property
    def indices(self) -> tuple[int, ...]:
        return (self.index,)

    def reach(self, lo: Any, hi: Any, steps: Any) -> tuple[Any, Any]:
        start, stop = lo - self.radius * steps, hi + self.radius * steps
        if not self.wraps:
            return np.maximum(start, 0), np.minimum(stop, self.extent)
        is_all = stop - start >= self.extent
        return np.where(is_all, 0, start), np.where(is_all, self.extent, stop)

    def segments(self, lo: Bounds, hi: Bounds) -> list[Segment]:
        start, stop = self.reach(lo[self.index], hi[self.index], hi[self.time] - lo[self.time])
        if not self.wraps:
            return [(Stretch(start, stop),)]
        inside = Stretch(np.maximum(start, 0), np.minimum(stop, self.extent))
        return [(Stretch(start + self.extent, self.extent),), (inside,), (Stretch(0, stop - self.extent),)]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        sides = 1 + (self.wraps | (parts[self.index] > 2))
        return np.minimum(lengths[self.index] + sides * self.radius * lengths[self.time], self.extent)

    def overlap(self, parts: Ints, steps: Any) -> Any:
        """In how many of the parts' footprints an element lies, on average."""
        length, width = self.extent / parts, self.radius * steps
        if self.wraps:
            return np.minimum(1 + 2 * width / length, parts)
        clipped = np.minimum(width // length, parts - 1)  # So many cuts are nearer to an end than the width.
        return 1 + (length * clipped * (clipped + 1) + 2 * width * (parts - 1 - clipped)) / self.extent


Span = Along | Wrapped | Clipped | Flattened | Itemwise | Halo
Axes = tuple[int | None, ...]
"""For each axis of a tensor, the index that runs along it; None for an axis of extent 1 that has none."""


def axes_with(wanted: Iterable[object], labels: Sequence[object]) -> Axes:
    """For each that is wanted, the axis that has it for its label, or None."""
    return tuple(labels.index(each) if each in labels else None for each in wanted)


@dataclass(frozen=True, slots=True)
class Footprint:
    shape: Shape
    """Of the tile."""
    parts: tuple[tuple[Box, Slices], ...]
    """Boxes of the tensor, each with the place in the tile that its elements fill in row-major order."""


@dataclass(frozen=True, slots=True)
class Access:
    spans: tuple[Span, ...]

    @classmethod
    def along(cls, axes: Sequence[int | None]) -> "Access":
        return cls(tuple(map(Along, axes)))

    @property
    def indices(self) -> tuple[int, ...]:
        """The indices that the footprint depends on. A diagonal's appears twice."""
        return tuple(index for span in self.spans for index in span.indices)

    @property
    def itemwise(self) -> Itemwise | None:
        return next((span for span in self.spans if isinstance(span, Itemwise)), None)

    @property
    def is_partial(self) -> bool:
        """Whether the tensor's size does not follow from its indices' extents. Each element is then read once."""
        return any(isinstance(span, Itemwise | Clipped) for span in self.spans)

    @property
    def halos(self) -> list[Halo]:
        """An access that has one has no other span with an index."""
        return [span for span in self.spans if isinstance(span, Halo)]

    def largest(self, lengths: Any, parts: Ints) -> Any:
        """Elements in the largest tile, given into how many parts each index is cut, and the longest of them."""
        if halos := self.halos:
            return math.prod(halo.longest(lengths, parts) for halo in halos)
        if span := self.itemwise:
            return span.longest(parts[span.index]) * lengths[list(self.indices[1:])].prod(axis=0)
        limits = [getattr(span, "extent", math.inf) for span in self.spans for _ in span.indices]
        sides = lengths[list(self.indices)]
        return (np.minimum(sides.T, limits).T if self.is_partial else sides).prod(axis=0)

    @property
    def is_additive(self) -> bool:
        """Whether the footprints of a box's parts, however it is cut, add up to the footprint of the box."""
        indices = self.indices
        return len(set(indices)) == len(indices) and not any(isinstance(s, Flattened | Halo) for s in self.spans)

    @property
    def axes(self) -> list[range]:
        """For each span, the axes of the tensor that it covers."""
        ends = itertools.accumulate((len(s.shape) if isinstance(s, Flattened) else 1 for s in self.spans), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def plain_axes(self, extents: Shape, shape: Shape) -> Axes | None:
        """The index along each axis, if the Op reads all of a tensor of `shape` just as it lies."""
        axes = tuple(s.index for s in self.spans if isinstance(s, Along) and (s.start, s.step) == (0, 1))
        covered = tuple(1 if index is None else extents[index] for index in axes)
        return axes if covered == shape and self.is_additive else None

    def footprint(self, box: Box) -> Footprint:
        lo, hi = [axis.start for axis in box], [axis.stop for axis in box]
        shape, rows = [], []
        for span in self.spans:
            filled, row = 0, []
            for segment in span.segments(lo, hi):
                part = tuple(range(*stretch) for stretch in segment)
                if size := volume(part):
                    row.append((part, slice(filled, filled + size)))
                    filled += size
            shape.append(filled)
            rows.append(row)
        parts = tuple(
            (tuple(axis for part, _ in choice for axis in part), tuple(place for _, place in choice))
            for choice in itertools.product(*rows)
        )
        return Footprint(tuple(shape), parts)
