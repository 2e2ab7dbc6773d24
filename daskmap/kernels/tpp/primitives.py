"""Defines the primitives.

A primitive does no arithmetic itself. It takes formulas that stand for tiles and returns another, so that `dispatch`
can make a kernel of one primitive or of a function of several. "Tile" in their docstrings means such a formula.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from daskmap.kernels.codegen.functions.basics import UINT16, UINT64
from daskmap.kernels.tpp.tiles import BFLOAT16, INDEX_DTYPES, REAL_DTYPES, Tile, shape_of
from daskmap.program.expr import BOOL, FLOAT32, Expr, Term, apply, cast, constant, promote, view, where, working_dtype
from daskmap.program.op import DType

RATE = "rate"
"""The value of a node whose argument is a rate of dropout, which each call must check."""

_INT8 = np.dtype(np.int8)
_INT32 = np.dtype(np.int32)
_RELATIONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal", "==": "equal", "!=": "not_equal"}


def _require_tile(x: Any, caller: str, *dtypes: DType) -> Expr:
    """Return `x`. Raises unless it is a formula, and has one of the dtypes if any are given."""
    if not isinstance(x, Expr):
        raise TypeError(f"{caller} takes a tile in an equation, not a {type(x).__name__}; call it through dispatch")
    if dtypes and x.dtype not in dtypes:
        raise TypeError(f"{caller} takes {' or '.join(map(str, dtypes))}, not {x.dtype}")
    return x


# Unary


def copy(x: Expr) -> Expr:
    """Copy a tile, perhaps to another leading dimension.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        The same elements.

    Examples
    --------
    >>> x = np.arange(6.0).reshape(2, 3)[:, :2]
    >>> tpp.dispatch(tpp.copy, x)(x)
    array([[0., 1.],
           [3., 4.]])
    """
    return _require_tile(x, "copy")


def zero(x: Expr) -> Expr:
    """Make a tile of zeros.

    Parameters
    ----------
    x : tile
        It gives the shape and the dtype, and is not read.

    Returns
    -------
    tile
        Zeros in the shape and dtype of `x`.

    Examples
    --------
    >>> x = np.array([[1.0, np.nan]])
    >>> tpp.dispatch(tpp.zero, x)(x)
    array([[0., 0.]])
    """
    return Expr("zero", _require_tile(x, "zero").dtype, (x,))


def square(x: Expr) -> Expr:
    """Square each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-2.0, 3.0]])
    >>> tpp.dispatch(tpp.square, x)(x)
    array([[4., 9.]])
    """
    return apply("square", x)


def sqrt(x: Expr) -> Expr:
    """Take the square root of each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[4.0, 9.0]])
    >>> tpp.dispatch(tpp.sqrt, x)(x)
    array([[2., 3.]])
    """
    return apply("sqrt", x)


def rsqrt(x: Expr) -> Expr:
    """Compute 1 / √x for each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[4.0, 16.0]])
    >>> tpp.dispatch(tpp.rsqrt, x)(x)
    array([[0.5 , 0.25]])
    """
    return 1 / sqrt(x)


def reciprocal(x: Expr) -> Expr:
    """Compute 1 / x for each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[2.0, 4.0]])
    >>> tpp.dispatch(tpp.reciprocal, x)(x)
    array([[0.5 , 0.25]])
    """
    return apply("reciprocal", x)


def negate(x: Expr) -> Expr:
    """Change the sign of each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.negate, x)(x)
    array([[ 1., -2.]])
    """
    return apply("negative", x)


def increment(x: Expr) -> Expr:
    """Add 1 to each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0]])
    >>> tpp.dispatch(tpp.increment, x)(x)
    array([[2., 3.]])
    """
    return add(x, 1)


def exp(x: Expr) -> Expr:
    """Raise e to the power of each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.exp, x)(x).round(3)
    array([[1.   , 2.718]])
    """
    return apply("exp", x)


def log(x: Expr) -> Expr:
    """Take the natural logarithm of each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0]])
    >>> tpp.dispatch(tpp.log, x)(x).round(3)
    array([[0.   , 0.693]])
    """
    return apply("log", x)


# Activations. A backward form takes the gradient of the output, and the input of the forward form.


def relu(x: Expr) -> Expr:
    """Apply the rectified linear unit, max(x, 0), to each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.relu, x)(x)
    array([[0., 2.]])
    """
    return maximum(x, 0)


def relu_backward(gradient: Expr, x: Expr) -> Expr:
    """Propagate a gradient back through `relu`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.relu_backward, gradient, x)(gradient, x)
    array([[ 0., 10.]])
    """
    return where(x > 0, gradient, 0)


def leaky_relu(x: Expr, alpha: Term = 0.01) -> Expr:
    """Keep each positive element, and multiply each of the others by `alpha`.

    Parameters
    ----------
    x : tile
        The input.
    alpha : float or tile, default 0.01
        The slope where `x` is not positive.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.leaky_relu, x, alpha=0.5)(x)
    array([[-0.5,  2. ]])
    """
    return where(x > 0, x, x * alpha)


def leaky_relu_backward(gradient: Expr, x: Expr, alpha: Term = 0.01) -> Expr:
    """Propagate a gradient back through `leaky_relu`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.
    alpha : float or tile, default 0.01
        The slope that the forward form was given.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.leaky_relu_backward, gradient, x, alpha=0.5)(gradient, x)
    array([[ 5., 10.]])
    """
    return where(x > 0, gradient, gradient * alpha)


def elu(x: Expr, alpha: Term = 1.0) -> Expr:
    """Apply the exponential linear unit: x where it is positive, and alpha (eˣ − 1) elsewhere.

    Parameters
    ----------
    x : tile
        The input.
    alpha : float or tile, default 1.0
        The output approaches −alpha as `x` falls.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.elu, x)(x).round(3)
    array([[-0.632,  2.   ]])
    """
    return apply("elu", x, alpha)


def elu_backward(gradient: Expr, x: Expr, alpha: Term = 1.0) -> Expr:
    """Propagate a gradient back through `elu`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.
    alpha : float or tile, default 1.0
        The factor that the forward form was given.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[-1.0, 2.0]])
    >>> tpp.dispatch(tpp.elu_backward, gradient, x)(gradient, x).round(3)
    array([[ 3.679, 10.   ]])
    """
    return gradient * where(x > 0, 1, exp(x) * alpha)


def tanh(x: Expr) -> Expr:
    """Take the hyperbolic tangent of each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.tanh, x)(x).round(3)
    array([[0.   , 0.762]])
    """
    return apply("tanh", x)


def tanh_backward(gradient: Expr, x: Expr) -> Expr:
    """Propagate a gradient back through `tanh`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.tanh_backward, gradient, x)(gradient, x).round(3)
    array([[10. ,  4.2]])
    """
    # tanh(x) = 2 sigmoid(2x) − 1, and this form keeps the digits that 1 − tanh²(x) would cancel.
    return gradient * (4 * apply("sigmoid_slope", x * 2))


def sigmoid(x: Expr) -> Expr:
    """Apply the logistic function, 1 / (1 + e⁻ˣ), to each element.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.sigmoid, x)(x).round(3)
    array([[0.5  , 0.731]])
    """
    return apply("sigmoid", x)


def sigmoid_backward(gradient: Expr, x: Expr) -> Expr:
    """Propagate a gradient back through `sigmoid`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.sigmoid_backward, gradient, x)(gradient, x).round(3)
    array([[2.5  , 1.966]])
    """
    return gradient * apply("sigmoid_slope", x)


def gelu(x: Expr) -> Expr:
    """Apply the Gaussian error linear unit to each element.

    It is x Φ(x) itself, where Φ is the normal distribution function, and not the approximation with tanh.

    At -inf it gives its limit, 0.

    Parameters
    ----------
    x : tile
        The input.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.array([[-1.0, 1.0]])
    >>> tpp.dispatch(tpp.gelu, x)(x).round(3)
    array([[-0.159,  0.841]])
    """
    return apply("gelu", x)


def gelu_backward(gradient: Expr, x: Expr) -> Expr:
    """Propagate a gradient back through `gelu`.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    x : tile
        The input of the forward form.

    Returns
    -------
    tile
        The gradient of `x`.

    Examples
    --------
    >>> gradient = np.array([[10.0, 10.0]])
    >>> x = np.array([[0.0, 1.0]])
    >>> tpp.dispatch(tpp.gelu_backward, gradient, x)(gradient, x).round(3)
    array([[ 5.   , 10.833]])
    """
    return gradient * apply("gelu_slope", x)


def check_rate(rate: float) -> None:
    """Raise unless the number can be a rate of dropout."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout: the rate must be at least 0 and below 1, not {rate}")


