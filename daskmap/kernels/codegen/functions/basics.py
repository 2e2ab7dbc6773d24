"""The formats of floats, and the small formulas that the others are built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.program.expr import BOOL, FLOAT32, FLOAT64, Expr, Term, apply, constant, view, where
from daskmap.program.op import DType

UINT16, UINT32, UINT64 = map(np.dtype, ("u2", "u4", "u8"))
INT32, INT64 = map(np.dtype, ("i4", "i8"))

Formulas = dict[str, Callable[..., Expr]]
"""Functions that build a formula, each under the name of the operation that it computes."""


@dataclass(frozen=True, slots=True)
class FloatFormat:
    """How a float is stored."""

    bits: DType
    """The unsigned integer of the same size."""
    mantissa: int
    """The number of bits after the binary point."""
    bias: int
    """What is added to the exponent to store it. It is also the largest exponent."""


FORMATS = {
    FLOAT32: FloatFormat(bits=UINT32, mantissa=23, bias=127),
    FLOAT64: FloatFormat(bits=UINT64, mantissa=52, bias=1023),
}


def unsigned_like(dtype: DType) -> DType:
    """Return the unsigned integer dtype of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def sign_bit(dtype: DType) -> int:
    """Return the mask of a dtype's highest bit."""
    return 1 << (8 * dtype.itemsize - 1)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """Return a · b + c, rounded once."""
    return apply("multiply_add", a, b, c)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def equal(a: Term, b: Term) -> Expr:
    """Return the formula a == b. Python's `==` would compare the formulas themselves."""
    return apply("equal", a, b)


def not_equal(a: Term, b: Term) -> Expr:
    """Return the formula a != b, which holds if either is NaN."""
    return apply("not_equal", a, b)


def is_nan(x: Expr) -> Expr:
    """Test a real number for NaN."""
    return not_equal(x, x)


def is_infinite(x: Expr) -> Expr:
    """Test a real number for either infinity."""
    return equal(abs(x), math.inf)


def is_finite(x: Expr) -> Expr:
    """Test that a real number is neither infinite nor NaN."""
    return abs(x) < math.inf


def has_sign_bit(x: Expr) -> Expr:
    """Test whether the sign bit is set, as it is in -0.0."""
    return view(x, unsigned_like(x.dtype)) >= sign_bit(x.dtype)


def at_most(x: Expr, limit: float) -> Expr:
    """Clamp x from above. NaN stays NaN."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """Clamp x from below. NaN stays NaN."""
    return where(x < limit, limit, x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Clamp x from both sides. NaN stays NaN."""
    return at_least(at_most(x, high), low)


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    """Give the sign of x to a magnitude whose own sign bit is clear."""
    bits = unsigned_like(x.dtype)
    sign = view(x, bits) & sign_bit(x.dtype)
    return view(view(magnitude, bits) | sign, x.dtype)


def copysign(magnitude: Expr, x: Expr) -> Expr:
    """Replace the sign of `magnitude` by that of x."""
    return with_sign_of(x, abs(magnitude))


def sqrt(x: Expr) -> Expr:
    """Return the devices' own square root, which is correctly rounded."""
    return apply("sqrt", x)


def power_of_two(biased: Expr, dtype: DType) -> Expr:
    """Return the float whose exponent field is the low bits of `biased`."""
    return view(biased << FORMATS[dtype].mantissa, dtype)


def boolean(value: bool) -> Expr:
    """Return True or False as a constant."""
    return constant(value, BOOL)


def with_fallback(easy: Expr, is_hard: Expr, function: str, *arguments: Expr) -> Expr:
    """Return `easy`, except where `is_hard` holds. There that function of C's math library is called, per element."""
    return Expr("fallback", easy.dtype, (is_hard, easy, *arguments), function)


def while_loop(condition: Callable[..., Expr], step: Callable[..., tuple[Expr, ...]], *start: Expr) -> Expr:
    """Return the last value of the first variable of a loop whose variables begin as `start`.

    While `condition(*variables)` holds, `step(*variables)` replaces them. Neither may use any other formula.
    """
    variables = tuple(Expr("variable", each.dtype, (), number) for number, each in enumerate(start))
    return Expr("loop", start[0].dtype, start, (variables, condition(*variables), step(*variables)))
