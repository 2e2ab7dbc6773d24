"""Functions applied element by element, with NumPy's broadcasting and dtypes."""

from collections.abc import Sequence

import numpy as np

from daskmap.kernels.simple import Cast, Constant, Map, Operand, Scalar
from daskmap.program.access import Access, Axes
from daskmap.program.box import Shape
from daskmap.program.op import DType, Op, Write, lettered
from daskmap.program.values import Value, View, result


def elementwise(function: str, *arguments: View | Scalar) -> View:
    """`function` is a name that NumPy and CuPy share. At least one argument is a View."""
    # NumPy settles the dtype, and raises what it would raise for these dtypes and scalars.
    samples = [np.ones(1, each.dtype) if isinstance(each, View) else each for each in arguments]
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*samples).dtype
    shape = _broadcast(function, [each.shape if isinstance(each, View) else () for each in arguments])
    written = tuple(range(len(shape)))

    reads: dict[tuple[Value, Axes], int] = {}
    operands: list[Operand | Constant] = []
    for each in arguments:
        if not isinstance(each, View):
            operands.append(Constant.of(each))
            continue
        indices = [i if n == shape[i] else None for i, n in enumerate(each.shape, len(shape) - len(each.shape))]
        axes = each.stored(indices)
        tile = reads.setdefault((each.value, axes), len(reads))
        operands.append(Operand(tile, tuple(axes.index(i) if i in axes else None for i in written)))

    accesses = tuple(Access.along(axes) for _, axes in reads)
    op = Op(function, lettered(shape), accesses, (Write(written, dtype),), Map(function, tuple(operands)))
    return result(op, *(value for value, _ in reads))


def _broadcast(function: str, shapes: Sequence[Shape]) -> Shape:
    extents = [1] * max(map(len, shapes))
    seen_in = [0] * len(extents)
    for position, shape in enumerate(shapes):
        for axis, extent in enumerate(shape, -len(shape)):
            if extents[axis] == 1:
                extents[axis], seen_in[axis] = extent, position
            elif extent not in (1, extents[axis]):
                raise ValueError(
                    f"{function}: cannot broadcast axis {axis}, which has size {extents[axis]} in operand "
                    f"{seen_in[axis]}, shape {shapes[seen_in[axis]]}, but size {extent} in operand {position}, "
                    f"shape {shape}"
                )
    return tuple(extents)


def astype(view: View, dtype: DType) -> View:
    if view.dtype == dtype:
        return view
    np.empty(0, view.dtype).astype(dtype)  # Warns now, and once, if this drops an imaginary part.
    axes = tuple(range(len(view.value.shape)))
    op = Op("astype", lettered(view.value.shape), (Access.along(axes),), (Write(axes, dtype),), Cast(dtype))
    return View(result(op, view.value).value, view.axes)