def dropout(x: Expr, seed: Expr | int, rate: Term = 0.5) -> Expr:
    """Zero a random share of the elements, and scale the others by 1 / (1 − rate).

    Which are dropped depends on the seed and their positions alone, and is the same on every device.

    Parameters
    ----------
    x : tile
        The input.
    seed : int
        From 0 to 2**64 − 1: a constant, or an argument that was dispatched as `int`.
    rate : float, default 0.5
        The chance that an element is dropped, at least 0 and below 1: a constant, or an argument that was
        dispatched as `float`.

    Returns
    -------
    tile
        A tile with the shape of `x`.

    Examples
    --------
    >>> x = np.ones((1, 6))
    >>> tpp.dispatch(tpp.dropout, x, int, rate=0.5)(x, 7)
    array([[0., 0., 0., 0., 2., 2.]])
    """
    if not isinstance(rate, Expr):
        check_rate(rate)
    elif rate.op == "scalar":
        rate = Expr("positive", rate.dtype, (rate,), RATE)
    if isinstance(seed, Expr) and seed.dtype != UINT64:
        raise TypeError("dropout: the seed is an integer, or an argument that was dispatched as `int`")
    if not isinstance(seed, Expr):
        seed = constant(operator.index(seed), UINT64)
    _require_tile(x, "dropout")
    row, column = (Expr("positions", _INT32, (x,), axis) for axis in (0, 1))
    is_dropped = Expr("uniform", FLOAT32, (seed, row, column)) < rate
    return where(is_dropped, 0, x * (1 / (1 - rate)))


