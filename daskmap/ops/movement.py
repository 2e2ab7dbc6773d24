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
    """Check the `axes` of a transpose, and return them counted from 0. None reverses the axes."""
    rank = len(shape)
    order = range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank, "axes")
    if len(order) != rank:
        raise ValueError(f"transpose: {len(order)} axes were given for shape {shape}")
    return order


def transpose(view: View, axes: Sequence[int] | None) -> View:
    """Return the view with its axes permuted. That takes no Op."""
    return view.select(permutation(view.shape, axes))


def move(
    primitive: Primitive, value: Value, shape: Shape, spans: Iterable[Span], kernel: Move, roles: Any = None
) -> View:
    """Return the result of an Op that only moves a value's elements, reading them through these spans."""
    write = Write(tuple(range(len(shape))), value.dtype)
    read = Access(tuple(spans))
    indices = make_indices(shape, roles)
    op = Op(primitive.value, indices, (read,), (write,), kernel, primitive=primitive)
    return result(op, value)


def reshape(view: View, wanted: Any) -> View:
    """Return the view in the wanted shape. Adding or dropping axes of extent 1 takes no Op."""
    shape = resolve_shape(view.shape, wanted)
    squeezed = tuple(extent for extent in shape if extent != 1)
    axes = [axis for axis, extent in zip(view.axes, view.shape, strict=True) if extent != 1]
    view = View(view.value, tuple(axes))
    if view.shape != squeezed:
        view = _reshape_value(_row_major_value(view), squeezed)
    positions = iter(range(len(squeezed)))
    return view.select([None if extent == 1 else next(positions) for extent in shape])


def flatten(view: View) -> Value:
    """Return the elements in row-major order, as a value of one axis."""
    view = view if view.axes == (0,) else reshape(view, -1)
    if view.shape == view.value.shape:
        return view.value
    return move(Primitive.RESHAPE, view.value, view.shape, view.access([0]).spans, Move()).value


def with_leading_axis(view: View) -> View:
    """Return the same elements, in a value whose first axis is the view's."""
    return view if view.axes[0] == 0 else materialise(view)


def materialise(view: View) -> View:
    """Return the same elements, in a value whose axes are those of the view."""
    if view.axes == tuple(range(len(view.value.shape))):
        return view
    spans = view.access(range(len(view.axes))).spans
    return move(Primitive.TRANSPOSE, view.value, view.shape, spans, Move(axes=view.axes))


def resolve_shape(old: Shape, wanted: Any) -> Shape:
    """Check the wanted shape against the old one, and fill in an extent that is given as -1."""
    extents = wanted if isinstance(wanted, Iterable) else [wanted]
    shape = [operator.index(extent) for extent in extents]
    size = math.prod(old)
    known = math.prod(extent for extent in shape if extent >= 0)
    unknown = [axis for axis, extent in enumerate(shape) if extent < 0]
    if len(unknown) > 1:
        raise ValueError(f"reshape: only one extent of {tuple(shape)} may be left unknown")
    fits = (known > 0 and size % known == 0) if unknown else known == size
    if not fits:
        raise ValueError(f"reshape: shape {old} has {size} elements, which do not fill {tuple(shape)}")
    return tuple(size // known if extent < 0 else extent for extent in shape)


def _row_major_value(view: View) -> Value:
    """Return a value with the same row-major order as the view, which must have no new axes."""
    axes = [axis for axis in view.axes if axis is not None]
    if axes == sorted(axes):
        return view.value
    return materialise(view).value


def _reshape_value(value: Value, shape: Shape) -> View:
    """Return the result of the Op that reshapes a value. The `shape` has no extent of 1."""
    if not math.prod(shape):
        nothing = [Affine(shape.index(0))] * len(value.shape)
        return move(Primitive.RESHAPE, value, shape, nothing, Move())
    spans: list[Span] = []
    roles: list[Role] = []
    for old, new in match_extents(value.shape, shape):
        indices = tuple(range(len(roles), len(roles) + len(new)))
        if not new or old == new:
            spans.append(Affine(indices[0] if new else None))
        else:
            spans.append(Flattened(indices, new, old))
        roles += [Role.TRAILING if position else Role.PARALLEL for position in range(len(new))]
    return move(Primitive.RESHAPE, value, shape, spans, Move(), roles)


def match_extents(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the shortest runs of old and new extents that have equal products. `new` has no extent of 1."""
    while old:
        old_count = 1
        new_count = 0
        while surplus := math.prod(old[:old_count]) - math.prod(new[:new_count]):
            if surplus < 0:
                old_count += 1
            else:
                new_count += 1
        yield old[:old_count], new[:new_count]
        old = old[old_count:]
        new = new[new_count:]


def roll(view: View, shift: Any, axis: Any) -> View:
    """Return the view shifted cyclically, as by `numpy.roll`."""
    if axis is None:
        return reshape(roll(reshape(view, -1), shift, 0), view.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, len(view.shape), allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("roll: shift and axis must be scalars or sequences of scalars")
    shape = view.value.shape
    shifts = [0] * len(shape)
    for amount, position in pairs:
        value_axis = view.axes[position]
        if value_axis is not None and shape[value_axis]:
            shifts[value_axis] = (shifts[value_axis] + int(amount)) % shape[value_axis]
    if not any(shifts):
        return view
    spans = [Cyclic(n, by, shape[n]) if by else Affine(n) for n, by in enumerate(shifts)]
    return View(move(Primitive.ROLL, view.value, shape, spans, Move()).value, view.axes)
