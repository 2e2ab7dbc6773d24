"""NumPy's arithmetic on integers and booleans. It wraps around, and a division by zero gives zero."""

from collections.abc import Callable
from functools import partial

import numpy as np

from daskmap.kernels.codegen.functions.basics import (
    UINT64,
    Formulas,
    boolean,
    equal,
    not_equal,
    unsigned_like,
    while_loop,
)
from daskmap.program.expr import BOOL, COMPARISONS, Expr, apply, cast, constant, where

_UINT8 = np.dtype(np.uint8)


def _is_signed(x: Expr) -> bool:
    return x.dtype.kind == "i"


def _absolute(x: Expr) -> Expr:
    return where(x < 0, 0 - x, x) if _is_signed(x) else x


def _magnitude(x: Expr) -> Expr:
    """Return |x| as an unsigned integer, which also holds that of the most negative number."""
    return cast(_absolute(x), unsigned_like(x.dtype))


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    """Divide, rounding towards zero."""
    # A processor would trap on a zero divisor, and on the most negative number over -1.
    negates = equal(b, -1) if _is_signed(b) else boolean(False)
    quotient = a / where(equal(b, 0) | negates, 1, b)
    quotient = where(negates, 0 - a, quotient)
    return where(equal(b, 0), 0, quotient)


def _fmod(a: Expr, b: Expr) -> Expr:
    return where(equal(b, 0), 0, a - _truncated_quotient(a, b) * b)


def _was_rounded_up(a: Expr, b: Expr) -> Expr:
    """Test whether the truncated quotient is above the exact one, as it is if that is negative and not whole."""
    rest = _fmod(a, b)
    return not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return _truncated_quotient(a, b) - cast(_was_rounded_up(a, b), a.dtype)


def _remainder(a: Expr, b: Expr) -> Expr:
    return _fmod(a, b) + where(_was_rounded_up(a, b), b, 0)


def power_by_squaring(base: Expr, exponent: Expr, multiply: Callable[[Expr, Expr], Expr]) -> Expr:
    """Raise a base to an unsigned exponent, by repeated squaring with that multiplication."""

    def has_bits_left(product: Expr, square: Expr, bits: Expr) -> Expr:
        return bits > 0

    def step(product: Expr, square: Expr, bits: Expr) -> tuple[Expr, ...]:
        product = where(not_equal(bits & 1, 0), multiply(product, square), product)
        return product, multiply(square, square), bits >> 1

    return while_loop(has_bits_left, step, constant(1, base.dtype), base, exponent)


def _gcd(a: Expr, b: Expr) -> Expr:
    """Return the greatest common divisor as an unsigned integer, by Euclid's algorithm."""

    def step(a: Expr, b: Expr) -> tuple[Expr, ...]:
        return b, _fmod(a, b)

    return while_loop(lambda a, b: b > 0, step, _magnitude(a), _magnitude(b))


def _lcm(a: Expr, b: Expr) -> Expr:
    quotient = _truncated_quotient(_magnitude(a), _gcd(a, b))
    return cast(quotient * _magnitude(b), a.dtype)


def _shift(instruction: str, x: Expr, count: Expr) -> Expr:
    """Shift as NumPy does, and processors do not: a count below zero or past the width shifts all the bits out."""
    width = 8 * x.dtype.itemsize
    is_within = cast(count, unsigned_like(x.dtype)) < width
    if instruction == "shift_right" and _is_signed(x):
        return apply(instruction, x, where(is_within, count, width - 1))
    return where(is_within, apply(instruction, x, count & (width - 1)), 0)


def _bitwise_count(x: Expr) -> Expr:
    """Count the set bits of |x|, by adding them up in pairs, then in fours, then in bytes."""
    bits = cast(_magnitude(x), UINT64)
    bits = bits - ((bits >> 1) & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return cast((bits * 0x0101010101010101) >> 56, _UINT8)


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    """Compare two integers. NumPy compares int64 with uint64 exactly, where C would convert one."""
    if a.dtype == b.dtype:
        return Expr(op, BOOL, (a, b))
    compare = getattr(np, op)
    signed = a if _is_signed(a) else b
    if_negative = compare(-1, 0) if _is_signed(a) else compare(0, -1)
    as_unsigned = apply(op, cast(a, UINT64), cast(b, UINT64))
    return where(signed < 0, boolean(if_negative), as_unsigned)


FORMULAS: Formulas = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: boolean(False)),
    **{op: partial(_compare, op) for op in COMPARISONS},
    "isfinite": lambda x: boolean(True),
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
    "left_shift": partial(_shift, "shift_left"),
    "right_shift": partial(_shift, "shift_right"),
    "bitwise_count": _bitwise_count,
}

BOOLEAN_FORMULAS: Formulas = {
    **FORMULAS,
    **{op: partial(apply, "bitwise_or") for op in ("add", "maximum", "fmax")},
    **{op: partial(apply, "bitwise_and") for op in ("multiply", "minimum", "fmin")},
    "invert": lambda x: x ^ boolean(True),
}