def dropout_backward(gradient: Expr, seed: Expr | int, rate: Term = 0.5) -> Expr:
    """Propagate a gradient back through `dropout`. The seed takes the place of a stored mask.

    Parameters
    ----------
    gradient : tile
        The gradient of the forward form's output.
    seed : int
        The seed that the forward form was given.
    rate : float, default 0.5
        The rate that the forward form was given.

    Returns
    -------
    tile
        The gradient of the forward form's input.

    Examples
    --------
    >>> gradient = np.full((1, 6), 10.0)
    >>> tpp.dispatch(tpp.dropout_backward, gradient, int, rate=0.5)(gradient, 7)
    array([[ 0.,  0.,  0.,  0., 20., 20.]])
    """
    return dropout(gradient, seed, rate)


# Reductions. They keep their axes, with extent 1.


def _reduce(op: str, x: Expr, axis: int | None) -> Expr:
    (x,) = promote(_require_tile(x, f"reduce_{op}"))
    axes = (0, 1) if axis is None else (normalize_axis_index(axis, 2),)
    return Expr(op, x.dtype, (x,), axes)


def reduce_sum(x: Expr, axis: int | None = None) -> Expr:
    """Add up the elements along an axis.

    Parameters
    ----------
    x : tile
        The input.
    axis : {None, 0, 1}, default None
        0 reduces each column, 1 each row, and None the whole tile.

    Returns
    -------
    tile
        A tile that keeps the reduced axes, with extent 1.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> tpp.dispatch(tpp.reduce_sum, x, axis=0)(x)
    array([[4., 6.]])
    """
    return _reduce("sum", x, axis)


def reduce_sum_of_squares(x: Expr, axis: int | None = None) -> Expr:
    """Add up the squares of the elements along an axis.

    Parameters
    ----------
    x : tile
        The input.
    axis : {None, 0, 1}, default None
        0 reduces each column, 1 each row, and None the whole tile.

    Returns
    -------
    tile
        A tile that keeps the reduced axes, with extent 1.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> tpp.dispatch(tpp.reduce_sum_of_squares, x)(x)
    array([[30.]])
    """
    return _reduce("sum", square(x), axis)


def reduce_max(x: Expr, axis: int | None = None) -> Expr:
    """Find the largest element along an axis.

    Parameters
    ----------
    x : tile
        The input.
    axis : {None, 0, 1}, default None
        0 reduces each column, 1 each row, and None the whole tile.

    Returns
    -------
    tile
        A tile that keeps the reduced axes, with extent 1.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> tpp.dispatch(tpp.reduce_max, x, axis=1)(x)
    array([[2.],
           [4.]])
    """
    return _reduce("max", x, axis)


