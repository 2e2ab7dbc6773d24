"""Finds the largest or the smallest element along axes, and its position. The first NaN wins, or else the first tie."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np

from daskmap.kernels.arrays import address, namespace, on_gpu, permute
from daskmap.kernels.formula import evaluate
from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.operators import along, as_three_axes, call, outermost_first
from daskmap.kernels.scan import cpu
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, collapse_axes, row_major_strides
from daskmap.program.expr import BOOL, Expr, cast, is_inexact, operand, scalar, working_dtype
from daskmap.program.op import Array, DType

_BEATS = {"max": "greater", "min": "less"}


@dataclass(frozen=True, slots=True)
class FindExtreme:
    """The kernel, which gives the extreme values and their positions. Positions count through `axes` row by row."""

    method: str
    """It is "max" or "min"."""
    axes: Shape
    extents: Shape
    """The whole extents of those axes."""

    def __call__(self, box: Box, tile: Array) -> tuple[Array, Array]:
        strides = row_major_strides(self.extents)
        search = self._search_on_gpu if on_gpu(tile) else self._search_on_cpu
        values, positions = search(box, tile, strides)
        kept: Axes = tuple(axis for axis in range(tile.ndim) if axis not in self.axes)
        return permute(values, kept), permute(positions, kept)

    def _search_on_cpu(self, box: Box, tile: Array, strides: Sequence[int]) -> tuple[Array, Array]:
        if len(self.axes) == tile.ndim and tile.transpose(self.axes).flags.c_contiguous:
            return self._search_flat(box, tile, strides)
        # The last axis goes first, so that each later search keeps the first of its ties.
        values = tile
        positions = np.zeros((1,) * tile.ndim, POSITION)
        for axis, stride in reversed(list(zip(self.axes, strides, strict=True))):
            values, found = _search_along(self.method, values, axis)
            if positions.shape[axis] > 1:
                positions = np.take_along_axis(positions, found, axis)
            positions = positions + (found + box[axis].start) * stride
        return values, positions

    def _search_flat(self, box: Box, tile: Array, strides: Sequence[int]) -> tuple[Array, Array]:
        ordered = tile.transpose(self.axes)
        value, found = _search_along(self.method, ordered.reshape(-1), 0)
        offsets = np.unravel_index(found[0], ordered.shape)
        position = sum(box[axis][at] * stride for axis, at, stride in zip(self.axes, offsets, strides, strict=True))
        ones = (1,) * tile.ndim
        return value.reshape(ones), np.full(ones, position, POSITION)

    def _search_on_gpu(self, box: Box, tile: Array, strides: Sequence[int]) -> tuple[Array, Array]:
        """Find the extreme, and then the least position that has it. CuPy's own search may give any of the NaNs."""
        extreme, least_position = _two_searches(self.method, tile.dtype, tuple(sorted(self.axes)))
        values = evaluate(extreme, tile.shape, [tile])
        ramps = []
        for axis, stride in zip(self.axes, strides, strict=True):
            ramp = namespace(gpu=True).arange(box[axis].start * stride, box[axis].stop * stride, stride, dtype=POSITION)
            ramps.append(ramp.reshape([-1 if each == axis else 1 for each in range(tile.ndim)]))
        nowhere = POSITION.type(np.iinfo(POSITION).max)
        return values, evaluate(least_position, tile.shape, [tile, values, *ramps], [nowhere])


@cache
def _two_searches(method: str, dtype: DType, axes: Shape) -> tuple[Expr, Expr]:
    element = operand(0, dtype)
    is_found = call("logical_or", call("equal", element, operand(1, dtype)), _is_nan(element))
    position = operand(2, POSITION)
    for number in range(1, len(axes)):
        position = call("add", position, operand(2 + number, POSITION))
    candidate = call("where", is_found, position, scalar(0, POSITION))
    return Expr(method, dtype, (element,), axes), Expr("min", POSITION, (candidate,), axes)


