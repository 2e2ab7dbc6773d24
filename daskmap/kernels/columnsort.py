"""The three kernels that sort an axis which no device can hold. `ops/columnsort.py` says how they fit together.

They work on the last axes of their tiles. What they move are *records*: either the values themselves, or integer
keys with the position that they came from.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.formula import fill
from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.sorting import sort_lanes, stable_order
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import contiguous_copy, copy
from daskmap.program.access import Axes
from daskmap.program.box import Box
from daskmap.program.expr import FLOAT64, is_inexact
from daskmap.program.op import Array, DType
from daskmap.program.row_spans import RowsAround

_LARGEST_KEY = np.iinfo(POSITION).max
_INFINITY_BITS = int(np.array(np.inf).view(POSITION))
_MIN_MARGINS_PER_THREAD = 8


def count_keys(dtype: DType) -> int:
    """Return how many integer keys stand for one element."""
    return 3 if dtype.kind == "c" else 1


def _integer_keys(tile: Array) -> list[Array]:
    """Return arrays of integers that compare, one after the other, as the elements do."""
    xp = namespace_of(tile)
    if tile.dtype.kind == "c":
        (real,), (imaginary,) = _integer_keys(tile.real), _integer_keys(tile.imag)
        nans = (real == _LARGEST_KEY) * 2 + (imaginary == _LARGEST_KEY)
        return [nans, real, imaginary]
    if is_inexact(tile.dtype):
        bits = contiguous_copy(tile, FLOAT64).view(POSITION)
        magnitude = bits & _LARGEST_KEY
        signed = xp.where(bits < 0, -magnitude, magnitude)
        return [xp.where(magnitude > _INFINITY_BITS, _LARGEST_KEY, signed)]
    if tile.dtype == np.uint64:
        return [xp.bitwise_xor(contiguous_copy(tile).view(POSITION), -_LARGEST_KEY - 1)]
    return [convert(tile, POSITION)]


def _last_in_order(dtype: DType) -> np.generic:
    """Return the value that no other comes after."""
    if dtype.kind in "fc":
        return dtype.type(complex(math.nan, math.nan) if dtype.kind == "c" else math.nan)
    return dtype.type(True if dtype.kind == "b" else np.iinfo(dtype).max)


def _sort_records(records: Array, by_position: bool = False) -> Array:
    """Sort a contiguous array of records along its last axis. It may be overwritten.

    Its first axis has the fields. A record of one is a value; otherwise the last is a position. Equal records keep
    their order, unless they are to be put in order `by_position`.
    """
    if len(records) == 1:
        sort_lanes(records)
        return records
    order = stable_order(list(records if by_position else records[:-1]))
    return namespace_of(records).take_along_axis(records, order[None], axis=-1)


@dataclass(frozen=True, slots=True)
class SortAndDeal:
    """Sorts runs of the lanes, and deals each out like cards. It gives (field, ..., hand, run, card)."""

    operands: tuple[Axes, ...]
    """For each tile, the axes that put its lanes last, as `permute` takes them."""
    with_positions: bool
    dtype: DType

    def __call__(self, box: Box, *tiles: Array) -> Array:
        fields, *outer, hands, runs, cards = box
        lanes = list(map(permute, tiles, self.operands))
        run_length = len(hands) * len(cards)
        outer_shape = (len(fields), *map(len, outer))
        records = aligned_empty((*outer_shape, len(runs) * run_length), self.dtype, on_gpu(lanes[0]))
        self._fill(records, lanes, first_position=runs.start * run_length)
        records = _sort_records(records.reshape(*outer_shape, len(runs), run_length))
        dealt = records.reshape(*outer_shape, len(runs), len(cards), len(hands))
        return contiguous_copy(namespace_of(dealt).moveaxis(dealt, -1, -3))

    def _fill(self, records: Array, lanes: Sequence[Array], first_position: int) -> None:
        """Write the lanes' records, and after them some that sort last."""
        given = lanes[0].shape[-1]
        fill(records[..., given:], _last_in_order(self.dtype))
        if not self.with_positions:
            copy(lanes[0], records[0, ..., :given])
            return
        keys = (key for each in lanes for key in _integer_keys(each))
        for field, key in enumerate(keys):
            copy(key, records[field, ..., :given])
        stop = first_position + records.shape[-1]
        records[-1] = namespace_of(records).arange(first_position, stop, dtype=POSITION)


def sort_hands(box: Box, tile: Array) -> Array:
    """Sort all the cards of each hand, from (field, ..., hand, run, card) to (field, ..., rank, hand)."""
    *outer, runs, cards = tile.shape
    return _sort_records(contiguous_copy(tile).reshape(*outer, runs * cards)).swapaxes(-1, -2)


@dataclass(frozen=True, slots=True)
class SortWindows:
    """From (field, ..., record), gives the last field of the sorted records, along the window's index."""

    window: RowsAround
    """The records among which a box's records are sure to be."""
    dtype: DType

    def __call__(self, box: Box, tile: Array) -> Array:
        axis = self.window.index
        wanted = box[axis]
        first = self.window.reach(wanted).start
        outer_shape = tile.shape[1:-1]
        result = aligned_empty((*outer_shape, len(wanted)), self.dtype, on_gpu(tile))

        def sort_window(part: slice) -> None:
            needed = self.window.reach(wanted[part])
            records = contiguous_copy(tile[..., needed.start - first : needed.stop - first])
            in_order = _sort_records(records, by_position=True)[-1]
            start = wanted[part].start - needed.start
            copy(in_order[..., start : start + len(wanted[part])], result[..., part])

        # Threads share several lanes by themselves. Of a single one, each takes a window.
        most_threads = len(wanted) // (_MIN_MARGINS_PER_THREAD * self.window.margin * self.window.width)
        threads = 1 if on_gpu(tile) or math.prod(outer_shape) > 1 else min(threads_for(len(wanted)), most_threads)
        parallel_for(sort_window, len(wanted), threads)
        return namespace_of(result).moveaxis(result, -1, axis)