def reduce_min(x: Expr, axis: int | None = None) -> Expr:
    """Find the smallest element along an axis.

    Parameters
    ----------
    x : tile
        The input.
    axis : {None, 0, 1}, default None
        0 reduces each column, 1 each row, and None the whole tile.

    Returns
    -------
    tile
        A tile that keeps the reduced axes, with extent 1.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> tpp.dispatch(tpp.reduce_min, x, axis=0)(x)
    array([[1., 2.]])
    """
    return _reduce("min", x, axis)


# Moves and conversions


def transpose(x: Expr) -> Expr:
    """Swap the rows and the columns of a tile.

    Parameters
    ----------
    x : tile
        An m × n tile.

    Returns
    -------
    tile
        An n × m tile.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> tpp.dispatch(tpp.transpose, x)(x)
    array([[1., 3.],
           [2., 4.]])
    """
    return Expr("transpose", _require_tile(x, "transpose").dtype, (x,))


def vnni_pack(x: Expr) -> Expr:
    """Interleave each pair of rows, into the order that `gemm` takes with ``vnni=True``.

    Parameters
    ----------
    x : tile
        A k × n tile of bfloat16. An odd last row is paired with zeros.

    Returns
    -------
    tile
        A ⌈k/2⌉ × 2n tile of bfloat16.

    Examples
    --------
    >>> from ml_dtypes import bfloat16
    >>> x = np.array([[1, 2], [3, 4], [5, 6]], bfloat16)
    >>> tpp.dispatch(tpp.vnni_pack, x)(x).astype(float)
    array([[1., 3., 2., 4.],
           [5., 0., 6., 0.]])
    """
    return Expr("vnni_pack", BFLOAT16, (_require_tile(x, "vnni_pack", BFLOAT16),))


def pad(x: Expr, widths: int | Sequence[Any]) -> Expr:
    """Surround a tile with zeros.

    Parameters
    ----------
    x : tile
        The input.
    widths : int or sequence
        ``((top, bottom), (left, right))``, or what broadcasts to that, as in `numpy.pad`. No width may be negative.

    Returns
    -------
    tile
        A tile that is larger by those rows and columns.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0]])
    >>> tpp.dispatch(tpp.pad, x, widths=((0, 1), (1, 0)))(x)
    array([[0., 1., 2.],
           [0., 0., 0.]])
    """
    table = np.asarray(widths)
    can_broadcast = table.ndim <= 2 and set(table.shape) <= {1, 2}
    if table.dtype.kind not in "iu" or not can_broadcast or table.min() < 0:
        raise ValueError(f"pad: widths must be ((top, bottom), (left, right)), whole and not negative; not {widths!r}")
    (top, bottom), (left, right) = np.broadcast_to(table, (2, 2)).tolist()
    return Expr("pad", _require_tile(x, "pad").dtype, (x,), ((top, bottom), (left, right)))


def gather(x: Expr, indices: Expr, axis: int = 0) -> Expr:
    """Pick rows or columns of a tile by their indices.

    Parameters
    ----------
    x : tile
        The tile to pick from.
    indices : tile
        A vector of int32 or int64, which must be an argument of the kernel. Negative indices do not wrap.
    axis : {0, 1}, default 0
        0 picks rows, and 1 picks columns.

    Returns
    -------
    tile
        A tile with a row or a column for each index.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> indices = np.array([1, 1, 0])
    >>> tpp.dispatch(tpp.gather, x, indices)(x, indices)
    array([[3., 4.],
           [3., 4.],
           [1., 2.]])
    """
    _require_tile(x, "gather")
    _require_tile(indices, "gather's indices", *INDEX_DTYPES)
    return Expr("gather", x.dtype, (x, indices), normalize_axis_index(axis, 2))


