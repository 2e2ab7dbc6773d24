"""The values of C's expressions. Constants fold by C's rules, so that 1/4 is 0, and 0.1f is not 0.1."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.frontend.tracing import Cell

_BINARY = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "<": np.less, "<=": np.less_equal,
    ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal, "&&": np.logical_and,
    "||": np.logical_or,
}  # fmt: skip
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64,
    "/": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "%": lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
}  # fmt: skip
_FUNCTIONS = {name: getattr(np, name) for name in ("sqrt", "fabs", "exp", "log", "tanh", "rint", "fmax", "fmin", "pow")}
_OF_CONSTANTS = {
    name: getattr(np, name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "floor", "ceil", "cbrt", "log10")
}


class Unsupported(Exception):
    """Its message is the reason, to which the caller adds the line."""


@dataclass(frozen=True, slots=True)
class Affine:
    """An integer that depends on loop indices or on sizes. The name "" has the constant term."""

    terms: tuple[tuple[str, int], ...]

    @classmethod
    def symbol(cls, name: str) -> "Affine":
        return cls(((name, 1),))


class Count(Cell):
    """An integer that differs from cell to cell: a comparison, or an element of a mask."""


Value = int | np.float32 | np.float64 | Affine | Cell


def terms_of(value: int | Affine) -> Counter[str]:
    return Counter(dict(value.terms) if isinstance(value, Affine) else {"": value})


def literal(text: str, type_: str) -> Value:
    if type_ in ("char", "string"):
        raise Unsupported(f"{text} is not a number")
    if "int" in type_:
        digits = text.rstrip("uUlL")
        return _checked(int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0))
    digits = text.rstrip("fFlL")
    number = float.fromhex(digits) if digits[:2].lower() == "0x" else float(digits)
    return np.float32(number) if type_ == "float" else np.float64(number)


def _checked(number: int) -> int:
    if abs(number) >= 2**63:
        raise Unsupported("this integer overflows")
    return number


def affine(op: str, a: int | Affine, b: int | Affine) -> int | Affine | None:
    """None if the result is not affine."""
    if op == "*" and isinstance(a, Affine):
        a, b = b, a
    if op == "*" and isinstance(a, int):
        terms = Counter({name: a * factor for name, factor in terms_of(b).items()})
    elif op in ("+", "-"):
        terms = terms_of(a)
        (terms.update if op == "+" else terms.subtract)(terms_of(b))
    else:
        return None
    kept = tuple(sorted((name, factor) for name, factor in terms.items() if factor))
    return Affine(kept) if any(name for name, _ in kept) else terms[""]


def binary(op: str, a: Any, b: Any) -> Value:
    """Of numbers and cells."""
    are_integers = isinstance(a, int | Count) and isinstance(b, int | Count)
    if isinstance(a, int) and isinstance(b, int) and op in _ON_INTEGERS:
        if op in "/%" and not b:
            raise Unsupported("this divides an integer by zero")
        return _checked(_ON_INTEGERS[op](a, b))
    if op not in _BINARY or (op == "/" and are_integers):
        raise Unsupported(f"{op} on integers is supported only between constants")
    made = _BINARY[op](a, b)
    if are_integers or op not in "+-*/":
        return Count(made.expr) if isinstance(made, Cell) else int(made)
    return made


def chosen(condition: Any, a: Any, b: Any) -> Value:
    are_integers = isinstance(a, int | Count) and isinstance(b, int | Count)
    if isinstance(condition, Cell):
        made: Any = np.where(condition, a, b)  # type: ignore[call-overload]
        return Count(made.expr) if are_integers else made
    return binary("*", a if condition else b, 1 if are_integers else np.float32(1))


def converted(value: Any, element: str | None) -> Value:
    """As by a cast. What differs from cell to cell stays in the grid's dtype."""
    if element is None:
        raise Unsupported("its type is not a number's")
    if element != "int":
        return Cell(value.expr) if isinstance(value, Cell) else np.dtype(element[0]).type(value)
    if isinstance(value, Affine | Count):
        return value
    if isinstance(value, Cell) or not np.isfinite(float(value)):
        raise Unsupported("a conversion to an integer is supported only for constants")
    return _checked(int(value))


def called(name: str, arguments: Sequence[Any]) -> Value:
    known = _FUNCTIONS if any(isinstance(each, Cell) for each in arguments) else _FUNCTIONS | _OF_CONSTANTS
    base = name if name in known else name[:-1] if name[-1] in "fl" else name
    if base not in known:
        raise Unsupported(f"it calls {name}. A stencil can call {', '.join(_FUNCTIONS)}; make other functions macros.")
    if len(arguments) != known[base].nin:
        raise Unsupported(f"{name} takes {known[base].nin} arguments, not {len(arguments)}")
    return known[base](*(converted(each, "float" if name == f"{base}f" else "double") for each in arguments))
