"""Sorting within one tile, in NumPy's order: NaNs come last, and complex numbers go by their real parts first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import namespace_of, on_gpu, permute
from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.access import Axes
from daskmap.program.box import Box
from daskmap.program.expr import FLOAT64, working_dtype
from daskmap.program.op import Array, DType

_BLOCK_ELEMENTS = 1 << 16
"""A CPU finds the order of about so many elements at a time, which keeps its temporaries in the cache."""


def sort_lanes(lanes: Array) -> None:
    """Sort a contiguous array along its last axis, in place."""
    if on_gpu(lanes):
        lanes.sort(axis=-1)
        return
    rows = _as_rows(lanes)
    kind = "stable" if lanes.itemsize == 1 else None  # That is a radix sort.
    parallel_for(lambda part: rows[part].sort(kind=kind), len(rows), threads_for(lanes.size))


def sorted_copy(lanes: Array) -> Array:
    """Return an array sorted along its last axis. Half precision comes back as float32."""
    result = contiguous_copy(lanes, working_dtype(lanes.dtype))
    sort_lanes(result)
    return result


def stable_order(keys: Sequence[Array]) -> Array:
    """Return the positions that sort along the last axis: by the first key, and by each further one among ties."""
    if on_gpu(keys[0]) or not keys[0].size:
        return _order_by(keys)
    rows = list(map(_as_rows, keys))
    count, length = rows[0].shape
    order = np.empty((count, length), POSITION)
    rows_per_block = max(_BLOCK_ELEMENTS // length, 1)

    def order_rows(part: slice) -> None:
        for start in range(part.start, part.stop, rows_per_block):
            block = slice(start, min(start + rows_per_block, part.stop))
            order[block] = _order_by([each[block] for each in rows])

    parallel_for(order_rows, count, threads_for(order.size))
    return order.reshape(keys[0].shape)


def _order_by(keys: Sequence[Array]) -> Array:
    xp = namespace_of(*keys)
    *others, least_significant = (convert(key, working_dtype(key.dtype)) for key in keys)
    order = xp.argsort(least_significant, axis=-1, kind="stable")
    for key in reversed(others):
        further = xp.argsort(xp.take_along_axis(key, order, axis=-1), axis=-1, kind="stable")
        order = xp.take_along_axis(order, further, axis=-1)
    return order


def _as_rows(lanes: Array) -> Array:
    return lanes.reshape(math.prod(lanes.shape[:-1]), lanes.shape[-1])


def _along(axis: int, function: Callable[[list[Array]], Array], tiles: Sequence[Array]) -> Array:
    """Apply a function that works along the last axis of its arrays to this axis."""
    xp = namespace_of(*tiles)
    return xp.moveaxis(function([xp.moveaxis(tile, axis, -1) for tile in tiles]), -1, axis)


@dataclass(frozen=True, slots=True)
class Sort:
    """Sorts a tile along an axis."""

    axis: int

    def __call__(self, box: Box, tile: Array) -> Array:
        return _along(self.axis, lambda lanes: convert(sorted_copy(*lanes), tile.dtype), [tile])


@dataclass(frozen=True, slots=True)
class Argsort:
    """Gives the stable order along an axis, by one tile or by several in turn."""

    axis: int
    operands: tuple[Axes, ...]
    """For each tile, its axes in the order of the result's, as `permute` takes them."""

    def __call__(self, box: Box, *tiles: Array) -> Array:
        return _along(self.axis, stable_order, list(map(permute, tiles, self.operands)))