def scatter(x: Expr, indices: Expr, into: Expr, axis: int = 0) -> Expr:
    """Replace rows or columns of a tile by their indices.

    Parameters
    ----------
    x : tile
        The new values, with a row or a column for each index.
    indices : tile
        A vector of int32 or int64, which must be an argument of the kernel. No index may repeat or be negative.
    into : tile
        The tile whose other elements are kept. It changes only if the call also passes it as ``out=``.
    axis : {0, 1}, default 0
        0 replaces rows, and 1 replaces columns.

    Returns
    -------
    tile
        A tile with the shape and dtype of `into`.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0]])
    >>> indices = np.array([1])
    >>> into = np.zeros((2, 2))
    >>> tpp.dispatch(tpp.scatter, x, indices, into)(x, indices, into)
    array([[0., 0.],
           [1., 2.]])
    """
    dtype = _require_tile(into, "scatter").dtype
    accepted = REAL_DTYPES if dtype in REAL_DTYPES else [dtype]
    _require_tile(x, "scatter", *accepted)
    _require_tile(indices, "scatter's indices", *INDEX_DTYPES)
    return Expr("scatter", dtype, (cast(x, dtype), indices, into), normalize_axis_index(axis, 2))


def replicate(x: Expr, shape: Sequence[int]) -> Expr:
    """Repeat a row, a column or one element to fill a shape.

    Parameters
    ----------
    x : tile
        A tile that broadcasts to the shape.
    shape : sequence of int
        The rows and the columns to fill.

    Returns
    -------
    tile
        A tile of that shape.

    Examples
    --------
    >>> x = np.array([[1.0, 2.0]])
    >>> tpp.dispatch(tpp.replicate, x, shape=(2, 2))(x)
    array([[1., 2.],
           [1., 2.]])
    """
    return Expr("replicate", _require_tile(x, "replicate").dtype, (x,), shape_of(Tile(shape)))


def quantize(x: Expr, scale: Term) -> Expr:
    """Round x / scale to the nearest int8, with ties to even. NaN becomes 0.

    Parameters
    ----------
    x : tile
        The input.
    scale : float or tile
        The value that one step of int8 stands for.

    Returns
    -------
    tile
        A tile of int8. Quotients beyond its range become −128 or 127.

    Examples
    --------
    >>> x = np.array([[1.0, 1.25, 100.0]])
    >>> tpp.dispatch(tpp.quantize, x, scale=0.5)(x)
    array([[  2,   2, 127]], dtype=int8)
    """
    return Expr("quantize", _INT8, (div(x, scale),))


def dequantize(x: Expr, scale: Term) -> Expr:
    """Convert int8 to float32, and multiply it by a scale.

    Parameters
    ----------
    x : tile
        A tile of int8, such as `quantize` gives.
    scale : float or tile
        The value that one step of int8 stands for.

    Returns
    -------
    tile
        A tile of float32, or of float64 if `scale` is a tile of that.

    Examples
    --------
    >>> x = np.array([[2, -3]], np.int8)
    >>> tpp.dispatch(tpp.dequantize, x, scale=0.5)(x)
    array([[ 1. , -1.5]], dtype=float32)
    """
    return cast(_require_tile(x, "dequantize", _INT8), FLOAT32) * scale


def convert(x: Expr, dtype: DTypeLike) -> Expr:
    """Convert each element to a floating dtype, rounding to the nearest.

    Parameters
    ----------
    x : tile
        The input.
    dtype : dtype
        float32, float64 or bfloat16.

    Returns
    -------
    tile
        A tile of that dtype.

    Examples
    --------
    >>> x = np.array([[0.5, 2.0]])
    >>> tpp.dispatch(tpp.convert, x, dtype="float32")(x)
    array([[0.5, 2. ]], dtype=float32)
    """
    dtype = np.dtype(dtype)
    if dtype not in REAL_DTYPES:
        raise TypeError(f"convert gives float32, float64 or bfloat16, not {dtype}; quantize gives int8")
    return Expr("convert", dtype, (cast(_require_tile(x, "convert"), dtype),))


def split(x: Expr) -> tuple[Expr, Expr]:
    """Split each float32 into its upper and its lower 16 bits.

    Parameters
    ----------
    x : tile
        A tile of float32.

    Returns
    -------
    high : tile
        The upper halves as bfloat16, which are the elements rounded towards zero.
    low : tile
        The lower halves as uint16.

    Examples
    --------
    >>> x = np.array([[1.0, 1.0 + 2**-23]], np.float32)
    >>> high, low = tpp.dispatch(tpp.split, x)(x)
    >>> high.astype(float)
    array([[1., 1.]])
    >>> low
    array([[0, 1]], dtype=uint16)
    """
    _require_tile(x, "split", FLOAT32)
    high = Expr("high_half", UINT16, (x,))
    low = Expr("low_half", UINT16, (x,))
    return view(high, BFLOAT16), low


