"""The values of C's expressions. Constants fold by C's rules, so that 1/4 is 0, and 0.1f is not 0.1."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.frontend.c_integers import INT, IntegerType, as_offset, parse_integer, type_of
from daskmap.frontend.tracing import Cell


def _truncating_divide(a: int, b: int) -> int:
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


def _truncating_remainder(a: int, b: int) -> int:
    remainder = abs(a) % abs(b)
    return remainder if a >= 0 else -remainder


_ARITHMETIC = ("+", "-", "*", "/")
_OPERATORS = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "<": np.less, "<=": np.less_equal,
    ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal, "&&": np.logical_and,
    "||": np.logical_or,
}  # fmt: skip
_INTEGER_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _truncating_divide,
    "%": _truncating_remainder,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << (b % 64),
    ">>": lambda a, b: a >> (b % 64),
}
_FUNCTIONS = {name: getattr(np, name) for name in ("sqrt", "fabs", "exp", "log", "tanh", "rint", "fmax", "fmin", "pow")}
_CONSTANT_FUNCTIONS = {
    name: getattr(np, name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "floor", "ceil", "cbrt", "log10")
}
"""These may be called only on constants."""


class Unsupported(Exception):
    """The C is not a stencil that can be read. The message is the reason, to which the caller adds the line."""


@dataclass(frozen=True, slots=True)
class AffineInt:
    """An integer that depends on loop indices or on sizes: a sum of names, each times a factor."""

    terms: tuple[tuple[str, int], ...]
    """Each name with its factor. The name "" has the constant term."""

    @classmethod
    def symbol(cls, name: str) -> "AffineInt":
        """Return the integer that is just this name."""
        return cls(((name, 1),))


class IntegerCell(Cell):
    """An integer that differs from cell to cell: a comparison, or an element of a mask."""


CValue = int | np.float32 | np.float64 | AffineInt | Cell
"""What an expression evaluates to. A `float` or `double` constant is a NumPy scalar."""


def parse_literal(text: str, type_: str) -> CValue:
    """Return the value of a constant in the source, given the type that pycparser found for it."""
    if type_ in ("char", "string"):
        raise Unsupported(f"{text} is not a number")
    if "int" in type_:
        integer = parse_integer(text)
        if integer is None:
            raise Unsupported("this integer overflows")
        return integer
    digits = text.rstrip("fFlL")
    number = float.fromhex(digits) if digits[:2].lower() == "0x" else float(digits)
    return np.float32(number) if type_ == "float" else np.float64(number)


def _check_overflow(number: int) -> int:
    if abs(number) >= 2**63:
        raise Unsupported("this integer overflows")
    return number


def terms_of(value: int | AffineInt) -> Counter[str]:
    """Return a new Counter with the factor of each name, and the constant term under ""."""
    return Counter(dict(value.terms) if isinstance(value, AffineInt) else {"": as_offset(value)})


def _from_terms(terms: Mapping[str, int]) -> int | AffineInt:
    """Return the sum of these terms, as an int if no name is left in it."""
    nonzero = sorted((name, factor) for name, factor in terms.items() if factor)
    has_names = any(name for name, _ in nonzero)
    return AffineInt(tuple(nonzero)) if has_names else terms.get("", 0)


def add(a: int | AffineInt, b: int | AffineInt) -> int | AffineInt:
    """Return a + b, with like terms collected."""
    terms = terms_of(a)
    terms.update(terms_of(b))
    return _from_terms(terms)


def subtract(a: int | AffineInt, b: int | AffineInt) -> int | AffineInt:
    """Return a - b, with like terms collected."""
    terms = terms_of(a)
    terms.subtract(terms_of(b))
    return _from_terms(terms)


def apply_affine(op: str, a: int | AffineInt, b: int | AffineInt) -> int | AffineInt | None:
    """Apply a binary operator to integers that may have names in them. Returns None if the result is not affine."""
    if op == "+":
        return add(a, b)
    if op == "-":
        return subtract(a, b)
    if isinstance(a, AffineInt):
        a, b = b, a
    if op == "*" and isinstance(a, int):
        return _from_terms({name: as_offset(a) * factor for name, factor in terms_of(b).items()})
    return None


def _are_integers(a: Any, b: Any) -> bool:
    return isinstance(a, int | IntegerCell) and isinstance(b, int | IntegerCell)


def apply_binary(op: str, a: Any, b: Any) -> CValue:
    """Apply a binary operator to numbers or cells."""
    if isinstance(a, int) and isinstance(b, int):
        return _fold_integers(op, a, b)
    are_integers = _are_integers(a, b)
    if op not in _OPERATORS or (op == "/" and are_integers):
        raise Unsupported(f"{op} on integers is supported only between constants")
    result = _OPERATORS[op](_untyped(a), _untyped(b))
    # In C, a comparison or a logical operator gives an int.
    if are_integers or op not in _ARITHMETIC:
        return IntegerCell(result.expr) if isinstance(result, Cell) else int(result)
    return result


def _fold_integers(op: str, a: int, b: int) -> int:
    """Apply a binary operator to two integer constants, after C's usual conversions."""
    type_ = type_of(a) if op in ("<<", ">>") else max(type_of(a), type_of(b))
    a = _in_type(a, type_)
    b = _in_type(b, type_)
    if op not in _INTEGER_OPERATORS:
        return int(_OPERATORS[op](np.array(int(a), object), np.array(int(b), object)) != 0)
    if op in ("/", "%") and not b:
        raise Unsupported("this divides an integer by zero")
    return _in_type(_INTEGER_OPERATORS[op](a, b), type_)


