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
    copysign,
    differ,
    equal,
    fma,
    is_finite,
    is_infinite,
    polynomial,
    power_of_two,
    sqrt,
    with_fallback,
    with_sign_of,
)
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, apply, constant, view, where
from daskmap.program.op import DType

LN2 = math.log(2)


@dataclass(frozen=True, slots=True)
class _Series:
    ln2: tuple[float, float]
    """A head short enough that its product with any exponent is exact, and the rest."""
    exp_terms: int
    log_terms: int


_SERIES = {
    FLOAT32: _Series((0.693359375, -2.1219444005469057e-4), 7, 4),
    FLOAT64: _Series((0.6931471803691238, 1.9082149292705877e-10), 13, 10),
}


class _Wide(NamedTuple):
    """A number as the sum of two floats, which has twice the digits of one (Dekker, 1971)."""

    head: Expr
    tail: Expr

    @classmethod
    def of(cls, head: float, tail: float, dtype: DType) -> "_Wide":
        rounded = float(dtype.type(head))
        return cls(constant(rounded, dtype), constant(head - rounded + tail, dtype))

    def plus_smaller(self, other: "_Wide") -> "_Wide":
        head = self.head + other.head
        return _Wide(head, other.head - (head - self.head) + (self.tail + other.tail))

    def times(self, other: "_Wide") -> "_Wide":
        head = self.head * other.head
        rounding = fma(self.head, other.head, -head)
        return _Wide(head, fma(self.head, other.tail, fma(self.tail, other.head, rounding)))


def _reduced(x: Expr, offset: int, tail_of_x: Expr | None = None) -> tuple[Expr, Expr]:
    """For x = k ln 2 + r: an integer whose low bits are k + offset, and exp(r) − 1 by Taylor's series."""
    format_, series = FORMATS[x.dtype], _SERIES[x.dtype]
    rounder = 1.5 * 2**format_.mantissa + offset  # Adding it leaves no bits for a fraction.
    shifted = fma(x, 1 / LN2, rounder)
    k = shifted - rounder
    head, tail = series.ln2
    r = fma(k, -head, x)
    r = fma(k, -tail, r) if tail_of_x is None else r + fma(k, -tail, tail_of_x)
    rest = polynomial(r, [1 / math.factorial(n) for n in range(2, series.exp_terms + 1)])
    return view(shifted, format_.bits), fma(r * r, rest, r)


def exp(x: Expr, tail: Expr | None = None) -> Expr:
    """`tail` is a correction to x that is too small to add to it."""
    bias = FORMATS[x.dtype].bias
    limit = float(bias)  # Beyond overflow and underflow, and within the reach of two factors.
    exponent, rest = _reduced(at_least(at_most(x, limit), -limit), 2 * bias, tail)
    first = power_of_two(exponent >> 1, x.dtype)
    return fma(rest, first, first) * power_of_two(exponent - (exponent >> 1), x.dtype)


def _exp_of_product(a: _Wide, b: _Wide) -> Expr:
    head, tail = a.times(b)
    return exp(head, where(abs(head) < FORMATS[head.dtype].bias, tail, 0))


def exp2(x: Expr) -> Expr:
    return _exp_of_product(_Wide(x, constant(0, x.dtype)), _Wide.of(LN2, 2.3190468138462996e-17, x.dtype))


def moderate_expm1(x: Expr) -> Expr:
    """For |x| up to 50."""
    exponent, rest = _reduced(x, FORMATS[x.dtype].bias)
    scale = power_of_two(exponent, x.dtype)
    return fma(scale, rest, scale - 1)


def expm1(x: Expr) -> Expr:
    return copysign(where(x > 50, exp(x), moderate_expm1(at_least(x, -50))), x)


def _exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """k and f such that x = 2ᵏ(1 + f), with 1 + f between √½ and √2."""
    format_, dtype = FORMATS[x.dtype], x.dtype
    mantissa = format_.mantissa
    one, root, whole = (int(np.array(each, dtype).view(format_.bits)) for each in (1, math.sqrt(0.5), 2**mantissa))
    is_denormal = x < float(np.finfo(dtype).smallest_normal)
    bits = view(where(is_denormal, x * 2**mantissa, x), format_.bits) + (one - root)
    zero = where(is_denormal, constant(2**mantissa + format_.bias + mantissa, dtype), 2**mantissa + format_.bias)
    return view((bits >> mantissa) | whole, dtype) - zero, view((bits & (2**mantissa - 1)) + root, dtype) - 1


def _logarithm(x: Expr, of_ordinary: Expr) -> Expr:
    """Adds the values that all logarithms have at 0, at infinity and below 0."""
    unusual = where(x < 0, math.nan, where(x <= 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), of_ordinary, unusual)