def join(high: Expr, low: Expr) -> Expr:
    """Put the two halves that `split` gives together again.

    Parameters
    ----------
    high : tile
        The upper halves as bfloat16.
    low : tile
        The lower halves as uint16.

    Returns
    -------
    tile
        A tile of float32.

    Examples
    --------
    >>> x = np.array([[0.1, 0.2]], np.float32)
    >>> high, low = tpp.dispatch(tpp.split, x)(x)
    >>> tpp.dispatch(tpp.join, high, low)(high, low)
    array([[0.1, 0.2]], dtype=float32)
    """
    _require_tile(high, "join", BFLOAT16)
    _require_tile(low, "join's lower half", UINT16)
    return Expr("join", FLOAT32, (high, low))


# Binary and ternary. Rows, columns and single elements broadcast.


def add(a: Term, b: Term) -> Expr:
    """Add two tiles element by element, as ``a + b`` does.

    Parameters
    ----------
    a : tile or float
        The first term.
    b : tile or float
        The second term. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.add, a, b)(a, b)
    array([[5., 8.]])
    """
    return apply("add", a, b)


def sub(a: Term, b: Term) -> Expr:
    """Subtract one tile from another element by element, as ``a - b`` does.

    Parameters
    ----------
    a : tile or float
        The values to subtract from.
    b : tile or float
        The values to subtract. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.sub, a, b)(a, b)
    array([[-3.,  4.]])
    """
    return apply("subtract", a, b)


def mul(a: Term, b: Term) -> Expr:
    """Multiply two tiles element by element, as ``a * b`` does.

    Parameters
    ----------
    a : tile or float
        The first factor.
    b : tile or float
        The second factor. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.mul, a, b)(a, b)
    array([[ 4., 12.]])
    """
    return apply("multiply", a, b)


def div(a: Term, b: Term) -> Expr:
    """Divide one tile by another element by element, as ``a / b`` does.

    Parameters
    ----------
    a : tile or float
        The dividend.
    b : tile or float
        The divisor. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.div, a, b)(a, b)
    array([[0.25, 3.  ]])
    """
    return apply("divide", a, b)


def maximum(a: Term, b: Term) -> Expr:
    """Take the larger of each pair of elements. If either is NaN, so is the result.

    Parameters
    ----------
    a : tile or float
        The first operand.
    b : tile or float
        The second operand. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.maximum, a, b)(a, b)
    array([[4., 6.]])
    """
    return apply("maximum", a, b)


def minimum(a: Term, b: Term) -> Expr:
    """Take the smaller of each pair of elements. If either is NaN, so is the result.

    Parameters
    ----------
    a : tile or float
        The first operand.
    b : tile or float
        The second operand. A row, a column or a single element broadcasts, in either operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.minimum, a, b)(a, b)
    array([[1., 2.]])
    """
    return apply("minimum", a, b)


def compare(a: Term, b: Term, relation: str) -> Expr:
    """Compare two tiles element by element.

    The operators ``<``, ``<=``, ``>`` and ``>=`` do the same in an equation, but ``==`` and ``!=`` do not.

    Parameters
    ----------
    a : tile or float
        The left side.
    b : tile or float
        The right side. A row, a column or a single element broadcasts, in either operand.
    relation : {"<", "<=", ">", ">=", "==", "!="}
        The relation to test.

    Returns
    -------
    tile
        A mask: a tile of bool that is true where the relation holds.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.compare, a, b, relation="<")(a, b)
    array([[ True, False]])
    """
    if relation not in _RELATIONS:
        raise ValueError(f"compare: the relation is one of {' '.join(_RELATIONS)}; not {relation!r}")
    return apply(_RELATIONS[relation], a, b)


