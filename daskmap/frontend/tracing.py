"""Stand-ins for the cells of a grid, which record the arithmetic that is done on them."""

import inspect
import itertools
import operator
from collections.abc import Callable
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from daskmap.errors import check_limit
from daskmap.kernels.stencil.taps import tap
from daskmap.kernels.stencil.update import Update, make_update
from daskmap.program.expr import (
    BOOL,
    COMPARISONS,
    FLOAT64,
    Expr,
    apply,
    cast,
    clip_with,
    constant,
    constant_value,
    where,
)

_MAX_FACTORS = 64
"""The largest constant exponent that is multiplied out."""
_REDUCTION_KEYWORDS = ("axis", "keepdims", "initial")


def to_real(value: Any) -> Expr:
    """Return a cell or a number as a float64 formula. A truth value counts as 0 or 1, as in Python and C."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, Cell):
        return cast(value.expr, FLOAT64)
    if not isinstance(value, Real | np.bool_):
        hint = " Pass a field over the grid in coefficients=." if hasattr(value, "shape") else ""
        raise TypeError(f"a stencil computes with its cells and real numbers, not with {type(value).__name__}.{hint}")
    return constant(float(value), FLOAT64)


def _is_comparison(value: Any) -> bool:
    return isinstance(value, Cell) and value.expr.dtype == BOOL


def _to_bool(value: Any) -> Expr:
    return value.expr if _is_comparison(value) else apply("not_equal", to_real(value), 0)


def _arithmetic(op: str, *values: Any) -> Expr:
    return apply(op, *map(to_real, values))


def _logical(op: str, *values: Any) -> Expr:
    return Expr(op, BOOL, tuple(map(_to_bool, values)))


def _bitwise(op: str, *values: Any) -> Expr:
    if not all(isinstance(each, bool | np.bool_) or _is_comparison(each) for each in values):
        raise TypeError("in a stencil, &, |, ^ and ~ take only comparisons. For a mask k, write k != 0.")
    return _logical(op, *values)


def _is_whole(x: Expr) -> Expr:
    return apply("equal", apply("rint", x), x)


def _general_power(x: Expr, y: Expr) -> Expr:
    """Return x ** y by way of exp and log. A negative base needs a whole exponent."""
    magnitude = apply("exp", y * apply("log", apply("absolute", x)))
    unless_even = where(_is_whole(y), -magnitude, np.nan)
    of_negative_base = where(_is_whole(y * 0.5), magnitude, unless_even)
    signed = where(x < 0, of_negative_base, magnitude)
    is_one = apply("equal", y, 0) | apply("equal", x, 1)
    return where(is_one, 1, signed)


def _power(base: Any, exponent: Any) -> Expr:
    """Return a power. If the exponent is a small constant multiple of a half, that takes only products and a root."""
    x = to_real(base)
    y = to_real(exponent)
    if y.op != "constant":
        return _general_power(x, y)
    halves = 2 * abs(constant_value(y))
    if halves % 1 or not halves <= 2 * _MAX_FACTORS:
        return _general_power(x, y)

    whole, has_half = divmod(int(halves), 2)
    factors = [apply("sqrt", x)] if has_half else []
    while whole:  # Exponentiation by squaring.
        if whole % 2:
            factors.append(x)
        x = x * x
        whole //= 2
    product = reduce(operator.mul, factors) if factors else to_real(1)
    return 1 / product if constant_value(y) < 0 else product


def _pick_ignoring_nan(comparison: str, a: Any, b: Any) -> Expr:
    """Return `a` if it wins the comparison or `b` is NaN, and otherwise `b`, as fmax and fmin do."""
    a_wins = _arithmetic(comparison, a, b)
    b_is_nan = _arithmetic("not_equal", b, b)
    return where(a_wins | b_is_nan, to_real(a), to_real(b))


def _sign(value: Any) -> Expr:
    x = to_real(value)
    return where(x > 0, 1, where(x < 0, -1, x))


_ARITHMETIC = (
    "add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "square", "sqrt", "reciprocal", "rint",
    "exp", "log", "tanh", "maximum", "minimum",
)  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_arithmetic, name) for name in (*_ARITHMETIC, *COMPARISONS)},
    **{f"logical_{op}": partial(_logical, f"bitwise_{op}") for op in ("and", "or", "xor")},
    **{op: partial(_bitwise, op) for op in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")},
    "logical_not": partial(_logical, "invert"),
    "fabs": partial(_arithmetic, "absolute"),
    "fmax": partial(_pick_ignoring_nan, "greater"),
    "fmin": partial(_pick_ignoring_nan, "less"),
    "power": _power,
    "sign": _sign,
    "where": lambda condition, x, y: where(_to_bool(condition), to_real(x), to_real(y)),
}
"""The functions that a stencil has, by their names in NumPy."""


class Cell(NDArrayOperatorsMixin):
    """A value that differs from cell to cell. It is traced in float64, and runs in the grid's dtype."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        keywords.pop("out", None)  # `total += cell` rebinds the name.
        if method != "__call__" or keywords:
            raise TypeError(f"a stencil can only call {ufunc.__name__}, without keywords")
        return trace_call(ufunc.__name__, inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return _call_array_function(function, arguments, keywords)

    def __bool__(self) -> bool:
        raise TypeError(
            "a stencil's cell has no truth value, since it stands for all cells. For if, and, or, max and min, "
            "use np.where, &, |, np.maximum and np.minimum."
        )

    def __float__(self) -> float:
        raise TypeError("a stencil's cell is not a number. In place of math's functions, use NumPy's, such as np.sqrt.")


class Cells(np.ndarray[Any, Any]):
    """An array of cells, as a slice of a Window gives.

    It takes over the ufuncs, because NumPy's own loops over objects would ask for each cell's truth value.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if keywords.get("where", True) is not True:
            raise TypeError(f"a stencil's {ufunc.__name__} takes no where=. Use np.where.")
        kept = {name: keywords[name] for name in _REDUCTION_KEYWORDS if name in keywords}
        # One with a signature, such as matmul, only adds and multiplies its objects, so it serves as it is.
        on_objects = ufunc if ufunc.signature else _object_ufunc(ufunc.__name__, ufunc.nin)
        return _apply_to_objects(on_objects, method, inputs, kept)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in (np.clip, np.where):
            return _call_array_function(function, arguments, keywords)
        return super().__array_function__(function, types, arguments, keywords)


def _call_array_function(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if function is np.clip:
        return clip_with(lambda name, *values: trace_call(name, values), *arguments, **keywords)
    return trace_call(function.__name__, arguments)


def _object_ufunc(name: str, arity: int) -> Any:
    """Return a ufunc that traces the function of that name on each element of arrays of objects."""
    return np.frompyfunc(lambda *values: trace_call(name, values), arity, 1, identity=None)


def _apply_to_objects(ufunc: Any, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    arrays = [np.array(each, object) for each in inputs]
    result = getattr(ufunc, method)(*arrays, **keywords)
    return result.view(Cells) if isinstance(result, np.ndarray) else result


def trace_call(name: str, arguments: tuple[Any, ...]) -> Any:
    """Trace NumPy's function of that name on cells, arrays of cells and numbers. Returns a Cell, or Cells."""
    if name not in _FUNCTIONS:
        raise TypeError(
            f"a stencil has no {name}. It has arithmetic, **, comparisons, &, |, ~, and NumPy's where, clip, "
            "sign, abs, sqrt, exp, log, tanh, maximum and minimum."
        )
    if any(isinstance(each, np.ndarray) and each.dtype == object for each in arguments):
        return _apply_to_objects(_object_ufunc(name, len(arguments)), "__call__", arguments, {})
    return Cell(_FUNCTIONS[name](*arguments))


class Window(Cell):
    """An array, seen from the cell that is updated. Without an index it is that cell."""

    def __init__(self, array: int, rank: int) -> None:
        super().__init__(tap(array, (0,) * rank))
        self._array = array
        self._rank = rank

    def __iter__(self) -> Any:
        raise TypeError("a stencil's grid has no end to iterate to. Take a slice, such as u[-1:2].")

    def __getitem__(self, key: Any) -> Any:
        """Return the cell at these offsets. Slices, which are relative too, give an array of cells."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) != self._rank:
            raise IndexError(f"the grid has {self._rank} axes, and the stencil gives {len(key)} offsets: {list(key)}")
        offsets = [_offsets_of(entry) for entry in key]
        shape = [len(each) for each, entry in zip(offsets, key, strict=True) if isinstance(entry, slice)]
        if not all(shape):
            raise IndexError(f"{list(key)} takes no cells. A stencil's slices are offsets: -1:2 is the three nearest.")
        check_limit("operations in one stencil", int(np.prod(shape)))
        cells = [Cell(tap(self._array, offset)) for offset in itertools.product(*offsets)]
        return np.array(cells, object).reshape(shape).view(Cells) if shape else cells[0]


def _offsets_of(entry: Any) -> range:
    try:
        if isinstance(entry, slice):
            return range(entry.start, entry.stop, entry.step or 1)
        return range(entry, entry + 1)
    except TypeError:
        raise TypeError(f"a stencil's offset is an integer, or a slice with both ends, not {entry!r}") from None


def trace_update(function: Callable[..., Any], rank: int, coefficients: int) -> Update:
    """Call a user's update once, on Windows of the grid and of so many coefficients, and return its formula."""
    windows = [Window(array, rank) for array in range(1 + coefficients)]
    try:
        inspect.signature(function).bind(*windows)
    except TypeError as error:
        raise TypeError(f"update is called with the grid and {coefficients} coefficients: {error}") from None
    value = function(*windows)
    if isinstance(value, np.ndarray) and value.size > 1:
        raise TypeError(f"update must give one cell's value, and gives an array of shape {value.shape}. Sum it.")
    return make_update(to_real(value), rank)
