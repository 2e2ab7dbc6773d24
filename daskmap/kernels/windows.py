"""The kernels of sliding windows: the windows of a tile, and their sums, products and extrema.

A tile has what the box's windows cover. Within a chain it may have just the box, whose edges then come out wrong and
are cut off. Whatever a tile lacks counts as the kernel's one scalar, the *fill*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.formula import fill
from daskmap.kernels.loops import empty_like
from daskmap.kernels.operators import along, join_into, outermost_first
from daskmap.kernels.repetition import expected_calls, repeated
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, Shape, blocks, grow_block, relative_slices, shape_of
from daskmap.program.expr import BOOL
from daskmap.program.op import Array, DType
from daskmap.program.spans import Window

_TERMS_PER_PASS = 8
_BLOCK_ELEMENTS = 1 << 18
"""A CPU makes about so many results at a time, so that the passes over them stay in the cache."""
_WINDOWS_PER_BLOCK = 8
"""A block is at least so many windows long, since it reads one more."""
_LEAST_ROW = 256
_BYTE = np.dtype("uint8")


@dataclass(frozen=True, slots=True)
class CopyWindows:
    """Gives the windows of a box, with a further axis for each. The `index` of a Window is the tile's axis."""

    windows: tuple[Window, ...]

    def __call__(self, box: Box, tile: Array, scalars: Sequence[np.generic]) -> Array:
        positions = box[: tile.ndim]
        widths = tuple(window.width for window in self.windows)
        # The windows' own axes lie outermost, so each offset is one plain copy, and sums over them run along rows.
        out = aligned_empty((*widths, *shape_of(positions)), tile.dtype, on_gpu(tile))
        windows_last = out.transpose(*range(len(widths), out.ndim), *range(len(widths)))
        if not out.size:
            return windows_last
        padded = _padded(tile, _held(tile, positions, self.windows), _reached(positions, self.windows), scalars[0])
        if on_gpu(tile):
            for offsets in np.ndindex(widths):
                copy(_at_offsets(padded, self.windows, offsets, positions), out[offsets])
        else:
            axes = tuple(window.index for window in self.windows)
            every = np.lib.stride_tricks.sliding_window_view(padded, widths, axes)
            windows_last[...] = _at_offsets(every, self.windows, [0] * len(widths), positions)
        return windows_last


@dataclass(frozen=True, slots=True)
class ReduceWindows:
    """Joins the elements of each window by an operator. It never subtracts, so a NaN stays within its windows."""

    operator: str
    windows: tuple[Window, ...]
    working_dtype: DType
    dtype: DType

    def __call__(self, box: Box, tile: Array, scalars: Sequence[np.generic]) -> Array:
        out = empty_like([tile], shape_of(box), self.dtype)
        if not out.size:
            return out
        held = _held(tile, box, self.windows)
        own = tuple(map(range, out.shape))
        parts = [own] if on_gpu(tile) else list(blocks(own, self._block_shape(out)))

        def reduce_parts(numbers: slice) -> None:
            for part in parts[numbers]:
                positions = tuple(axis[each.start : each.stop] for axis, each in zip(box, part, strict=True))
                padded = _padded(tile, held, _reached(positions, self.windows), scalars[0])
                self._reduce(padded, out[relative_slices(part, own)])

        with repeated(expected_calls() * len(parts)):
            parallel_for(reduce_parts, len(parts), threads_for(out.size))
        return out

    def _block_shape(self, out: Array) -> Shape:
        order = outermost_first(out)
        least = dict.fromkeys(order, 1) | {order[-1]: _LEAST_ROW}
        for window in self.windows:
            least[window.index] = max(least[window.index], _WINDOWS_PER_BLOCK * window.width // window.step)
        extents = tuple(out.shape[axis] for axis in order)
        grown = grow_block(tuple(min(least[axis], out.shape[axis]) for axis in order), extents, _BLOCK_ELEMENTS)
        return tuple(grown[order.index(axis)] for axis in range(out.ndim))

    def _reduce(self, array: Array, out: Array) -> None:
        if array.dtype == BOOL and self.working_dtype == _BYTE:
            array = array.view(_BYTE)  # A count then converts none of its terms.
        *earlier, last = self.windows
        for window in earlier:
            array = self._join(self._terms(array, window, out.shape[window.index]))
        join_into(out, self.operator, self._terms(array, last, out.shape[last.index]), self.working_dtype)

    def _terms(self, array: Array, window: Window, count: int) -> list[Array]:
        """Return a few arrays that join to the results of so many windows along one axis.

        Each pass joins runs of neighbours into runs several times as long. A window is then a few runs of each length,
        as the digits of its width say. So 31 elements take two passes of six terms.
        """
        axis = window.index
        passes = max(math.ceil(math.log(window.width, _TERMS_PER_PASS)), 1)
        radix = math.ceil(window.width ** (1 / passes))
        span = window.step * (count - 1) + 1
        terms = []
        runs = array
        run_length = 1
        left = window.width
        while left:
            is_last = left <= radix * run_length
            for _ in range(left // run_length if is_last else left // run_length % radix):
                left -= run_length
                terms.append(along(runs, axis, left, left + span, window.step))
            if left:
                extent = runs.shape[axis] - (radix - 1) * run_length
                starts = range(0, radix * run_length, run_length)
                runs = self._join([along(runs, axis, start, start + extent) for start in starts])
                run_length *= radix
            if left and len(terms) > _TERMS_PER_PASS:
                terms = [self._join(terms)]
        return terms

    def _join(self, terms: Sequence[Array]) -> Array:
        total = empty_like(terms[:1], terms[0].shape, self.working_dtype)
        join_into(total, self.operator, terms)
        return total


def _held(tile: Array, box: Box, windows: Sequence[Window]) -> Box:
    """Return the box of the operand that the tile holds."""
    held = list(box)
    for window in windows:
        axis = window.index
        is_within_operand = window.keeps_positions and box[axis].stop <= window.extent
        has_no_halo = is_within_operand and tile.shape[axis] == len(box[axis])
        start = box[axis].start if has_no_halo else window.covered(box[axis]).start
        held[axis] = range(start, start + tile.shape[axis])
    return tuple(held)


def _reached(box: Box, windows: Sequence[Window]) -> Box:
    """Return the box that the windows reach over. It may pass the operand's ends."""
    reached = list(box)
    for window in windows:
        positions = box[window.index]
        reached[window.index] = range(*window.reach(positions.start, positions.stop))
    return tuple(reached)


def _padded(tile: Array, held: Box, wanted: Box, value: np.generic) -> Array:
    """Return the wanted box, with the value wherever the tile does not hold it."""
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True))
    part = tile[relative_slices(common, held)]
    if common == wanted:
        return part
    padded = empty_like([tile], shape_of(wanted), tile.dtype)
    place = relative_slices(common, wanted)
    for axis, inside in enumerate(place):
        fill(along(padded, axis, 0, inside.start), value)
        fill(along(padded, axis, inside.stop), value)
    copy(part, padded[place])
    return padded


def _at_offsets(array: Array, windows: Sequence[Window], offsets: Sequence[int], box: Box) -> Array:
    """Return the element at these offsets of each of the box's windows."""
    for window, offset in zip(windows, offsets, strict=True):
        stop = offset + window.step * (len(box[window.index]) - 1) + 1
        array = along(array, window.index, offset, stop, window.step)
    return array
