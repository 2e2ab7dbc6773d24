"""Functions applied element by element, with NumPy's broadcasting and dtypes."""

import numpy as np

from daskmap.kernels.formula import Constant, Formula, Scalar
from daskmap.ops.broadcasting import broadcast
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


def astype(view: View, dtype: DType) -> View:
    if view.dtype == dtype:
        return view
    np.empty(0, view.dtype).astype(dtype)  # Warns now, and once, if this drops an imaginary part.
    kernel = Formula(cast(operand(0, view.dtype), dtype), (tuple(range(len(view.value.shape))),))
    return View(result(_op("astype", view.value.shape, kernel), view.value).value, view.axes)