def log(x: Expr) -> Expr:
    """By the series of 2 atanh(f / (2 + f))."""
    k, f = _exponent_and_fraction(x)
    head, tail = _SERIES[x.dtype].ln2
    s = f / (f + 2)
    half_square = 0.5 * f * f
    series = s * s * polynomial(s * s, [2 / (2 * n + 3) for n in range(_SERIES[x.dtype].log_terms)])
    return _logarithm(x, fma(k, head, f - (half_square - fma(s, half_square + series, k * tail))))


def _wide_log(x: Expr) -> _Wide:
    """The same series with its first two terms in two floats each, for a positive and finite x."""
    k, f = _exponent_and_fraction(x)
    head, tail = _SERIES[x.dtype].ln2
    divisor = f + 2
    inverse = 1 / divisor
    quotient = f * inverse
    residual = fma(-quotient, f - (divisor - 2), fma(-quotient, divisor, f))
    s = _Wide(quotient, residual * inverse)
    square = s.times(s)
    later = square.head * polynomial(square.head, [2 / (2 * n + 5) for n in range(_SERIES[x.dtype].log_terms + 1)])
    factor = _Wide.of(2 / 3, 3.700743415417188e-17, x.dtype).plus_smaller(_Wide(later, constant(0, x.dtype)))
    series = _Wide(2 * s.head, 2 * s.tail).plus_smaller(s.times(square).times(factor))
    total = _Wide(k * head, k * tail).plus_smaller(series)
    return _Wide(total.head, constant(0, x.dtype)).plus_smaller(_Wide(total.tail, constant(0, x.dtype)))


def _scaled_log(x: Expr, head: float, tail: float) -> Expr:
    """The extra digits make the logarithm of a power of the base exact."""
    product = _wide_log(x).times(_Wide.of(head, tail, x.dtype))
    return _logarithm(x, product.head + product.tail)


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return copysign(log(rounded) + where(is_finite(correction), correction, 0), x)


def _power(x: Expr, y: Expr) -> Expr:
    size = _exp_of_product(_wide_log(abs(x)), _Wide(y, constant(0, x.dtype)))
    size = where(equal(x, 0), where(y > 0, 0, constant(math.inf, x.dtype)), size)
    is_whole = equal(apply("rint", y), y)
    is_odd = is_whole & differ(apply("rint", y * 0.5), y * 0.5)
    signed = where(is_odd, with_sign_of(x, size), where((x < 0) & ~is_whole, math.nan, size))
    easy = where(equal(y, 0), 1, where(differ(x, x), x, signed))
    return with_fallback(easy, is_infinite(x) | ~is_finite(y), "pow", x, y)


def _cbrt(x: Expr) -> Expr:
    """A guess from exp and log, and one step of Newton's method."""
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return where((size > 0) & is_finite(x), with_sign_of(x, root), x)


def _half_exp(x: Expr) -> Expr:
    """exp(x) / 2, which is finite a little further than exp(x) is."""
    root = exp(0.5 * x)
    return 0.5 * root * root


def sinh(x: Expr) -> Expr:
    grown = moderate_expm1(abs(x))
    return copysign(where(abs(x) > 20, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))), x)


def cosh(x: Expr) -> Expr:
    is_large = abs(x) > 20
    grown = exp(where(is_large, 0.5 * abs(x), abs(x)))
    return where(is_large, 0.5 * grown * grown, 0.5 * grown + 0.5 / grown)


def _tanh(x: Expr) -> Expr:
    grown = moderate_expm1(2 * at_most(abs(x), 20))
    return with_sign_of(x, grown / (grown + 2))


_HUGE = 2.0**28
"""From here on, x² ± 1 rounds to x²."""


def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    is_huge = size > _HUGE
    excess = size + size * size / (1 + sqrt(fma(size, size, 1)))
    return copysign(log1p(where(is_huge, size - 1, excess)) + where(is_huge, constant(LN2, x.dtype), 0), x)


def _arccosh(x: Expr) -> Expr:
    is_huge = x > _HUGE
    excess = (x - 1) + sqrt((x - 1) * (x + 1))
    return where(x < 1, math.nan, log1p(where(is_huge, x - 1, excess)) + where(is_huge, constant(LN2, x.dtype), 0))


def _arctanh(x: Expr) -> Expr:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    return where(equal(a, b), a + LN2, where(a > b, a, b) + log1p(exp(-abs(a - b))))


def _logaddexp2(a: Expr, b: Expr) -> Expr:
    return where(equal(a, b), a + 1, fma(log1p(exp2(-abs(a - b))), 1 / LN2, where(a > b, a, b)))


FORMULAS: Formulas = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: _scaled_log(x, 1.4426950408889634, 2.0355273740931033e-17),
    "log10": lambda x: _scaled_log(x, 0.4342944819032518, 1.098319650216765e-17),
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