def _search_along(method: str, array: Array, axis: int) -> tuple[Array, Array]:
    """Return the extremes along one axis of a NumPy array, and their positions. The axis is kept, with extent 1."""
    order = outermost_first(array)
    is_innermost = all(array.shape[inner] == 1 for inner in order[order.index(axis) + 1 :])
    if not is_innermost and cpu.is_worth_generating(array, POSITION):
        return _search_down_rows(method, array, axis, order)
    found = np.empty(collapse_axes(array.shape, [axis]), POSITION)
    shared = next((each for each in order if found.shape[each] > 1), None)
    # NumPy copies an array unless it lies in row-major order with the searched axis last.
    searched_last = [*(each for each in order if each != axis), axis]

    def search(part: slice) -> None:
        parts = (each if shared is None else along(each, shared, part.start, part.stop) for each in (array, found))
        source, target = (each.transpose(searched_last) for each in parts)
        target[..., 0] = getattr(_as_writeable(source), f"arg{method}")(-1)

    parallel_for(search, 1 if shared is None else array.shape[shared], threads_for(array.size))
    return np.take_along_axis(array, found, axis), found


def _as_writeable(array: Array) -> Array:
    """Return the same memory, marked as writeable. NumPy's search writes nothing, but copies any other array."""
    if array.flags.writeable:
        return array
    interface = array.__array_interface__ | {"data": (address(array), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


def _search_down_rows(method: str, array: Array, axis: int, order: list[int]) -> tuple[Array, Array]:
    source = np.ascontiguousarray(as_three_axes(array, order, axis))
    values = source[:, :1].copy()
    found = np.zeros(values.shape, POSITION)
    cpu.run(_recurrence(method, array.dtype), source, [values, found], first_row=1)
    shape = collapse_axes(array.shape, [axis])
    stored_shape = [shape[each] for each in order]
    back = np.argsort(order)
    return values.reshape(stored_shape).transpose(back), found.reshape(stored_shape).transpose(back)


@cache
def _recurrence(method: str, dtype: DType) -> cpu.Recurrence:
    element = operand(0, dtype)
    best = operand(1, dtype)
    wins = _beats(method, element, best)
    return cpu.Recurrence(
        dtype, (call("where", wins, element, best), call("where", wins, cpu.ROW, operand(2, POSITION)))
    )


def _is_nan(x: Expr) -> Expr:
    return call("not_equal", x, x)


def _beats(method: str, one: Expr, other: Expr) -> Expr:
    """Return the formula of whether one value is strictly more extreme than the other. NaN is the most extreme."""
    beats = call(_BEATS[method], one, other)
    if not is_inexact(one.dtype):
        return beats
    return call("logical_and", call("logical_or", beats, _is_nan(one)), call("equal", other, other))


@dataclass(frozen=True, slots=True)
class KeepExtreme:
    """Merges two partial results, in whichever order they meet."""

    method: str

    def __call__(self, first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
        arrays = [*first, *second]
        with np.errstate(invalid="ignore"):
            return tuple(evaluate(each, first[0].shape, arrays) for each in _merges(self.method, first[0].dtype))


@cache
def _merges(method: str, dtype: DType) -> tuple[Expr, Expr]:
    value, position, other_value, other_position = map(operand, range(4), [dtype, POSITION] * 2)
    one, other = (cast(each, working_dtype(dtype)) for each in (value, other_value))
    is_unbeaten = Expr("logical_not", BOOL, (_beats(method, other, one),), (BOOL,))
    wins = call("where", call("less", position, other_position), is_unbeaten, _beats(method, one, other))
    return call("where", wins, value, other_value), call("where", wins, position, other_position)


def require_numbers(box: Box, positions: Array, has_number: Array) -> Array:
    """The kernel that passes the positions on, unless one of them was found among nothing but NaNs."""
    if not has_number.all():
        raise ValueError("All-NaN slice encountered")
    return positions.copy()
