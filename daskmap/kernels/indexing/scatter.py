"""The kernels that merge values into a tile at arrays of positions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.formula import fill
from daskmap.kernels.indexing.positions import POSITION, Lookup, Points, locate, neutral_element
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape, row_major_strides, shape_of
from daskmap.program.op import Array, DType

_LEAST_RUN_ELEMENTS = 512
"""A run of rows with one target repays a call of its own if it has this many elements."""
_BLOCK_ELEMENTS = 1 << 15
"""Shorter rows are merged one element at a time, in blocks that stay in the cache."""


@dataclass(frozen=True, slots=True)
class Scatter:
    """Merges the values that have equal positions by a ufunc. A position without any gets a neutral element."""

    ufunc: str
    dtype: DType
    values: Axes
    """The Op's index along each axis of the first tile. The other tiles hold the positions of the `lookups`."""
    lookups: tuple[Lookup, ...]
    written: tuple[int, ...]
    """The Op's index along each axis of the result."""

    def __call__(self, box: Box, values: Array, *positions: Array) -> Array:
        neutral = neutral_element(self.ufunc, self.dtype)
        if not all(box):
            return _filled(shape_of(tuple(box[index] for index in self.written)), neutral, on_gpu(values))
        points = locate(box, self.lookups, positions, self.written)
        rows = permute(values, (None, *axes_with((*points.indices[1:], *points.free), self.values)))
        return _scatter(self.ufunc, neutral, box, points, rows, self.written)


@dataclass(frozen=True, slots=True)
class FindLast:
    """Gives the number of the last point that has each position, or -1 if none has."""

    strides: tuple[int, ...]
    """What a step along each of the Op's first indices adds to a point's number."""
    lookups: tuple[Lookup, ...]
    written: tuple[int, ...]

    def __call__(self, box: Box, *positions: Array) -> Array:
        xp = namespace_of(*positions)
        points = locate(box, self.lookups, positions, self.written)
        numbers = xp.zeros(points.shape, POSITION)
        for index in points.indices:
            if index is not None:
                along = xp.arange(box[index].start, box[index].stop) * self.strides[index]
                numbers += permute(along, axes_with(points.indices, [index]))
        rows = numbers[(..., *[None] * len(points.free))]
        return _scatter("maximum", np.int64(-1), box, points, rows, self.written)


def _filled(shape: Shape, value: np.generic, gpu: bool) -> Array:
    array = aligned_empty(shape, value.dtype, gpu)
    fill(array, value)
    return array


def _scatter(ufunc: str, neutral: np.generic, box: Box, points: Points, rows: Array, written: Sequence[int]) -> Array:
    """Merge each point's row into the row of the result that it points to. A row has the free indices."""
    xp = namespace_of(rows)
    addressed_shape = tuple(len(box[index]) for index in points.coordinates)
    row_shape = tuple(len(box[index]) for index in points.free)
    targets = xp.zeros(points.shape, POSITION)
    for coordinates, stride in zip(points.coordinates.values(), row_major_strides(addressed_shape), strict=True):
        targets += coordinates * stride
    targets = targets.reshape(-1)
    rows = xp.broadcast_to(rows, points.shape + row_shape).reshape(len(targets), *row_shape)
    if points.is_inside is not None:
        inside = xp.flatnonzero(xp.broadcast_to(points.is_inside, points.shape))
        targets = targets[inside]
        rows = rows[inside]

    totals = _filled((math.prod(addressed_shape), *row_shape), neutral, on_gpu(rows))
    if len(targets):
        merge = _merge_in_trees if on_gpu(rows) else _merge_in_order
        merge(ufunc, totals, targets, rows)
    totals = totals.reshape(addressed_shape + row_shape)
    return permute(totals, axes_with(written, (*points.coordinates, *points.free)))


def _merge_in_order(ufunc: str, totals: Array, targets: Array, rows: Array) -> None:
    """Merge each row into its target, on a CPU."""
    merge = getattr(np, ufunc)
    is_new_run = targets[1:] != targets[:-1]
    if rows.size >= _LEAST_RUN_ELEMENTS * (np.count_nonzero(is_new_run) + 1):
        cuts = [0, *(np.flatnonzero(is_new_run) + 1).tolist(), len(targets)]
        for start, stop in itertools.pairwise(cuts):
            run = rows[start] if stop - start == 1 else merge.reduce(rows[start:stop], axis=0, dtype=totals.dtype)
            total = totals[targets[start], ...]
            merge(total, run, out=total, dtype=totals.dtype, casting="unsafe")
        return
    # `ufunc.at` is fast only along one axis, and without a cast.
    width = totals[0].size
    columns = np.arange(width)
    length = _BLOCK_ELEMENTS // width
    for start in range(0, len(targets), length):
        elements = targets[start : start + length, None] * width + columns
        block = rows[start : start + length].astype(totals.dtype, order="C", copy=False)
        merge.at(totals.reshape(-1), elements.reshape(-1), block.reshape(-1))


def _merge_in_trees(ufunc: str, totals: Array, targets: Array, rows: Array) -> None:
    """Sort the rows by their targets, and merge those of one target pair by pair.

    This is for a GPU, where atomic additions would round differently at each run.
    """
    xp = namespace_of(rows)
    order = xp.argsort(targets)
    targets = targets[order]
    rows = convert(rows[order], totals.dtype)
    ranks = xp.arange(len(targets)) - xp.searchsorted(targets, targets)
    distance = 1
    while len(seconds := xp.flatnonzero((ranks & (2 * distance - 1)) == distance)):
        firsts = seconds - distance
        merged = rows[firsts]
        rows[firsts] = combine(ufunc, merged, rows[seconds], out=merged)
        distance *= 2
    roots = xp.flatnonzero(ranks == 0)
    totals[targets[roots]] = rows[roots]
