"""NumPy's arithmetic on real numbers, where it is more than one instruction."""

import math

from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    INT32,
    Formulas,
    at_least,
    at_most,
    copysign,
    differ,
    equal,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    is_negative,
    power_of_two,
    sign_bit,
    sqrt,
    unsigned_like,
    with_fallback,
)
from daskmap.program.expr import FLOAT16, Expr, apply, cast, constant, is_bfloat16, view, where, working_dtype


def _fmod(a: Expr, b: Expr) -> Expr:
    """It is exact. The rounded quotient is right or one too large, and either way the remainder needs no rounding."""
    quotient = apply("trunc", abs(a) / abs(b))
    rest = fma(-quotient, abs(b), abs(a))
    easy = copysign(where(rest < 0, rest + abs(b), rest), a)
    return with_fallback(easy, (quotient >= 2.0 ** FORMATS[a.dtype].mantissa) | is_infinite(b), "fmod", a, b)


def _has_wrong_sign(rest: Expr, divisor: Expr) -> Expr:
    """Whether Python's remainder differs from C's, `rest`. Python's has the divisor's sign."""
    return differ(rest, 0) & ((divisor < 0) ^ (rest < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return copysign(where(_has_wrong_sign(rest, b), rest + b, rest), b)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Python's rule, which NumPy shares: the quotient goes with the remainder, and is not `floor(a / b)`."""
    rest = _fmod(a, b)
    quotient = (a - rest) / b
    quotient = where(_has_wrong_sign(rest, b), quotient - 1, quotient)
    below = apply("floor", quotient)
    nearest = where(quotient - below > 0.5, below + 1, below)
    return where(equal(b, 0), a / b, copysign(nearest, a / b))


def safe_scale(a: Expr, b: Expr) -> Expr:
    """A power of four by which both can be multiplied so that their squares neither overflow nor underflow."""
    bias = FORMATS[a.dtype].bias
    largest = where(abs(a) > abs(b), abs(a), abs(b))
    far, step = 2.0 ** (bias * 2 // 5), 4.0 ** (bias // 3 + 2)
    return where(largest > far, 1 / step, where(largest < 1 / far, step, constant(1, a.dtype)))


def hypot(a: Expr, b: Expr) -> Expr:
    scale = safe_scale(a, b)
    x, y = a * scale, b * scale
    return where(is_infinite(a) | is_infinite(b), math.inf, sqrt(fma(x, x, y * y)) / scale)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """In up to three factors. Only the last product can be denormal, so that it rounds once."""
    format_ = FORMATS[x.dtype]
    highest, lowest = format_.bias, 1 - format_.bias
    left = cast(at_least(at_most(exponent, 3 * highest), 3 * lowest), INT32)

    def scaled(value: Expr, by: Expr) -> Expr:
        return value * power_of_two(cast(by + format_.bias, format_.bits), value.dtype)

    for _ in range(2):
        step = where(left > highest, highest, where(left < lowest, lowest + format_.mantissa + 1, constant(0, INT32)))
        x = scaled(x, step)
        left = left - step
    return scaled(x, at_least(at_most(left, highest), lowest))


def _nextafter(start: Expr, towards: Expr) -> Expr:
    """Its arguments may be in half precision."""
    bits = unsigned_like(start.dtype)
    a, b = (cast(each, working_dtype(start.dtype)) for each in (start, towards))
    neighbour = where((a < b) ^ (a > 0), view(start, bits) - 1, view(start, bits) + 1)
    smallest = (view(towards, bits) & sign_bit(bits)) | 1
    made = where(equal(a, 0), smallest, neighbour)
    made = where(equal(a, b) | is_nan(b), view(towards, bits), made)
    return view(where(is_nan(a), view(start, bits), made), start.dtype)


def _spacing(x: Expr) -> Expr:
    """NumPy steps away from zero, but upwards in float16."""
    wide = cast(x, working_dtype(x.dtype))
    is_downwards = is_negative(wide) if is_bfloat16(x.dtype) else wide < 0
    infinity = constant(math.inf, wide.dtype)
    towards = infinity if x.dtype == FLOAT16 else where(is_downwards, -infinity, infinity)
    step = cast(_nextafter(x, cast(towards, x.dtype)), wide.dtype) - wide
    return cast(where(is_finite(wide), step, math.nan), x.dtype)


FORMULAS: Formulas = {
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "signbit": is_negative,
    "copysign": copysign,
    "heaviside": lambda x, at_zero: where(x > 0, 1, where(x < 0, 0, where(equal(x, 0), at_zero, x))),
    "isnan": is_nan,
    "isinf": is_infinite,
    "isfinite": is_finite,
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "hypot": hypot,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "spacing": _spacing,
}
