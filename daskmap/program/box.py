"""Boxes of elements, and regular grids of them."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Container, Iterator

Shape = tuple[int, ...]
Slices = tuple[slice, ...]
Box = tuple[range, ...]
"""An ascending range, perhaps strided, for each axis."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def collapse_axes(shape: Shape, axes: Container[int]) -> Shape:
    """After a reduction that keeps its axes."""
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def row_major_strides(shape: Shape) -> list[int]:
    """In elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def slices_of(box: Box) -> Slices:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def within(inner: Box, outer: Box) -> Slices:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple(
        slice((a.start - b.start) // b.step, -((b.start - a.stop) // b.step), max(a.step // b.step, 1))
        for a, b in zip(inner, outer, strict=True)
    )


def clip_range(axis: range, start: int, stop: int) -> range:
    return axis[bisect_left(axis, start) : bisect_left(axis, stop)]


def blocks(box: Box, shape: Shape) -> Iterator[Box]:
    """The parts of `box` in each block of a regular grid."""

    def parts(axis: range, length: int) -> Iterator[range]:
        while axis:
            yield (part := clip_range(axis, 0, (axis.start // length + 1) * length))
            axis = axis[len(part) :]

    return itertools.product(*map(parts, box, shape))


def grow_block(chunks: Shape, shape: Shape, elements: int) -> Shape:
    """A block of as many chunks as fit in `elements`, and one at least. The last axes grow first."""
    block = list(chunks)
    for axis in reversed(range(len(shape))):
        block[axis] *= max(min(elements // math.prod(block), -(-shape[axis] // chunks[axis])), 1)
    return tuple(block)