def multiply_add(a: Term, b: Term, c: Term) -> Expr:
    """Compute a × b + c for each element, with one rounding.

    Parameters
    ----------
    a : tile or float
        The first factor.
    b : tile or float
        The second factor.
    c : tile or float
        The term to add. A row, a column or a single element broadcasts, in any operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> a = np.array([[1.0, 6.0]])
    >>> b = np.array([[4.0, 2.0]])
    >>> tpp.dispatch(tpp.multiply_add, a, b, float)(a, b, 0.5)
    array([[ 4.5, 12.5]])
    """
    return apply("multiply_add", a, b, c)


def select(condition: Expr, a: Term, b: Term) -> Expr:
    """Take each element from `a` where a mask is true, and from `b` elsewhere.

    Parameters
    ----------
    condition : tile
        A mask: a tile of bool, such as `compare` gives.
    a : tile or float
        The values where the mask is true.
    b : tile or float
        The values where it is false. A row, a column or a single element broadcasts, in any operand.

    Returns
    -------
    tile
        A tile with the broadcast shape of the operands.

    Examples
    --------
    >>> x = np.array([[1.0, 6.0]])
    >>> tpp.dispatch(lambda x: tpp.select(x > 5, x, -1), x)(x)
    array([[-1.,  6.]])
    """
    if isinstance(condition, bool):
        raise TypeError("select's condition is a plain bool. Test equality with compare, not ==.")
    return where(_require_tile(condition, "select's condition", BOOL), a, b)


def gemm(a: Expr, b: Expr, c: Expr | None = None, beta: Term = 1.0, vnni: bool = False) -> Expr:
    """Multiply two matrices and add a third: βC + AB.

    Elementwise primitives on the result run before it leaves the registers. bfloat16 is summed in float32.

    Parameters
    ----------
    a : tile
        An m × k tile of float32, float64 or bfloat16.
    b : tile
        A k × n tile of one of those dtypes.
    c : tile, optional
        The tile to add. A row, a column or a single element broadcasts.
    beta : float, default 1.0
        The factor of `c`: a constant, or an argument that was dispatched as `float`. At 0, `c` has no effect even
        if it holds NaN.
    vnni : bool, default False
        Whether B is bfloat16 in the order that `vnni_pack` gives.

    Returns
    -------
    tile
        An m × n tile.

    Examples
    --------
    >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> b = np.eye(2)
    >>> c = np.ones((2, 2))
    >>> tpp.dispatch(tpp.gemm, a, b, c, beta=10)(a, b, c)
    array([[11., 12.],
           [13., 14.]])
    """
    b_dtypes = [BFLOAT16] if vnni else REAL_DTYPES
    _require_tile(a, "gemm", *REAL_DTYPES)
    _require_tile(b, "gemm's B", *b_dtypes)
    dtype = np.result_type(working_dtype(a.dtype), working_dtype(b.dtype))
    product = Expr("gemm", dtype, (a, b), bool(vnni))
    if c is None or beta == 0:
        return product
    if isinstance(beta, Expr):
        return where(compare(beta, 0, "=="), product, multiply_add(beta, c, product))
    return product + c if beta == 1 else multiply_add(beta, c, product)


def brgemm(a: Expr, b: Expr, c: Expr | None = None, beta: Term = 1.0, vnni: bool = False) -> Expr:
    """Add up the products of two batches of matrices: βC + Σ AᵢBᵢ.

    A block of the result stays in registers through the whole batch, and through the elementwise primitives that
    follow. bfloat16 is summed in float32.

    Parameters
    ----------
    a : batch
        An argument that was dispatched as a `Batch` of m × k tiles.
    b : batch
        An argument that was dispatched as a `Batch` of k × n tiles. Each call passes as many as it does for `a`.
    c : tile, optional
        The tile to add. A row, a column or a single element broadcasts.
    beta : float, default 1.0
        The factor of `c`: a constant, or an argument that was dispatched as `float`. At 0, `c` has no effect even
        if it holds NaN.
    vnni : bool, default False
        Whether B is bfloat16 in the order that `vnni_pack` gives.

    Returns
    -------
    tile
        An m × n tile.

    Examples
    --------
    >>> batch = tpp.Batch(tpp.Tile((2, 2), "float64"))
    >>> a = np.ones((3, 2, 2))
    >>> b = np.ones((3, 2, 2))
    >>> tpp.dispatch(tpp.brgemm, batch, batch)(a, b)
    array([[6., 6.],
           [6., 6.]])
    """
    return gemm(a, b, c, beta, vnni)
