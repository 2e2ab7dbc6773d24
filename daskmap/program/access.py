"""Which parts of a tensor a box of an Op's index space touches."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.program.box import Box, Shape, Slices, volume
from daskmap.program.items import Ints, Items
from daskmap.program.spans import Affine, Span, Window

Axes = tuple[int | None, ...]
"""For each axis of a tensor, the index that runs along it; None for an axis of extent 1 that has none."""


def axes_with(wanted: Iterable[object], labels: Sequence[object]) -> Axes:
    """Return, for each wanted label, the axis that has it, or None."""
    return tuple(labels.index(each) if each in labels else None for each in wanted)


def project(box: Box, axes: Axes) -> Box:
    """Return the box of a tensor that has these indices along its axes."""
    return tuple(range(1) if index is None else box[index] for index in axes)


@dataclass(frozen=True, slots=True)
class Footprint:
    """What one box reads of a tensor, and where that goes in the kernel's tile."""

    shape: Shape
    """The shape of the tile."""
    parts: tuple[tuple[Box, Slices], ...]
    """Boxes of the tensor, each with the place in the tile that its elements fill in row-major order."""


@dataclass(frozen=True, slots=True)
class Access:
    """How an Op reads one tensor: a span for each axis of the tile that its kernel is given."""

    spans: tuple[Span, ...]

    @classmethod
    def along(cls, axes: Sequence[int | None]) -> "Access":
        """Return the access in which these indices run along the tensor's axes."""
        return cls(tuple(map(Affine, axes)))

    @property
    def indices(self) -> tuple[int, ...]:
        """The indices that the footprint depends on. The index of a diagonal appears twice."""
        return tuple(index for span in self.spans for index in span.indices)

    @property
    def axes(self) -> list[range]:
        """For each span, the axes of the tensor that it covers."""
        ends = itertools.accumulate((span.rank for span in self.spans), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    @property
    def items(self) -> Items | None:
        """The items of unequal size between which the tensor's first axis is cut, if there are any."""
        return self.spans[0].items if self.spans else None

    @property
    def is_additive(self) -> bool:
        """Whether the footprints of a box's parts, however it is cut, add up to the footprint of the box."""
        indices = self.indices
        return len(set(indices)) == len(indices) and all(span.is_additive for span in self.spans)

    @property
    def allows_rounds(self) -> bool:
        """Whether a tensor that the devices hold may be read through it in rounds."""
        indices = self.indices
        return len(set(indices)) == len(indices) and all(span.is_additive or span.allows_rounds for span in self.spans)

    @property
    def is_contiguous(self) -> bool:
        """Whether a footprint is always one box of the tensor."""
        return all(span.is_contiguous for span in self.spans)

    @property
    def is_partial(self) -> bool:
        """Whether the tensor's size does not follow from its indices' extents. Each element is then read once."""
        return any(span.is_partial for span in self.spans)

    @property
    def has_halo(self) -> bool:
        """Whether neighbouring boxes read overlapping parts of the tensor."""
        return any(span.is_halo for span in self.spans)

    def largest(self, lengths: Any, parts: Ints) -> Any:
        """Return the elements in the largest tile, given each index's longest part and its number of parts."""
        longest = (span.longest(lengths, parts) for span in self.spans)
        return math.prod(longest, start=np.ones(lengths.shape[1:]))

    def plain_axes(self, extents: Shape, shape: Shape) -> Axes | None:
        """Return the index along each axis if the Op reads all of a tensor of `shape` just as it lies, or else None."""
        axes = tuple(span.indices[0] if span.indices else None for span in self.spans if span.is_identity)
        covered = tuple(1 if index is None else extents[index] for index in axes)
        return axes if covered == shape and self.is_additive else None

    @property
    def windows(self) -> tuple[Window | None, ...]:
        """Each span that is a Window, and None for each other."""
        return tuple(span if isinstance(span, Window) else None for span in self.spans)

    def window_axes(self, extents: Shape, shape: Shape) -> Axes | None:
        """Return the same as `plain_axes`, but take a Window's axis to be read as it lies."""
        if not any(self.windows):
            return self.plain_axes(extents, shape)
        spans = (
            Affine(window.index) if window else span for span, window in zip(self.spans, self.windows, strict=True)
        )
        lengths = (
            extents[window.index] if window else extent for extent, window in zip(shape, self.windows, strict=True)
        )
        return Access(tuple(spans)).plain_axes(extents, tuple(lengths))

    def box_read(self, box: Box) -> Box:
        """Return the one box of the tensor that this box of the indices reads, if the access is contiguous."""
        lo = [axis.start for axis in box]
        hi = [axis.stop for axis in box]
        return tuple(range(*interval) for span in self.spans for interval in span.segments(lo, hi)[0])

    def footprint(self, box: Box) -> Footprint:
        """Return what this box of the Op's indices reads."""
        lo = [axis.start for axis in box]
        hi = [axis.stop for axis in box]
        shape = []
        placed_by_span = []
        for span in self.spans:
            filled = 0
            placed = []
            for segment in span.segments(lo, hi):
                part = tuple(range(*interval) for interval in segment)
                if size := volume(part):
                    placed.append((part, slice(filled, filled + size)))
                    filled += size
            shape.append(filled)
            placed_by_span.append(placed)
        parts = []
        for choice in itertools.product(*placed_by_span):
            part = tuple(axis for segment, _ in choice for axis in segment)
            parts.append((part, tuple(place for _, place in choice)))
        return Footprint(tuple(shape), tuple(parts))
