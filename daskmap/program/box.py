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
    """Return the box that covers a tensor of this shape."""
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    """Return the shape of an array that holds the box."""
    return tuple(map(len, box))


def volume(box: Box) -> int:
    """Return the number of elements in the box."""
    return math.prod(map(len, box))


def collapse_axes(shape: Shape, axes: Container[int]) -> Shape:
    """Return the shape with an extent of 1 along these axes, as a reduction with `keepdims` leaves it."""
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def row_major_strides(shape: Shape) -> list[int]:
    """Return the strides, in elements, of a row-major array of this shape."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def slices_of(box: Box) -> Slices:
    """Return the slices that cut the box out of the whole tensor."""
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def relative_slices(inner: Box, outer: Box) -> Slices:
    """Return the slices that cut `inner` out of an array that holds `outer`."""
    slices = []
    for part, held in zip(inner, outer, strict=True):
        start = (part.start - held.start) // held.step
        stop = -((held.start - part.stop) // held.step)
        slices.append(slice(start, stop, max(part.step // held.step, 1)))
    return tuple(slices)


def progression(start: int, count: int, step: int) -> range:
    """Return so many positions, as a range that stops right after its last. A single position has a step of 1."""
    if count <= 1:
        return range(start, start + 1) if count else range(0)
    last = start + (count - 1) * step
    return range(start, last + (1 if step > 0 else -1), step)


def compose(outer: Box, inner: Box) -> Box:
    """Return where the box `inner`, of an array that holds `outer`, lies in the whole tensor. Ranges may descend."""
    return tuple(
        progression(held.start + part.start * held.step, len(part), part.step * held.step)
        for held, part in zip(outer, inner, strict=True)
    )


def clip_range(axis: range, start: int, stop: int) -> range:
    """Return the part of an ascending range that lies from `start` up to `stop`."""
    return axis[bisect_left(axis, start) : bisect_left(axis, stop)]


def blocks(box: Box, shape: Shape) -> Iterator[Box]:
    """Return the parts into which a regular grid, with blocks of this `shape`, cuts the box."""

    def parts(axis: range, length: int) -> Iterator[range]:
        while axis:
            block_end = (axis.start // length + 1) * length
            part = clip_range(axis, 0, block_end)
            yield part
            axis = axis[len(part) :]

    return itertools.product(*map(parts, box, shape))


def grow_block(chunks: Shape, shape: Shape, elements: int) -> Shape:
    """Return the shape of a block of as many chunks as fit in `elements`, at least one. The last axes grow first."""
    block = list(chunks)
    for axis in reversed(range(len(shape))):
        chunks_that_fit = elements // math.prod(block)
        chunks_along_axis = -(-shape[axis] // chunks[axis])
        block[axis] *= max(min(chunks_that_fit, chunks_along_axis), 1)
    return tuple(block)
