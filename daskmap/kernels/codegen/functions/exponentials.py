"""Exponentials, logarithms and powers of real numbers, and the functions that are made of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    Formulas,
    at_least,
    at_most,
    clamp,
    copysign,
    equal,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    not_equal,
    polynomial,
    power_of_two,
    sqrt,
    with_fallback,
    with_sign_of,
)
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, apply, constant, view, where
from daskmap.program.op import DType

LN2 = math.log(2)
MODERATE = 50
"""The largest |x| that `moderate_expm1` takes. Beyond it, exp(x) − 1 rounds to exp(x) or to −1."""

_HYPERBOLIC_LARGE = 20
"""Beyond this, exp(−x) is lost in rounding beside exp(x)."""
_HUGE = 2.0**28
"""From here on, x² ± 1 rounds to x²."""

# Each of these is the nearest float64, and what that lacks of the exact value.
_WIDE_LN2 = (LN2, 2.3190468138462996e-17)
_WIDE_TWO_THIRDS = (2 / 3, 3.700743415417188e-17)
_WIDE_LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
_WIDE_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)


@dataclass(frozen=True, slots=True)
class _Series:
    """What the series for exp and log need in one dtype."""

    ln2: tuple[float, float]
    """ln 2 as a head, which is short enough that its product with any exponent is exact, and the rest."""
    exp_terms: int
    log_terms: int


_SERIES = {
    FLOAT32: _Series(ln2=(0.693359375, -2.1219444005469057e-4), exp_terms=7, log_terms=4),
    FLOAT64: _Series(ln2=(0.6931471803691238, 1.9082149292705877e-10), exp_terms=13, log_terms=10),
}


class _Wide(NamedTuple):
    """A number as the sum of two floats, which has twice the digits of one (Dekker, 1971)."""

    head: Expr
    tail: Expr

    @classmethod
    def from_float(cls, x: Expr) -> "_Wide":
        return cls(x, constant(0, x.dtype))

    @classmethod
    def from_constant(cls, number: tuple[float, float], dtype: DType) -> "_Wide":
        head, tail = number
        rounded = float(dtype.type(head))
        return cls(constant(rounded, dtype), constant(head - rounded + tail, dtype))

    def plus_smaller(self, other: "_Wide") -> "_Wide":
        """Add a number whose magnitude is no larger."""
        head = self.head + other.head
        rounding = other.head - (head - self.head)
        return _Wide(head, rounding + (self.tail + other.tail))

    def times(self, other: "_Wide") -> "_Wide":
        head = self.head * other.head
        rounding = fma(self.head, other.head, -head)
        return _Wide(head, fma(self.head, other.tail, fma(self.tail, other.head, rounding)))


# Exponentials


def _reduce_range(x: Expr, offset: int, tail_of_x: Expr | None = None) -> tuple[Expr, Expr]:
    """Split x as k ln 2 + r. Return an integer whose low bits are k + offset, and exp(r) − 1 by Taylor's series."""
    format_ = FORMATS[x.dtype]
    series = _SERIES[x.dtype]
    rounder = 1.5 * 2**format_.mantissa + offset  # Adding it leaves no bits for a fraction.
    shifted = fma(x, 1 / LN2, rounder)
    k = shifted - rounder
    head, tail = series.ln2
    r = fma(k, -head, x)
    r = fma(k, -tail, r) if tail_of_x is None else r + fma(k, -tail, tail_of_x)
    coefficients = [1 / math.factorial(n) for n in range(2, series.exp_terms + 1)]
    return view(shifted, format_.bits), fma(r * r, polynomial(r, coefficients), r)


def exp(x: Expr, tail: Expr | None = None) -> Expr:
    """Return exp(x + tail), where `tail` is a correction that is too small to add to x."""
    bias = FORMATS[x.dtype].bias
    limit = float(bias)  # This is beyond overflow and underflow, and within the reach of two factors.
    exponent, expm1_of_rest = _reduce_range(clamp(x, -limit, limit), 2 * bias, tail)
    # 2ᵏ comes in two factors, since it may be no normal float.
    first = power_of_two(exponent >> 1, x.dtype)
    second = power_of_two(exponent - (exponent >> 1), x.dtype)
    return fma(expm1_of_rest, first, first) * second


