"""NumPy's arithmetic on integers and booleans. It wraps around, and a division by zero gives zero."""

from collections.abc import Callable
from functools import partial

import numpy as np

from daskmap.kernels.codegen.functions.basics import UINT64, Formulas, differ, equal, repeated, truth, unsigned_like
from daskmap.program.expr import BOOL, COMPARISONS, Expr, apply, cast, constant, where

_UINT8 = np.dtype(np.uint8)


def _is_signed(x: Expr) -> bool:
    return x.dtype.kind == "i"


def _absolute(x: Expr) -> Expr:
    return where(x < 0, 0 - x, x) if _is_signed(x) else x


def _magnitude(x: Expr) -> Expr:
    """Without a sign, so that the most negative number has one too."""
    return cast(_absolute(x), unsigned_like(x.dtype))


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    """A processor would trap on a zero divisor, and on the most negative number over -1."""
    negates = equal(b, -1) if _is_signed(b) else truth(False)
    quotient = a / where(equal(b, 0) | negates, 1, b)
    return where(equal(b, 0), 0, where(negates, 0 - a, quotient))


def _fmod(a: Expr, b: Expr) -> Expr:
    return where(equal(b, 0), 0, a - _truncated_quotient(a, b) * b)


def _was_rounded_up(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return differ(rest, 0) & ((rest < 0) ^ (b < 0))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return _truncated_quotient(a, b) - cast(_was_rounded_up(a, b), a.dtype)


def _remainder(a: Expr, b: Expr) -> Expr:
    return _fmod(a, b) + where(_was_rounded_up(a, b), b, 0)


def power_by_squaring(base: Expr, exponent: Expr, multiply: Callable[[Expr, Expr], Expr]) -> Expr:
    """The exponent has no sign."""

    def step(product: Expr, square: Expr, rest: Expr) -> tuple[Expr, ...]:
        return where(differ(rest & 1, 0), multiply(product, square), product), multiply(square, square), rest >> 1

    return repeated(lambda product, square, rest: rest > 0, step, constant(1, base.dtype), base, exponent)


def _gcd(a: Expr, b: Expr) -> Expr:
    """Euclid's algorithm. The result has no sign."""
    return repeated(lambda a, b: b > 0, lambda a, b: (b, _fmod(a, b)), _magnitude(a), _magnitude(b))


def _lcm(a: Expr, b: Expr) -> Expr:
    return cast(_truncated_quotient(_magnitude(a), _gcd(a, b)) * _magnitude(b), a.dtype)


def _shifted(instruction: str, x: Expr, count: Expr) -> Expr:
    """A count below zero or past the width shifts all the bits out. A processor's own shift would not."""
    width = 8 * x.dtype.itemsize
    is_within = cast(count, unsigned_like(x.dtype)) < width
    if instruction == "shift_right" and _is_signed(x):
        return apply(instruction, x, where(is_within, count, width - 1))
    return where(is_within, apply(instruction, x, count & (width - 1)), 0)


def _bitwise_count(x: Expr) -> Expr:
    """Adds up the bits in pairs, then in fours, then in bytes."""
    bits = cast(_magnitude(x), UINT64)
    bits = bits - ((bits >> 1) & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return cast((bits * 0x0101010101010101) >> 56, _UINT8)


def _compared(op: str, a: Expr, b: Expr) -> Expr:
    """NumPy compares int64 with uint64 exactly, where C would convert one."""
    if a.dtype == b.dtype:
        return Expr(op, BOOL, (a, b))
    if_negative = getattr(np, op)(*((-1, 0) if _is_signed(a) else (0, -1)))
    signed = a if _is_signed(a) else b
    return where(signed < 0, truth(if_negative), apply(op, cast(a, UINT64), cast(b, UINT64)))


FORMULAS: Formulas = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: truth(False)),
    **{op: partial(_compared, op) for op in COMPARISONS},
    "isfinite": lambda x: truth(True),
    "negative": lambda x: 0 - x,
    "invert": lambda x: x ^ (-1 if _is_signed(x) else np.iinfo(x.dtype).max),
    "absolute": _absolute,
    "sign": lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "reciprocal": lambda x: where(equal(_absolute(x), 1), x, 0),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": lambda a, b: power_by_squaring(a, _magnitude(b), Expr.__mul__),
    "gcd": lambda a, b: cast(_gcd(a, b), a.dtype),
    "lcm": _lcm,
    "left_shift": partial(_shifted, "shift_left"),
    "right_shift": partial(_shifted, "shift_right"),
    "bitwise_count": _bitwise_count,
}

BOOLEAN_FORMULAS: Formulas = {
    **FORMULAS,
    **{op: partial(apply, "bitwise_or") for op in ("add", "maximum", "fmax")},
    **{op: partial(apply, "bitwise_and") for op in ("multiply", "minimum", "fmin")},
    "invert": lambda x: x ^ truth(True),
}