def _in_type(number: int, type_: IntegerType) -> int:
    """Return the result of an operation in this type. Only an unsigned one wraps around."""
    if not type_.is_unsigned:
        _check_overflow(number)
    return int(number) if type_ == INT else type_.convert(number)


def _untyped(value: Any) -> Any:
    """Return an integer constant as a plain one, which takes the dtype of the float or the cell that it meets."""
    return int(value) if isinstance(value, int) else value


def apply_conditional(condition: Any, a: Any, b: Any) -> CValue:
    """Return the value of `condition ? a : b`."""
    are_integers = _are_integers(a, b)
    if isinstance(a, int) and isinstance(b, int):
        type_ = max(type_of(a), type_of(b))
        a = _in_type(a, type_)
        b = _in_type(b, type_)
    if isinstance(condition, Cell):
        result: Any = np.where(condition, _untyped(a), _untyped(b))  # type: ignore[call-overload]
        return IntegerCell(result.expr) if are_integers else result
    # The factor promotes an integer to a float if the other branch is one.
    one = 1 if are_integers else np.float32(1)
    return apply_binary("*", a if condition else b, one)


def convert(value: Any, element: str | None) -> CValue:
    """Cast a value to "float", "double" or "int". What differs from cell to cell stays in the grid's dtype."""
    if element is None:
        raise Unsupported("its type is not a number's")
    if element != "int":
        if isinstance(value, Cell):
            return Cell(value.expr)
        return np.float32(value) if element == "float" else np.float64(value)
    if isinstance(value, AffineInt | IntegerCell):
        return value
    if isinstance(value, Cell) or not np.isfinite(float(value)):
        raise Unsupported("a conversion to an integer is supported only for constants")
    return value if isinstance(value, int) else _check_overflow(int(value))


def call_math(name: str, arguments: Sequence[Any]) -> CValue:
    """Call a function of math.h, whose name may have the suffix f or l."""
    has_cells = any(isinstance(each, Cell) for each in arguments)
    known = _FUNCTIONS if has_cells else _FUNCTIONS | _CONSTANT_FUNCTIONS
    has_suffix = name not in known and name.endswith(("f", "l"))
    stem = name[:-1] if has_suffix else name
    if stem not in known:
        raise Unsupported(f"it calls {name}. A stencil can call {', '.join(_FUNCTIONS)}; make other functions macros.")
    function = known[stem]
    if len(arguments) != function.nin:
        raise Unsupported(f"{name} takes {function.nin} arguments, not {len(arguments)}")
    element = "float" if name == f"{stem}f" else "double"
    return function(*(convert(each, element) for each in arguments))