def _exp_of_product(a: _Wide, b: _Wide) -> Expr:
    head, tail = a.times(b)
    return exp(head, where(abs(head) < FORMATS[head.dtype].bias, tail, 0))


def _exp2(x: Expr) -> Expr:
    return _exp_of_product(_Wide.from_float(x), _Wide.from_constant(_WIDE_LN2, x.dtype))


def moderate_expm1(x: Expr) -> Expr:
    """Return exp(x) − 1, for |x| up to `MODERATE`."""
    exponent, expm1_of_rest = _reduce_range(x, FORMATS[x.dtype].bias)
    scale = power_of_two(exponent, x.dtype)
    return fma(scale, expm1_of_rest, scale - 1)


def expm1(x: Expr) -> Expr:
    """Return exp(x) − 1, which keeps its digits near 0."""
    moderate = moderate_expm1(at_least(x, -MODERATE))
    return copysign(where(x > MODERATE, exp(x), moderate), x)


# Logarithms


def _exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """Return k and f such that x = 2ᵏ(1 + f), with 1 + f between √½ and √2."""
    dtype = x.dtype
    format_ = FORMATS[dtype]
    mantissa = format_.mantissa

    def bits_of(number: float) -> int:
        return int(np.array(number, dtype).view(format_.bits))

    is_denormal = x < float(np.finfo(dtype).smallest_normal)
    normal = where(is_denormal, x * 2**mantissa, x)
    # With this offset, the exponent field steps up at √½ times a power of two.
    root_half = bits_of(math.sqrt(0.5))
    bits = view(normal, format_.bits) + (bits_of(1) - root_half)

    # An integer in the low bits of the float 2^mantissa is added to it, which converts it without a cast.
    shifted_exponent = view((bits >> mantissa) | bits_of(2**mantissa), dtype)
    shift = 2**mantissa + format_.bias
    k = shifted_exponent - where(is_denormal, constant(shift + mantissa, dtype), shift)
    f = view((bits & (2**mantissa - 1)) + root_half, dtype) - 1
    return k, f


def _with_log_special_cases(x: Expr, ordinary: Expr) -> Expr:
    """Extend a logarithm of positive, finite x by the values that all logarithms have at 0, at infinity and below 0."""
    special = where(x < 0, math.nan, where(x <= 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), ordinary, special)


def log(x: Expr) -> Expr:
    """Return the natural logarithm, by the series of ln(1 + f) = 2 atanh(s), where s = f / (2 + f)."""
    series = _SERIES[x.dtype]
    k, f = _exponent_and_fraction(x)
    head, tail = series.ln2
    s = f / (f + 2)
    half_square = 0.5 * f * f
    coefficients = [2 / (2 * n + 3) for n in range(series.log_terms)]
    later_terms = s * s * polynomial(s * s, coefficients)
    correction = half_square - fma(s, half_square + later_terms, k * tail)
    return _with_log_special_cases(x, fma(k, head, f - correction))


def _wide_log(x: Expr) -> _Wide:
    """Return the logarithm of a positive, finite x, by the series of `log` with its first two terms in two floats."""
    series = _SERIES[x.dtype]
    k, f = _exponent_and_fraction(x)
    head, tail = series.ln2

    divisor = f + 2
    inverse = 1 / divisor
    quotient = f * inverse
    residual = fma(-quotient, f - (divisor - 2), fma(-quotient, divisor, f))
    s = _Wide(quotient, residual * inverse)

    # 2 atanh(s) = 2s + s³ (2/3 + later terms)
    square = s.times(s)
    coefficients = [2 / (2 * n + 5) for n in range(series.log_terms + 1)]
    later_terms = square.head * polynomial(square.head, coefficients)
    two_thirds = _Wide.from_constant(_WIDE_TWO_THIRDS, x.dtype)
    factor = two_thirds.plus_smaller(_Wide.from_float(later_terms))
    of_fraction = _Wide(2 * s.head, 2 * s.tail).plus_smaller(s.times(square).times(factor))

    total = _Wide(k * head, k * tail).plus_smaller(of_fraction)
    # Adding the two halves once more moves all that fits into the head.
    return _Wide.from_float(total.head).plus_smaller(_Wide.from_float(total.tail))


def _scaled_log(x: Expr, factor: tuple[float, float]) -> Expr:
    """Return factor · ln x. The extra digits make the logarithm of a power of the base exact."""
    product = _wide_log(x).times(_Wide.from_constant(factor, x.dtype))
    return _with_log_special_cases(x, product.head + product.tail)


