"""Functions applied element by element, with NumPy's broadcasting and dtypes."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from daskmap.kernels.formula import Formula, Scalar
from daskmap.ops.broadcasting import broadcast_shapes
from daskmap.ops.windows import alike_windows, windows_of_result
from daskmap.program.access import Access, Axes
from daskmap.program.box import Shape
from daskmap.program.expr import BOOL, COMPARISONS, FLOAT64, Expr, cast, operand, scalar
from daskmap.program.op import Array, DType, Op, Primitive, Write, make_indices
from daskmap.program.values import Value, View, result


def elementwise(function: str, *arguments: View | Scalar) -> View:
    """Apply the NumPy ufunc of this name, or `where`, `real` or `imag`. At least one argument is a View."""
    # NumPy settles the dtype, and raises what it would raise for these dtypes and scalars.
    samples = [np.ones(1, each.dtype) if isinstance(each, View) else each for each in arguments]
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*samples).dtype
        argument_dtypes, converted = _convert_arguments(function, samples, dtype)
    shapes = [each.shape if isinstance(each, View) else () for each in arguments]
    shape = broadcast_shapes(function, shapes)
    if windowed := _under_windows(partial(elementwise, function), getattr(np, function), arguments):
        return windowed

    reads: dict[tuple[Value, Axes], int] = {}
    scalars: list[np.generic] = []
    leaves = []
    for position, argument in enumerate(arguments):
        if isinstance(argument, View):
            axes = argument.value_indices(_broadcast_indices(shapes[position], shape))
            number = reads.setdefault((argument.value, axes), len(reads))
            leaves.append(operand(number, argument.dtype))
        else:
            leaves.append(scalar(len(scalars), argument_dtypes[position]))
            scalars.append(converted[position])

    expr = Expr(function, dtype, tuple(leaves), argument_dtypes)
    kernel = Formula(expr, tuple(axes for _, axes in reads))
    op = elementwise_op(function, shape, kernel, tuple(scalars))
    return result(op, *(value for value, _ in reads))


def _under_windows(
    on_views: Callable[..., View], on_arrays: Callable[..., Array], arguments: Sequence[View | Scalar]
) -> View | None:
    """If the views are all alike sliding windows, return the windows of the function's result. That is less work."""
    views = [each for each in arguments if isinstance(each, View)]
    slidings = dict(zip(views, alike_windows(views), strict=False))
    if not slidings:
        return None
    operands = [View.of(slidings[each].value) if isinstance(each, View) else each for each in arguments]
    fills = [np.array([slidings[each].fill]) if isinstance(each, View) else each for each in arguments]
    with warnings.catch_warnings(action="ignore"):
        (fill,) = on_arrays(*fills)
    return windows_of_result(views[0], slidings[views[0]], on_views(*operands), fill)


def conversion_dtypes(function: str, samples: list[Any]) -> tuple[DType, ...]:
    """Return the dtype to which NumPy's function of this name converts each of these arrays and scalars."""
    with np.errstate(all="ignore"):
        dtype = getattr(np, function)(*samples).dtype
        dtypes, _ = _convert_arguments(function, samples, dtype)
    return dtypes


def _broadcast_indices(shape: Shape, result_shape: Shape) -> list[int | None]:
    """Return the index of the result along each axis of an operand, or None where the operand is broadcast."""
    aligned = enumerate(shape, len(result_shape) - len(shape))
    return [index if extent == result_shape[index] else None for index, extent in aligned]


def _convert_arguments(function: str, samples: list[Any], dtype: DType) -> tuple[tuple[DType, ...], dict[int, Any]]:
    """Return the dtype to which NumPy converts each argument, and each scalar so converted, by its position."""
    dtypes: tuple[DType, ...]
    if function == "where":
        dtypes = (BOOL, dtype, dtype)
    elif function in ("real", "imag"):
        dtypes = (samples[0].dtype,)
    else:
        dtypes = getattr(np, function).resolve_dtypes((*map(_promotion_type, samples), None))[:-1]
    scalars = {}
    for position, sample in enumerate(samples):
        if isinstance(sample, np.ndarray):
            continue
        if function in COMPARISONS and _is_out_of_range(sample, dtypes[position]):
            # NumPy compares with such an integer exactly, so it acts as an infinity.
            infinity = np.float64(np.inf if sample > 0 else -np.inf)
            return (FLOAT64, FLOAT64), {position: infinity}
        scalars[position] = np.asarray(sample).astype(dtypes[position])[()]
    return dtypes, scalars


def _promotion_type(sample: Any) -> type | DType:
    """Return what stands for an argument in `resolve_dtypes`. Python's numbers promote weakly, and go by their type."""
    return type(sample) if type(sample) in (int, float, complex) else np.asarray(sample).dtype


def _is_out_of_range(number: Scalar, dtype: DType) -> bool:
    """Return whether it is a Python integer that this integer dtype cannot hold."""
    if type(number) is not int or dtype.kind not in "iu":
        return False
    limits = np.iinfo(dtype)
    return not limits.min <= number <= limits.max


def elementwise_op(label: str, shape: Shape, kernel: Formula, scalars: tuple[np.generic, ...] = ()) -> Op:
    """Return the Op that evaluates a formula at each element of this shape."""
    return Op(
        label=label,
        indices=make_indices(shape),
        reads=tuple(map(Access.along, kernel.operands)),
        writes=(Write(tuple(range(len(shape))), kernel.expr.dtype),),
        kernel=kernel,
        primitive=Primitive.ELEMENTWISE,
        scalars=scalars,
        addends=kernel.addends(len(shape)),
        scaled_reads=kernel.scaled_reads(len(shape)),
        counted_flops=1,
    )


def astype(view: View, dtype: DType) -> View:
    """Return the view converted to this dtype."""
    if view.dtype == dtype:
        return view
    np.empty(0, view.dtype).astype(dtype)  # Warns now, and once, if this drops an imaginary part.
    if windowed := _under_windows(partial(astype, dtype=dtype), lambda array: array.astype(dtype), [view]):
        return windowed
    shape = view.value.shape
    kernel = Formula(cast(operand(0, view.dtype), dtype), (tuple(range(len(shape))),))
    converted = result(elementwise_op("astype", shape, kernel), view.value)
    return View(converted.value, view.axes)
