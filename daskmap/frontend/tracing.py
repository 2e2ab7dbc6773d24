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
from daskmap.kernels.stencil.update import Update
from daskmap.program.expr import BOOL, COMPARISONS, FLOAT64, Expr, apply, cast, clip_with, constant, number_of, where

_MOST_FACTORS = 64


def real(value: Any) -> Expr:
    """A truth value counts as 0 or 1, as in Python and C."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, Cell):
        return cast(value.expr, FLOAT64)
    if not isinstance(value, Real | np.bool_):
        hint = " Pass a field over the grid in coefficients=." if hasattr(value, "shape") else ""
        raise TypeError(f"a stencil computes with its cells and real numbers, not with {type(value).__name__}.{hint}")
    return constant(float(value), FLOAT64)


def _truth(value: Any) -> Expr:
    return value.expr if isinstance(value, Cell) and value.expr.dtype == BOOL else apply("not_equal", real(value), 0)


def _arithmetic(op: str, *values: Any) -> Expr:
    return apply(op, *map(real, values))


def _logic(op: str, *values: Any) -> Expr:
    return Expr(op, BOOL, tuple(map(_truth, values)))


def _bitwise(op: str, *values: Any) -> Expr:
    if not all(isinstance(v, bool | np.bool_) or (isinstance(v, Cell) and v.expr.dtype == BOOL) for v in values):
        raise TypeError("in a stencil, &, |, ^ and ~ take only comparisons. For a mask k, write k != 0.")
    return _logic(op, *values)


def _any_power(x: Expr, y: Expr) -> Expr:
    size = apply("exp", y * apply("log", apply("absolute", x)))
    is_whole, is_even = (apply("equal", apply("rint", each), each) for each in (y, y * 0.5))
    signed = where(x < 0, where(is_even, size, where(is_whole, -size, np.nan)), size)
    return where(apply("equal", y, 0) | apply("equal", x, 1), 1, signed)


def _power(base: Any, exponent: Any) -> Expr:
    x, y = real(base), real(exponent)
    if y.op != "constant" or (halves := 2 * abs(number_of(y))) % 1 or not halves <= 2 * _MOST_FACTORS:
        return _any_power(x, y)
    factors, count = [apply("sqrt", x)] * int(halves % 2), int(halves // 2)
    while count:
        factors, x, count = factors + [x] * (count % 2), x * x, count // 2
    product = reduce(operator.mul, factors) if factors else real(1)
    return 1 / product if number_of(y) < 0 else product


def _ignoring_nan(op: str, a: Any, b: Any) -> Expr:
    return where(_arithmetic(op, a, b) | _arithmetic("not_equal", b, b), real(a), real(b))


_PLAIN = (
    "add subtract multiply divide negative positive absolute square sqrt reciprocal rint exp log tanh maximum minimum"
)
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_arithmetic, name) for name in (*_PLAIN.split(), *COMPARISONS)},
    **{f"logical_{op}": partial(_logic, f"bitwise_{op}") for op in ("and", "or", "xor")},
    **{op: partial(_bitwise, op) for op in ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")},
    "logical_not": partial(_logic, "invert"),
    "fabs": partial(_arithmetic, "absolute"),
    "fmax": partial(_ignoring_nan, "greater"),
    "fmin": partial(_ignoring_nan, "less"),
    "power": _power,
    "sign": lambda x: where(real(x) > 0, 1, where(real(x) < 0, -1, real(x))),
    "where": lambda condition, x, y: where(_truth(condition), real(x), real(y)),
}


class Cell(NDArrayOperatorsMixin):
    """A value that differs from cell to cell. It is traced in float64, and runs in the grid's dtype."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        keywords.pop("out", None)  # `total += cell` rebinds the name.
        if method != "__call__" or keywords:
            raise TypeError(f"a stencil can only call {ufunc.__name__}, without keywords")
        return called(ufunc.__name__, inputs)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if function is np.clip:
            return clip_with(lambda name, *values: called(name, values), *arguments, **keywords)
        return called(function.__name__, arguments)

    def __bool__(self) -> bool:
        raise TypeError(
            "a stencil's cell has no truth value, since it stands for all cells. For if, and, or, max and min, "
            "use np.where, &, |, np.maximum and np.minimum."
        )

    def __float__(self) -> float:
        raise TypeError("a stencil's cell is not a number. In place of math's functions, use NumPy's, such as np.sqrt.")


