"""Functions applied element by element, with NumPy's broadcasting and dtypes."""

from collections.abc import Sequence

import numpy as np

from daskmap.kernels.formula import Constant, Formula, Scalar
from daskmap.program.access import Access, Axes
from daskmap.program.box import Shape
from daskmap.program.expr import COMPARISONS, Expr, cast, operand, scalar
from daskmap.program.op import DType, Kind, Op, Write, lettered
from daskmap.program.values import Value, View, result


def elementwise(function: str, *arguments: View | Scalar) -> View:
    """`function` is a name that NumPy and CuPy share. At least one argument is a View."""
    # NumPy settles the dtype, and raises what it would raise for these dtypes and scalars.
    samples = [np.ones(1, each.dtype) if isinstance(each, View) else each for each in arguments]
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*samples).dtype
    shape = broadcast(function, [each.shape if isinstance(each, View) else () for each in arguments])

    reads: dict[tuple[Value, Axes], int] = {}
    constants: list[Constant] = []
    leaves = []
    for each in arguments:
        if isinstance(each, View):
            indices = [i if n == shape[i] else None for i, n in enumerate(each.shape, len(shape) - len(each.shape))]
            leaves.append(operand(reads.setdefault((each.value, each.stored(indices)), len(reads)), each.dtype))
        else:
            leaves.append(scalar(len(constants)))
            constants.append(Constant.of(each))

    expr = Expr(function, dtype, tuple(leaves), np.result_type(*samples) if function in COMPARISONS else None)
    kernel = Formula(expr, tuple(axes for _, axes in reads), tuple(constants))
    return result(_op(function, shape, kernel), *(value for value, _ in reads))


def _op(label: str, shape: Shape, kernel: Formula) -> Op:
    reads, write = tuple(map(Access.along, kernel.operands)), Write(tuple(range(len(shape))), kernel.expr.dtype)
    return Op(label, lettered(shape), reads, (write,), kernel, kind=Kind.FORMULA)


def broadcast(function: str, shapes: Sequence[Shape]) -> Shape:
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
    kernel = Formula(cast(operand(0, view.dtype), dtype), (tuple(range(len(view.value.shape))),))
    return View(result(_op("astype", view.value.shape, kernel), view.value).value, view.axes)