def log1p(x: Expr) -> Expr:
    """Return ln(1 + x), corrected for the rounding of 1 + x."""
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return copysign(log(rounded) + where(is_finite(correction), correction, 0), x)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    larger = where(a > b, a, b)
    return where(equal(a, b), a + LN2, larger + log1p(exp(-abs(a - b))))


def _logaddexp2(a: Expr, b: Expr) -> Expr:
    larger = where(a > b, a, b)
    return where(equal(a, b), a + 1, fma(log1p(_exp2(-abs(a - b))), 1 / LN2, larger))


# Powers


def _power(x: Expr, y: Expr) -> Expr:
    """Return xʸ as exp(y ln |x|), with its sign. C's library takes an infinite x, and any y that is not finite."""
    size = _exp_of_product(_wide_log(abs(x)), _Wide.from_float(y))
    power_of_zero = where(y > 0, 0, constant(math.inf, x.dtype))
    size = where(equal(x, 0), power_of_zero, size)

    is_whole = equal(apply("rint", y), y)
    is_odd = is_whole & not_equal(apply("rint", y * 0.5), y * 0.5)
    power = where((x < 0) & ~is_whole, math.nan, size)
    power = where(is_odd, with_sign_of(x, size), power)
    power = where(is_nan(x), x, power)
    power = where(equal(y, 0), 1, power)
    return with_fallback(power, is_infinite(x) | ~is_finite(y), "pow", x, y)


def _cbrt(x: Expr) -> Expr:
    """Return the cube root, from a guess by exp and log and one step of Newton's method."""
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return where((size > 0) & is_finite(x), with_sign_of(x, root), x)


# Hyperbolic functions


def _half_exp(x: Expr) -> Expr:
    """Return exp(x) / 2, which is finite a little further than exp(x) is."""
    root = exp(0.5 * x)
    return 0.5 * root * root


def sinh(x: Expr) -> Expr:
    """Return the hyperbolic sine, through exp(|x|) − 1 so that it keeps its digits near 0."""
    size = abs(x)
    e = moderate_expm1(size)
    moderate = 0.5 * (e + e / (e + 1))
    return copysign(where(size > _HYPERBOLIC_LARGE, _half_exp(size), moderate), x)


def cosh(x: Expr) -> Expr:
    """Return the hyperbolic cosine. A large one is made of exp(|x| / 2), since exp(|x|) overflows sooner than it."""
    size = abs(x)
    is_large = size > _HYPERBOLIC_LARGE
    e = exp(where(is_large, 0.5 * size, size))
    return where(is_large, 0.5 * e * e, 0.5 * e + 0.5 / e)


def _tanh(x: Expr) -> Expr:
    e = moderate_expm1(2 * at_most(abs(x), _HYPERBOLIC_LARGE))
    return with_sign_of(x, e / (e + 2))


def _log1p_unless_huge(x: Expr, excess: Expr) -> Expr:
    """Return ln(1 + excess), where 1 + excess is x + √(x² ± 1). For a huge x it is ln(2x), which cannot overflow."""
    is_huge = x > _HUGE
    logarithm = log1p(where(is_huge, x - 1, excess))
    return logarithm + where(is_huge, constant(LN2, x.dtype), 0)


def arcsinh(x: Expr) -> Expr:
    """Return the inverse hyperbolic sine, ln(x + √(x² + 1))."""
    size = abs(x)
    excess = size + size * size / (1 + sqrt(fma(size, size, 1)))
    return copysign(_log1p_unless_huge(size, excess), x)


def _arccosh(x: Expr) -> Expr:
    excess = (x - 1) + sqrt((x - 1) * (x + 1))
    return where(x < 1, math.nan, _log1p_unless_huge(x, excess))


def _arctanh(x: Expr) -> Expr:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


FORMULAS: Formulas = {
    "exp": exp,
    "exp2": _exp2,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: _scaled_log(x, _WIDE_LOG2_E),
    "log10": lambda x: _scaled_log(x, _WIDE_LOG10_E),
    "log1p": log1p,
    "logaddexp": _logaddexp,
    "logaddexp2": _logaddexp2,
    "power": _power,
    "float_power": _power,
    "cbrt": _cbrt,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": _tanh,
    "arcsinh": arcsinh,
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