class Cells(np.ndarray[Any, Any]):
    """A slice of a Window. NumPy's own loops over objects would ask for each cell's truth."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if keywords.get("where", True) is not True:
            raise TypeError(f"a stencil's {ufunc.__name__} takes no where=. Use np.where.")
        kept: dict[str, Any] = {name: keywords[name] for name in ("axis", "keepdims", "initial") if name in keywords}
        return _by_cell(ufunc if ufunc.signature else _elementwise(ufunc.__name__, ufunc.nin), method, inputs, kept)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function in (np.clip, np.where):
            return Cell(real(0)).__array_function__(function, types, arguments, keywords)
        return super().__array_function__(function, types, arguments, keywords)


def _elementwise(name: str, arity: int) -> Any:
    return np.frompyfunc(lambda *each: called(name, each), arity, 1, identity=None)


def _by_cell(ufunc: Any, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    made = getattr(ufunc, method)(*(np.array(each, object) for each in inputs), **keywords)
    return made.view(Cells) if isinstance(made, np.ndarray) else made


def called(name: str, arguments: tuple[Any, ...]) -> Any:
    if name not in _FUNCTIONS:
        raise TypeError(
            f"a stencil has no {name}. It has arithmetic, **, comparisons, &, |, ~, and NumPy's where, clip, "
            "sign, abs, sqrt, exp, log, tanh, maximum and minimum."
        )
    if not any(isinstance(each, np.ndarray) and each.dtype == object for each in arguments):
        return Cell(_FUNCTIONS[name](*arguments))
    return _by_cell(_elementwise(name, len(arguments)), "__call__", arguments, {})


class Window(Cell):
    """An array, seen from the cell that is updated. Without an index it is that cell."""

    def __init__(self, array: int, rank: int) -> None:
        super().__init__(tap(array, (0,) * rank))
        self._array, self._rank = array, rank

    def __iter__(self) -> Any:
        raise TypeError("a stencil's grid has no end to iterate to. Take a slice, such as u[-1:2].")

    def __getitem__(self, key: Any) -> Any:
        """Slices, which are relative too, give a NumPy array of cells."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) != self._rank:
            raise IndexError(f"the grid has {self._rank} axes, and the stencil gives {len(key)} offsets: {list(key)}")
        offsets = list(map(_offsets, key))
        shape = [len(each) for each, entry in zip(offsets, key, strict=True) if isinstance(entry, slice)]
        if not all(shape):
            raise IndexError(f"{list(key)} takes no cells. A stencil's slices are offsets: -1:2 is the three nearest.")
        check_limit("operations in one stencil", int(np.prod(shape)))
        cells = [Cell(tap(self._array, offset)) for offset in itertools.product(*offsets)]
        return np.array(cells, object).reshape(shape).view(Cells) if shape else cells[0]


def _offsets(entry: Any) -> range:
    try:
        if isinstance(entry, slice):
            return range(entry.start, entry.stop, entry.step or 1)
        return range(entry, entry + 1)
    except TypeError:
        raise TypeError(f"a stencil's offset is an integer, or a slice with both ends, not {entry!r}") from None


def traced(function: Callable[..., Any], rank: int, coefficients: int) -> Update:
    windows = [Window(array, rank) for array in range(1 + coefficients)]
    try:
        inspect.signature(function).bind(*windows)
    except TypeError as error:
        raise TypeError(f"update is called with the grid and {coefficients} coefficients: {error}") from None
    if isinstance(value := function(*windows), np.ndarray) and value.size > 1:
        raise TypeError(f"update must give one cell's value, and gives an array of shape {value.shape}. Sum it.")
    return Update.checked(real(value), rank)
