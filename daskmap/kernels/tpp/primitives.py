"""The primitives. Each takes and gives formulas, so `dispatch` makes a kernel of one, or of a function of several."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from daskmap.kernels.codegen.functions.basics import UINT16, UINT64
from daskmap.kernels.tpp.tiles import BFLOAT16, INDICES, REALS, Tile, shape_of
from daskmap.program.expr import BOOL, FLOAT32, Expr, Term, alike, apply, cast, constant, view, where, working_dtype
from daskmap.program.op import DType

RATE = "rate"
"""Marks a number that each call must check."""

_INT8 = np.dtype(np.int8)
_RELATIONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal", "==": "equal", "!=": "not_equal"}


def _tile(x: Any, caller: str, *dtypes: DType) -> Expr:
    if not isinstance(x, Expr):
        raise TypeError(f"{caller} takes a tile in an equation, not a {type(x).__name__}; call it through dispatch")
    if dtypes and x.dtype not in dtypes:
        raise TypeError(f"{caller} takes {' or '.join(map(str, dtypes))}, not {x.dtype}")
    return x


# Unary


def copy(x: Expr) -> Expr:
    """The same elements, perhaps at another leading dimension."""
    return _tile(x, "copy")


def zero(x: Expr) -> Expr:
    """Zeros in the shape and dtype of `x`, which is not read."""
    return Expr("zero", _tile(x, "zero").dtype, (x,))


def square(x: Expr) -> Expr:
    return apply("square", x)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


def reciprocal(x: Expr) -> Expr:
    return apply("reciprocal", x)


def negate(x: Expr) -> Expr:
    return apply("negative", x)


def increment(x: Expr) -> Expr:
    return add(x, 1)


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def log(x: Expr) -> Expr:
    return apply("log", x)


# Activations. A backward form takes the gradient of the output, and the input of the forward form.


def relu(x: Expr) -> Expr:
    return maximum(x, 0)


def relu_backward(gradient: Expr, x: Expr) -> Expr:
    return where(x > 0, gradient, 0)


def leaky_relu(x: Expr, alpha: Term = 0.01) -> Expr:
    return where(x > 0, x, x * alpha)


def leaky_relu_backward(gradient: Expr, x: Expr, alpha: Term = 0.01) -> Expr:
    return where(x > 0, gradient, gradient * alpha)


def elu(x: Expr, alpha: Term = 1.0) -> Expr:
    return apply("elu", x, alpha)


def elu_backward(gradient: Expr, x: Expr, alpha: Term = 1.0) -> Expr:
    return gradient * where(x > 0, 1, exp(x) * alpha)


def tanh(x: Expr) -> Expr:
    return apply("tanh", x)


def tanh_backward(gradient: Expr, x: Expr) -> Expr:
    return gradient * (4 * apply("sigmoid_slope", x * 2))


def sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def sigmoid_backward(gradient: Expr, x: Expr) -> Expr:
    return gradient * apply("sigmoid_slope", x)


def gelu(x: Expr) -> Expr:
    """x Φ(x) itself, not the form with tanh."""
    return apply("gelu", x)


def gelu_backward(gradient: Expr, x: Expr) -> Expr:
    return gradient * apply("gelu_slope", x)


def check_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout: the rate must be at least 0 and below 1, not {rate}")


def dropout(x: Expr, seed: Expr | int, rate: Term = 0.5) -> Expr:
    """Zeroes that share of the elements, and scales the others by 1 / (1 − rate).

    Which are dropped depends on the seed and their positions alone, and is the same on every device.
    """
    if not isinstance(rate, Expr):
        check_rate(rate)
    elif rate.op == "scalar":
        rate = Expr("positive", rate.dtype, (rate,), RATE)
    if isinstance(seed, Expr) and seed.dtype != UINT64:
        raise TypeError("dropout: the seed is an integer, or an argument that was dispatched as `int`")
    seed = seed if isinstance(seed, Expr) else constant(operator.index(seed), UINT64)
    places = (Expr("positions", INDICES[0], (_tile(x, "dropout"),), axis) for axis in (0, 1))
    return where(Expr("uniform", FLOAT32, (seed, *places)) < rate, 0, x * (1 / (1 - rate)))


def dropout_backward(gradient: Expr, seed: Expr | int, rate: Term = 0.5) -> Expr:
    """Takes the forward form's seed in place of a stored mask."""
    return dropout(gradient, seed, rate)


# Reductions. They keep their axes, with extent 1.


def _reduce(op: str, x: Expr, axis: int | None) -> Expr:
    (x,) = alike(_tile(x, f"reduce_{op}"))
    return Expr(op, x.dtype, (x,), (0, 1) if axis is None else (normalize_axis_index(axis, 2),))


def reduce_sum(x: Expr, axis: int | None = None) -> Expr:
    return _reduce("sum", x, axis)


def reduce_sum_of_squares(x: Expr, axis: int | None = None) -> Expr:
    return _reduce("sum", square(x), axis)


def reduce_max(x: Expr, axis: int | None = None) -> Expr:
    return _reduce("max", x, axis)


def reduce_min(x: Expr, axis: int | None = None) -> Expr:
    return _reduce("min", x, axis)


# Moves


def transpose(x: Expr) -> Expr:
    return Expr("transpose", _tile(x, "transpose").dtype, (x,))


