"""Transposes, reshapes and rolls: the same elements in other places."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from daskmap.kernels.moves import Move
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.op import Op, Primitive, Role, Write, make_indices
from daskmap.program.spans import Affine, Cyclic, Flattened, Span
from daskmap.program.values import Value, View, result


def permutation(shape: Shape, axes: Sequence[int] | None) -> Sequence[int]:
    rank = len(shape)
    order = range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank, "axes")
    if len(order) != rank:
        raise ValueError(f"transpose: {len(order)} axes were given for shape {shape}")
    return order


def transpose(view: View, axes: Sequence[int] | None) -> View:
    return view.select(permutation(view.shape, axes))


def move(
    primitive: Primitive, value: Value, shape: Shape, spans: Iterable[Span], kernel: Move, roles: Any = None
) -> View:
    write = Write(tuple(range(len(shape))), value.dtype)
    read = Access(tuple(spans))
    op = Op(primitive.value, make_indices(shape, roles), (read,), (write,), kernel, primitive=primitive)
    return result(op, value)


def reshape(view: View, wanted: Any) -> View:
    shape = _resolved(view.shape, wanted)
    solid = tuple(extent for extent in shape if extent != 1)
    axes = [axis for axis, extent in zip(view.axes, view.shape, strict=True) if extent != 1]
    view = View(view.value, tuple(axes))
    if view.shape != solid:
        view = _regrouped(_in_order(view), solid)
    positions = iter(range(len(solid)))
    return view.select([None if extent == 1 else next(positions) for extent in shape])


def flatten(view: View) -> Value:
    """The elements in row-major order, as a value of one axis."""
    view = view if view.axes == (0,) else reshape(view, -1)
    if view.shape == view.value.shape:
        return view.value
    return move(Primitive.RESHAPE, view.value, view.shape, view.access([0]).spans, Move()).value


def with_leading_axis(view: View) -> View:
    """The same elements, in a value whose first axis is the view's."""
    return view if view.axes[0] == 0 else materialise(view)


def materialise(view: View) -> View:
    """The same elements, in a value that has the view's own axes."""
    if view.axes == tuple(range(len(view.value.shape))):
        return view
    return move(
        Primitive.TRANSPOSE, view.value, view.shape, view.access(range(len(view.axes))).spans, Move(axes=view.axes)
    )


def _resolved(old: Shape, wanted: Any) -> Shape:
    shape = [operator.index(extent) for extent in (wanted if isinstance(wanted, Iterable) else [wanted])]
    size, known = math.prod(old), math.prod(extent for extent in shape if extent >= 0)
    unknown = [axis for axis, extent in enumerate(shape) if extent < 0]
    if len(unknown) > 1:
        raise ValueError(f"reshape: only one extent of {tuple(shape)} may be left unknown")
    if (not known or size % known) if unknown else known != size:
        raise ValueError(f"reshape: shape {old} has {size} elements, which do not fill {tuple(shape)}")
    return tuple(size // known if extent < 0 else extent for extent in shape)


def _in_order(view: View) -> Value:
    """A value whose row-major order is the view's, which has no new axes."""
    axes = [axis for axis in view.axes if axis is not None]
    if axes == sorted(axes):
        return view.value
    return materialise(view).value


def _regrouped(value: Value, shape: Shape) -> View:
    if not math.prod(shape):
        nothing = [Affine(shape.index(0))] * len(value.shape)
        return move(Primitive.RESHAPE, value, shape, nothing, Move())
    spans: list[Span] = []
    roles: list[Role] = []
    for old, new in _groups(value.shape, shape):
        indices = tuple(range(len(roles), len(roles) + len(new)))
        if not new or old == new:
            spans.append(Affine(indices[0] if new else None))
        else:
            spans.append(Flattened(indices, new, old))
        roles += [Role.TRAILING if position else Role.PARALLEL for position in range(len(new))]
    return move(Primitive.RESHAPE, value, shape, spans, Move(), roles)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of old and new extents that have equal products. `new` has no extent of 1."""
    while old:
        a, b = 1, 0
        while (taken := math.prod(old[:a])) != (given := math.prod(new[:b])):
            a, b = (a + 1, b) if taken < given else (a, b + 1)
        yield old[:a], new[:b]
        old, new = old[a:], new[b:]


def roll(view: View, shift: Any, axis: Any) -> View:
    if axis is None:
        return reshape(roll(reshape(view, -1), shift, 0), view.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, len(view.shape), allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("roll: shift and axis must be scalars or sequences of scalars")
    shape = view.value.shape
    shifts = [0] * len(shape)
    for amount, position in pairs:
        if (stored := view.axes[position]) is not None and shape[stored]:
            shifts[stored] = (shifts[stored] + int(amount)) % shape[stored]
    if not any(shifts):
        return view
    spans = [Cyclic(n, by, shape[n]) if by else Affine(n) for n, by in enumerate(shifts)]
    return View(move(Primitive.ROLL, view.value, shape, spans, Move()).value, view.axes)
