"""Functions applied element by element, with NumPy's broadcasting and dtypes."""

from typing import Any

import numpy as np

from daskmap.kernels.formula import Formula, Scalar
from daskmap.ops.broadcasting import broadcast
from daskmap.program.access import Access, Axes
from daskmap.program.box import Shape
from daskmap.program.expr import BOOL, COMPARISONS, FLOAT64, Expr, cast, operand, scalar
from daskmap.program.op import DType, Op, Primitive, Write, make_indices
from daskmap.program.values import Value, View, result


def elementwise(function: str, *arguments: View | Scalar) -> View:
    """`function` names one of NumPy's ufuncs, or `where`, `real` or `imag`. At least one argument is a View."""
    # NumPy settles the dtype, and raises what it would raise for these dtypes and scalars.
    samples = [np.ones(1, each.dtype) if isinstance(each, View) else each for each in arguments]
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*samples).dtype
        taken_as, scalars = _conversions(function, samples, dtype)
    shape = broadcast(function, [each.shape if isinstance(each, View) else () for each in arguments])

    reads: dict[tuple[Value, Axes], int] = {}
    constants: list[np.generic] = []
    leaves = []
    for position, each in enumerate(arguments):
        if isinstance(each, View):
            indices = [i if n == shape[i] else None for i, n in enumerate(each.shape, len(shape) - len(each.shape))]
            leaves.append(operand(reads.setdefault((each.value, each.stored(indices)), len(reads)), each.dtype))
        else:
            leaves.append(scalar(len(constants), taken_as[position]))
            constants.append(scalars[position])

    kernel = Formula(Expr(function, dtype, tuple(leaves), taken_as), tuple(axes for _, axes in reads))
    return result(_op(function, shape, kernel, tuple(constants)), *(value for value, _ in reads))


def _conversions(function: str, samples: list[Any], dtype: DType) -> tuple[tuple[DType, ...], dict[int, Any]]:
    """The dtype to which NumPy converts each argument, and each scalar so converted, by its position."""
    taken_as: tuple[DType, ...]
    if function == "where":
        taken_as = (BOOL, dtype, dtype)
    elif function in ("real", "imag"):
        taken_as = (samples[0].dtype,)
    else:
        # Python's own numbers promote weakly, and NumPy knows them by their type.
        kinds = (type(each) if type(each) in (int, float, complex) else np.asarray(each).dtype for each in samples)
        taken_as = getattr(np, function).resolve_dtypes((*kinds, None))[:-1]
    scalars = {position: each for position, each in enumerate(samples) if not isinstance(each, np.ndarray)}
    for position, each in scalars.items():
        if function in COMPARISONS and _is_out_of_range(each, taken_as[position]):
            return (FLOAT64, FLOAT64), {position: np.float64(np.inf if each > 0 else -np.inf)}
    return taken_as, {position: np.asarray(each).astype(taken_as[position])[()] for position, each in scalars.items()}


def _is_out_of_range(number: Scalar, dtype: DType) -> bool:
    """NumPy compares integers with such a one exactly, so that it acts as an infinity."""
    return type(number) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _op(label: str, shape: Shape, kernel: Formula, scalars: tuple[np.generic, ...] = ()) -> Op:
    reads, write = tuple(map(Access.along, kernel.operands)), Write(tuple(range(len(shape))), kernel.expr.dtype)
    return Op(label, make_indices(shape), reads, (write,), kernel, primitive=Primitive.ELEMENTWISE, scalars=scalars)


def astype(view: View, dtype: DType) -> View:
    if view.dtype == dtype:
        return view
    np.empty(0, view.dtype).astype(dtype)  # Warns now, and once, if this drops an imaginary part.
    kernel = Formula(cast(operand(0, view.dtype), dtype), (tuple(range(len(view.value.shape))),))
    return View(result(_op("astype", view.value.shape, kernel), view.value).value, view.axes)
