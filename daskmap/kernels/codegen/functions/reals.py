"""NumPy's arithmetic on real numbers, where it is more than one instruction."""

import math

from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    INT32,
    Formulas,
    clamp,
    copysign,
    equal,
    fma,
    has_sign_bit,
    is_finite,
    is_infinite,
    is_nan,
    not_equal,
    power_of_two,
    sign_bit,
    sqrt,
    unsigned_like,
    with_fallback,
)
from daskmap.program.expr import FLOAT16, Expr, apply, cast, constant, is_bfloat16, view, where, working_dtype


def _fmod(a: Expr, b: Expr) -> Expr:
    """Return C's remainder, exactly. C's library takes a huge quotient or an infinite divisor."""
    # The rounded quotient is right or one too large, and either way the remainder needs no rounding.
    quotient = apply("trunc", abs(a) / abs(b))
    rest = fma(-quotient, abs(b), abs(a))
    easy = copysign(where(rest < 0, rest + abs(b), rest), a)
    is_hard = (quotient >= 2.0 ** FORMATS[a.dtype].mantissa) | is_infinite(b)
    return with_fallback(easy, is_hard, "fmod", a, b)


def _has_wrong_sign(rest: Expr, divisor: Expr) -> Expr:
    """Test whether Python's remainder, which has the divisor's sign, differs from C's, which is `rest`."""
    return not_equal(rest, 0) & ((divisor < 0) ^ (rest < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return copysign(where(_has_wrong_sign(rest, b), rest + b, rest), b)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Divide as Python and NumPy do: the quotient goes with the remainder, and is not `floor(a / b)`."""
    rest = _fmod(a, b)
    quotient = (a - rest) / b
    quotient = where(_has_wrong_sign(rest, b), quotient - 1, quotient)
    below = apply("floor", quotient)
    nearest = where(quotient - below > 0.5, below + 1, below)
    return where(equal(b, 0), a / b, copysign(nearest, a / b))


def safe_scale(a: Expr, b: Expr) -> Expr:
    """Return a power of four by which to multiply both, so that their squares neither overflow nor underflow."""
    bias = FORMATS[a.dtype].bias
    largest = where(abs(a) > abs(b), abs(a), abs(b))
    threshold = 2.0 ** (bias * 2 // 5)
    factor = 4.0 ** (bias // 3 + 2)
    scale = where(largest < 1 / threshold, factor, constant(1, a.dtype))
    return where(largest > threshold, 1 / factor, scale)


def hypot(a: Expr, b: Expr) -> Expr:
    """Return √(a² + b²), without overflow or underflow on the way. It is infinite if either is, even beside a NaN."""
    scale = safe_scale(a, b)
    x = a * scale
    y = b * scale
    return where(is_infinite(a) | is_infinite(b), math.inf, sqrt(fma(x, x, y * y)) / scale)


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """Multiply by a power of two, in up to three factors. Only the last product can be denormal, so it rounds once."""
    format_ = FORMATS[x.dtype]
    highest = format_.bias
    lowest = 1 - format_.bias
    remaining = cast(clamp(exponent, 3 * lowest, 3 * highest), INT32)

    def scale(value: Expr, by: Expr) -> Expr:
        return value * power_of_two(cast(by + format_.bias, format_.bits), value.dtype)

    for _ in range(2):
        step = where(remaining < lowest, lowest + format_.mantissa + 1, constant(0, INT32))
        step = where(remaining > highest, highest, step)
        x = scale(x, step)
        remaining = remaining - step
    return scale(x, clamp(remaining, lowest, highest))


def _nextafter(start: Expr, towards: Expr) -> Expr:
    """Return the next float, by counting on from its bits. The arguments may be in half precision."""
    unsigned = unsigned_like(start.dtype)
    start_bits = view(start, unsigned)
    towards_bits = view(towards, unsigned)
    a = cast(start, working_dtype(start.dtype))
    b = cast(towards, working_dtype(start.dtype))
    is_towards_zero = (a < b) ^ (a > 0)
    bits = where(is_towards_zero, start_bits - 1, start_bits + 1)
    smallest_denormal = (towards_bits & sign_bit(unsigned)) | 1
    bits = where(equal(a, 0), smallest_denormal, bits)
    bits = where(equal(a, b) | is_nan(b), towards_bits, bits)
    bits = where(is_nan(a), start_bits, bits)
    return view(bits, start.dtype)


def _spacing(x: Expr) -> Expr:
    """Return the step to the next float. As in NumPy, that lies away from zero, but upwards in float16."""
    wide = cast(x, working_dtype(x.dtype))
    is_downwards = has_sign_bit(wide) if is_bfloat16(x.dtype) else wide < 0
    infinity = constant(math.inf, wide.dtype)
    towards = infinity if x.dtype == FLOAT16 else where(is_downwards, -infinity, infinity)
    neighbour = _nextafter(x, cast(towards, x.dtype))
    step = cast(neighbour, wide.dtype) - wide
    return cast(where(is_finite(wide), step, math.nan), x.dtype)


def _heaviside(x: Expr, at_zero: Expr) -> Expr:
    zero_or_nan = where(equal(x, 0), at_zero, x)
    return where(x > 0, 1, where(x < 0, 0, zero_or_nan))


FORMULAS: Formulas = {
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "signbit": has_sign_bit,
    "copysign": copysign,
    "heaviside": _heaviside,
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
