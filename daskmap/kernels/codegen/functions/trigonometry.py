"""The circular functions of real numbers, and their inverses."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    Formulas,
    copysign,
    differ,
    equal,
    fma,
    is_negative,
    polynomial,
    sqrt,
    with_fallback,
)
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, constant, view, where


@dataclass(frozen=True, slots=True)
class _Series:
    right_angle: tuple[float, float, float]
    """π/2, as a sum of three floats."""
    largest_angle: float
    """Beyond it, those three are too few digits, and C's library reduces the angle."""
    terms: int
    """Of Taylor's series for the sine and the cosine, after the first."""
    arctan: tuple[float, ...]
    """(atan(t) − t) / t³ in powers of t², for |t| up to tan(π/8). It is `mpmath.chebyfit`'s."""


_SERIES = {
    FLOAT32: _Series(
        (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15), 1e5, 4,
        (-0.3333333176000804, 0.19999540216937534, -0.1426394635791234, 0.10743631627144574, -0.06451597258952992),
    ),
    FLOAT64: _Series(
        (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33), 2e9, 8,
        (
            -0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714, -0.0909090457366906,
            0.07692183087342026, -0.06664509989818045, 0.058581362519061465, -0.05085383488842831,
            0.03922974453661223, -0.019174543572021332,
        ),
    ),
}  # fmt: skip


class _Reduced(NamedTuple):
    """An angle as k right angles and a rest of at most π/4 either way (Cody and Waite, 1980)."""

    quadrant: Expr
    """An integer whose low bits are k."""
    sine: Expr
    cosine: Expr
    """Both of the rest."""

    @classmethod
    def of(cls, x: Expr) -> "_Reduced":
        format_, series = FORMATS[x.dtype], _SERIES[x.dtype]
        rounder = 1.5 * 2**format_.mantissa  # Adding it leaves no bits for a fraction.
        shifted = fma(x, 2 / math.pi, rounder)
        rest = x
        for part in series.right_angle:
            rest = fma(shifted - rounder, -part, rest)
        square = rest * rest
        odd = polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, series.terms + 1)])
        cosine = polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(series.terms + 1)])
        sine = where(equal(x, 0), x, fma(rest * square, odd, rest))
        return cls(view(shifted, format_.bits), sine, cosine)

    def sine_after(self, right_angles: int) -> Expr:
        quadrant = self.quadrant + right_angles
        value = where(differ(quadrant & 1, 0), self.cosine, self.sine)
        return where(differ(quadrant & 2, 0), -value, value)


def _of_any_angle(easy: Expr, function: str, x: Expr) -> Expr:
    return with_fallback(easy, abs(x) > _SERIES[x.dtype].largest_angle, function, x)


def sin(x: Expr) -> Expr:
    return _of_any_angle(_Reduced.of(x).sine_after(0), "sin", x)


def cos(x: Expr) -> Expr:
    return _of_any_angle(_Reduced.of(x).sine_after(1), "cos", x)


def tan(x: Expr) -> Expr:
    angle = _Reduced.of(x)
    return _of_any_angle(angle.sine_after(0) / angle.sine_after(1), "tan", x)


def arctan2(y: Expr, x: Expr) -> Expr:
    """The angle is found within the first eighth of the circle, and mirrored from there."""
    series = _SERIES[x.dtype]
    is_steep = abs(y) > abs(x)
    small = where(is_steep, abs(x), abs(y))
    large = where(is_steep, abs(y), abs(x))
    slope = where(equal(small, large), where(large > 0, 1, large), small / large)
    is_past_half = slope > math.tan(math.pi / 8)
    t = where(is_past_half, (slope - 1) / (slope + 1), slope)
    rest = fma(t * (t * t), polynomial(t * t, series.arctan), t)

    # The angle is so many eighths of the circle, plus or minus the rest.
    eighths = where(is_past_half, constant(1, x.dtype), 0)
    for is_mirrored, mirror in ((is_steep, 2), (is_negative(x), 4)):
        eighths = where(is_mirrored, mirror - eighths, eighths)
        rest = where(is_mirrored, -rest, rest)
    head, tail, _ = series.right_angle
    return copysign(fma(eighths, head / 2, fma(eighths, tail / 2, rest)), y)


def _other_side(x: Expr) -> Expr:
    """√(1 − x²)"""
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
