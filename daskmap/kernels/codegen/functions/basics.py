"""The formats of floats, and the small formulas that the others are built from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskmap.program.expr import BOOL, FLOAT32, FLOAT64, Expr, Term, apply, constant, view, where
from daskmap.program.op import DType

UINT16, UINT32, UINT64 = map(np.dtype, ("u2", "u4", "u8"))
INT32, INT64 = map(np.dtype, ("i4", "i8"))

Formulas = dict[str, Callable[..., Expr]]
"""Each under the name of the operation that it computes."""


@dataclass(frozen=True, slots=True)
class Format:
    """How a float is stored."""

    bits: DType
    mantissa: int
    bias: int


FORMATS = {FLOAT32: Format(UINT32, 23, 127), FLOAT64: Format(UINT64, 52, 1023)}


def unsigned_like(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def sign_bit(dtype: DType) -> int:
    return 1 << 8 * dtype.itemsize - 1


def fma(a: Term, b: Term, c: Term) -> Expr:
    """a · b + c, rounded once."""
    return apply("multiply_add", a, b, c)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule. The constant term comes first."""
    return reduce(lambda total, each: fma(total, x, each), coefficients[-2::-1], constant(coefficients[-1], x.dtype))


def equal(a: Term, b: Term) -> Expr:
    return apply("equal", a, b)


def differ(a: Term, b: Term) -> Expr:
    return apply("not_equal", a, b)


def is_nan(x: Expr) -> Expr:
    return differ(x, x)


def is_infinite(x: Expr) -> Expr:
    return equal(abs(x), math.inf)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def is_negative(x: Expr) -> Expr:
    """Whether the sign bit is set, as it is in -0.0."""
    return view(x, unsigned_like(x.dtype)) >= sign_bit(x.dtype)


def at_most(x: Expr, limit: float) -> Expr:
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return where(x < limit, limit, x)


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    """`magnitude` must have no sign of its own."""
    bits = unsigned_like(x.dtype)
    return view(view(magnitude, bits) | (view(x, bits) & sign_bit(x.dtype)), x.dtype)


def copysign(magnitude: Expr, x: Expr) -> Expr:
    return with_sign_of(x, abs(magnitude))


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def power_of_two(biased: Expr, dtype: DType) -> Expr:
    """The float whose exponent field is the low bits of `biased`."""
    return view(biased << FORMATS[dtype].mantissa, dtype)


def truth(value: bool) -> Expr:
    return constant(value, BOOL)


def with_fallback(easy: Expr, is_hard: Expr, function: str, *arguments: Expr) -> Expr:
    """`easy`, except where `is_hard` holds. There the function of C's math library is called, one element at a time."""
    return Expr("fallback", easy.dtype, (is_hard, easy, *arguments), function)


def repeated(goes_on: Callable[..., Expr], step: Callable[..., tuple[Expr, ...]], *start: Expr) -> Expr:
    """A while loop over some variables, which gives the last value of the first. The functions see only those."""
    variables = tuple(Expr("variable", each.dtype, (), number) for number, each in enumerate(start))
    return Expr("loop", start[0].dtype, start, (variables, goes_on(*variables), step(*variables)))