@dataclass(frozen=True, slots=True)
class PickRanks:
    """Gives the elements that have certain ranks in each lane. The lanes run along the last axes, after a transpose.

    An array of ranks has the other axes, or broadcasts along them, and a last one. Each result has the same axes.
    """

    operands: tuple[Axes, ...]
    """For the lanes, and then for each array of ranks, its axes as `permute` takes them."""
    is_sorted: bool
    """Whether the lanes are sorted already. A tile may then have only a part of each, and gives zeros for the rest."""

    def __call__(self, box: Box, *tiles: Array) -> Array | tuple[Array, ...]:
        lanes, *all_ranks = map(permute, tiles, self.operands)
        lane_axis = all_ranks[0].ndim - 1
        if self.is_sorted:
            picked = [_pick_if_held(lanes, ranks, box[lane_axis]) for ranks in all_ranks]
        else:
            flat_shape = (*lanes.shape[:lane_axis], math.prod(lanes.shape[lane_axis:]))
            in_order = contiguous_copy(lanes, working_dtype(lanes.dtype)).reshape(flat_shape)
            sort_lanes(in_order)
            picked = [convert(_pick(in_order, ranks), lanes.dtype) for ranks in all_ranks]
        return tuple(picked) if len(picked) > 1 else picked[0]


def _pick(lanes: Array, ranks: Array) -> Array:
    xp = namespace_of(lanes)
    return xp.take_along_axis(lanes, xp.broadcast_to(ranks, (*lanes.shape[:-1], ranks.shape[-1])), axis=-1)


def _pick_if_held(lanes: Array, ranks: Array, held: range) -> Array:
    xp = namespace_of(lanes)
    offsets = ranks - held.start
    is_held = (offsets >= 0) & (offsets < len(held))
    picked = convert(_pick(lanes, offsets * is_held), working_dtype(lanes.dtype))
    return xp.where(is_held, picked, xp.zeros((), picked.dtype))


@dataclass(frozen=True, slots=True)
class CountBelow:
    """For each element of a tile, counts those of a sorted vector that are smaller, or on the right no larger."""

    side: str
    dtype: DType
    """The dtype in which they are compared."""

    @property
    def gpu_dtype(self) -> DType:
        """A GPU compares floats in double precision, since CuPy takes float32 denormals for zero."""
        return np.result_type(self.dtype, FLOAT64) if self.dtype.kind in "fc" else self.dtype

    def __call__(self, box: Box, vector: Array, tile: Array) -> Array:
        if on_gpu(tile):
            return _search_on_gpu(convert(vector.reshape(-1), self.gpu_dtype), convert(tile, self.gpu_dtype), self.side)
        vector = convert(vector.reshape(-1), self.dtype)
        tile = convert(tile, self.dtype)
        if threads_for(tile.size) == 1:
            return vector.searchsorted(tile, side=self.side)
        vector = np.ascontiguousarray(vector)
        elements = tile.reshape(-1)
        counts = np.empty(tile.size, POSITION)

        def search(part: slice) -> None:
            counts[part] = vector.searchsorted(elements[part], side=self.side)

        parallel_for(search, tile.size, threads_for(tile.size))
        return counts.reshape(tile.shape)


def _search_on_gpu(vector: Array, tile: Array, side: str) -> Array:
    """Search as NumPy does. CuPy takes all complex NaNs for equal, and steps through a vector's NaNs one by one."""
    xp = namespace_of(tile)
    if tile.dtype.kind == "c":
        return _search_complex_on_gpu(vector, tile, side)
    if tile.dtype.kind == "f" and side == "left":
        vector = vector[: int((vector == vector).sum())]
    return xp.searchsorted(vector, tile, side=side)


def _search_complex_on_gpu(vector: Array, tile: Array, side: str) -> Array:
    """Search each run of the vector in which the same parts are NaN, by the other parts."""
    xp = namespace_of(tile)
    vector_runs = _nan_pattern(vector)
    tile_runs = _nan_pattern(tile)
    counts = xp.searchsorted(vector_runs, tile_runs, side=side)
    start = 0
    for run, (keys, wanted) in enumerate([(vector, tile), (vector.real, tile.real), (vector.imag, tile.imag)]):
        stop = start + int((vector_runs == run).sum())
        counts = xp.where(tile_runs == run, xp.searchsorted(keys[start:stop], wanted, side=side) + start, counts)
        start = stop
    return counts


def _nan_pattern(array: Array) -> Array:
    """Return 0 for a complex number, 1 if its imaginary part is NaN, 2 if its real part is, and 3 if both are."""
    xp = namespace_of(array)
    return 2 * xp.isnan(array.real).astype(np.uint8) + xp.isnan(array.imag)
