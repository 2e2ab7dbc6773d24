"""The circular functions of real numbers, and their inverses."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    Formulas,
    copysign,
    equal,
    fma,
    has_sign_bit,
    not_equal,
    polynomial,
    sqrt,
    with_fallback,
)
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, constant, view, where


@dataclass(frozen=True, slots=True)
class _Series:
    """What the series of the circular functions need in one dtype."""

    right_angle: tuple[float, float, float]
    """π/2, as a sum of three floats."""
    largest_angle: float
    """Beyond this angle those three floats have too few digits, so C's library is called."""
    terms: int
    """How many terms follow the first in Taylor's series for the sine and the cosine."""
    arctan: tuple[float, ...]
    """The coefficients of (atan(t) − t) / t³ in powers of t². `mpmath.chebyfit` fitted them, for |t| up to tan(π/8)."""


_SERIES = {
    FLOAT32: _Series(
        right_angle=(1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
        largest_angle=1e5,
        terms=4,
        arctan=(
            -0.3333333176000804, 0.19999540216937534, -0.1426394635791234, 0.10743631627144574, -0.06451597258952992,
        ),
    ),
    FLOAT64: _Series(
        right_angle=(1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
        largest_angle=2e9,
        terms=8,
        arctan=(
            -0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714, -0.0909090457366906,
            0.07692183087342026, -0.06664509989818045, 0.058581362519061465, -0.05085383488842831,
            0.03922974453661223, -0.019174543572021332,
        ),
    ),
}  # fmt: skip


class _ReducedAngle(NamedTuple):
    """An angle as k right angles and a rest of at most π/4 either way (Cody and Waite, 1980)."""

    quadrant: Expr
    """An integer whose low bits are k."""
    sine_of_rest: Expr
    cosine_of_rest: Expr

    @classmethod
    def of(cls, x: Expr) -> "_ReducedAngle":
        format_ = FORMATS[x.dtype]
        series = _SERIES[x.dtype]
        rounder = 1.5 * 2**format_.mantissa  # Adding it leaves no bits for a fraction.
        shifted = fma(x, 2 / math.pi, rounder)
        k = shifted - rounder
        rest = x
        for part in series.right_angle:
            rest = fma(k, -part, rest)

        orders = range(series.terms + 1)
        sine_coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in orders]
        cosine_coefficients = [(-1) ** n / math.factorial(2 * n) for n in orders]
        square = rest * rest
        sine = fma(rest * square, polynomial(square, sine_coefficients[1:]), rest)
        sine = where(equal(x, 0), x, sine)  # This keeps the sign of a zero.
        cosine = polynomial(square, cosine_coefficients)
        return cls(view(shifted, format_.bits), sine, cosine)

    def sine_after(self, right_angles: int) -> Expr:
        """Return the sine of this angle plus that many right angles. After one, it is the cosine."""
        quadrant = self.quadrant + right_angles
        value = where(not_equal(quadrant & 1, 0), self.cosine_of_rest, self.sine_of_rest)
        return where(not_equal(quadrant & 2, 0), -value, value)


def _with_large_angles(easy: Expr, function: str, x: Expr) -> Expr:
    """Return `easy`, or that function of C's library where the angle is too large to reduce here."""
    return with_fallback(easy, abs(x) > _SERIES[x.dtype].largest_angle, function, x)


def sin(x: Expr) -> Expr:
    """Return the sine of any angle in radians."""
    return _with_large_angles(_ReducedAngle.of(x).sine_after(0), "sin", x)


def cos(x: Expr) -> Expr:
    """Return the cosine of any angle in radians."""
    return _with_large_angles(_ReducedAngle.of(x).sine_after(1), "cos", x)


def tan(x: Expr) -> Expr:
    """Return the tangent of any angle in radians."""
    angle = _ReducedAngle.of(x)
    return _with_large_angles(angle.sine_after(0) / angle.sine_after(1), "tan", x)


def arctan2(y: Expr, x: Expr) -> Expr:
    """Return the angle of the point (x, y). It is found in the first eighth of the circle, and mirrored from there."""
    series = _SERIES[x.dtype]
    is_steep = abs(y) > abs(x)
    small = where(is_steep, abs(x), abs(y))
    large = where(is_steep, abs(y), abs(x))
    # Dividing two zeros or two infinities would give NaN.
    slope = where(equal(small, large), where(large > 0, 1, large), small / large)
    is_past_half = slope > math.tan(math.pi / 8)
    t = where(is_past_half, (slope - 1) / (slope + 1), slope)
    rest = fma(t * (t * t), polynomial(t * t, series.arctan), t)

    # The angle is so many eighths of the circle, plus or minus the rest.
    eighths = where(is_past_half, constant(1, x.dtype), 0)
    for is_mirrored, mirror in ((is_steep, 2), (has_sign_bit(x), 4)):
        eighths = where(is_mirrored, mirror - eighths, eighths)
        rest = where(is_mirrored, -rest, rest)
    head, tail, _ = series.right_angle
    return copysign(fma(eighths, head / 2, fma(eighths, tail / 2, rest)), y)


def _other_side(x: Expr) -> Expr:
    """Return √(1 − x²), the other side of a right triangle with a hypotenuse of 1."""
    return sqrt(fma(-x, x, 1))


FORMULAS: Formulas = {
    "sin": sin,
    "cos": cos,
    "tan": tan,
    "arctan2": arctan2,
    "arctan": lambda x: arctan2(x, constant(1, x.dtype)),
    "arcsin": lambda x: arctan2(x, _other_side(x)),
    "arccos": lambda x: arctan2(_other_side(x), x),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
}