def vnni_pack(x: Expr) -> Expr:
    """Interleaves each pair of rows of bfloat16: k × n becomes ⌈k/2⌉ × 2n. An odd last row pairs with zeros."""
    return Expr("vnni_pack", BFLOAT16, (_tile(x, "vnni_pack", BFLOAT16),))


def pad(x: Expr, widths: int | Sequence[Any]) -> Expr:
    """With zeros. `widths` is `((top, bottom), (left, right))`, or what broadcasts to that, as in `numpy.pad`."""
    table = np.asarray(widths)
    if table.dtype.kind not in "iu" or table.ndim > 2 or set(table.shape) - {1, 2} or table.min() < 0:
        raise ValueError(f"pad: widths must be ((top, bottom), (left, right)), whole and not negative; not {widths!r}")
    return Expr("pad", _tile(x, "pad").dtype, (x,), tuple(map(tuple, np.broadcast_to(table, (2, 2)).tolist())))


def gather(x: Expr, indices: Expr, axis: int = 0) -> Expr:
    """Those rows of `x`, or those columns. The indices are an argument of the kernel."""
    args = _tile(x, "gather"), _tile(indices, "gather's indices", *INDICES)
    return Expr("gather", x.dtype, args, normalize_axis_index(axis, 2))


def scatter(x: Expr, indices: Expr, into: Expr, axis: int = 0) -> Expr:
    """`into`, with those rows or columns replaced by those of `x`. No index may repeat."""
    dtype = _tile(into, "scatter").dtype
    values = _tile(x, "scatter", *(REALS if dtype in REALS else [dtype]))
    args = cast(values, dtype), _tile(indices, "scatter's indices", *INDICES), into
    return Expr("scatter", dtype, args, normalize_axis_index(axis, 2))


def replicate(x: Expr, shape: Sequence[int]) -> Expr:
    """A row, a column or one element, repeated to fill that shape."""
    return Expr("replicate", _tile(x, "replicate").dtype, (x,), shape_of(Tile(shape)))


def quantize(x: Expr, scale: Term) -> Expr:
    """The int8 nearest to x / scale, with ties to even. NaN becomes 0."""
    return Expr("quantize", _INT8, (div(x, scale),))


def dequantize(x: Expr, scale: Term) -> Expr:
    return cast(_tile(x, "dequantize", _INT8), FLOAT32) * scale


def convert(x: Expr, dtype: DTypeLike) -> Expr:
    """To float32, float64 or bfloat16, rounding to the nearest."""
    if np.dtype(dtype) not in REALS:
        raise TypeError(f"convert gives float32, float64 or bfloat16, not {np.dtype(dtype)}; quantize gives int8")
    return Expr("convert", np.dtype(dtype), (cast(_tile(x, "convert"), np.dtype(dtype)),))


def split(x: Expr) -> tuple[Expr, Expr]:
    """A float32's upper half, which is a bfloat16, and its lower half as uint16."""
    high, low = (Expr(f"{half}_half", UINT16, (_tile(x, "split", FLOAT32),)) for half in ("high", "low"))
    return view(high, BFLOAT16), low


def join(high: Expr, low: Expr) -> Expr:
    """Undoes `split`."""
    return Expr("join", FLOAT32, (_tile(high, "join", BFLOAT16), _tile(low, "join's lower half", UINT16)))


# Binary and ternary. Rows, columns and single elements broadcast.


def add(a: Term, b: Term) -> Expr:
    return apply("add", a, b)


def sub(a: Term, b: Term) -> Expr:
    return apply("subtract", a, b)


def mul(a: Term, b: Term) -> Expr:
    return apply("multiply", a, b)


def div(a: Term, b: Term) -> Expr:
    return apply("divide", a, b)


def maximum(a: Term, b: Term) -> Expr:
    return apply("maximum", a, b)


def minimum(a: Term, b: Term) -> Expr:
    return apply("minimum", a, b)


def compare(a: Term, b: Term, relation: str) -> Expr:
    if relation not in _RELATIONS:
        raise ValueError(f"compare: the relation is one of {' '.join(_RELATIONS)}; not {relation!r}")
    return apply(_RELATIONS[relation], a, b)


def multiply_add(a: Term, b: Term, c: Term) -> Expr:
    """a × b + c, rounded once."""
    return apply("multiply_add", a, b, c)


def select(condition: Expr, a: Term, b: Term) -> Expr:
    if isinstance(condition, bool):
        raise TypeError("select's condition is a plain bool. Test equality with compare, not ==.")
    return where(_tile(condition, "select's condition", BOOL), a, b)


def gemm(a: Expr, b: Expr, c: Expr | None = None, beta: Term = 1.0, vnni: bool = False) -> Expr:
    """βC + AB. With `vnni`, B is as `vnni_pack` leaves it. At a β of 0, C is not read."""
    args = _tile(a, "gemm", *REALS), _tile(b, "gemm's B", *([BFLOAT16] if vnni else REALS))
    product = Expr("gemm", np.result_type(*(working_dtype(each.dtype) for each in args)), args, bool(vnni))
    if c is None or beta == 0:
        return product
    if isinstance(beta, Expr):
        return where(compare(beta, 0, "=="), product, multiply_add(beta, c, product))
    return product + c if beta == 1 else multiply_add(beta, c, product)


def brgemm(a: Expr, b: Expr, c: Expr | None = None, beta: Term = 1.0, vnni: bool = False) -> Expr:
    """βC + Σ AᵢBᵢ, of two `Batch` arguments. Elementwise primitives on the result run before it leaves registers."""
    return gemm(a, b, c, beta, vnni)
