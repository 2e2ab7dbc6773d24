"""Functions of complex numbers, in terms of their real and imaginary parts.

The branch cuts and the signs of zeros follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

import math
from collections.abc import Callable
from functools import partial

from daskmap.kernels.codegen.functions import exponentials, trigonometry
from daskmap.kernels.codegen.functions.basics import (
    FORMATS,
    INT32,
    UINT32,
    Formulas,
    copysign,
    equal,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    not_equal,
    sqrt,
)
from daskmap.kernels.codegen.functions.exponentials import LN2, arcsinh, cosh, exp, log, log1p, sinh
from daskmap.kernels.codegen.functions.integers import power_by_squaring
from daskmap.kernels.codegen.functions.reals import hypot, safe_scale
from daskmap.kernels.codegen.functions.trigonometry import arctan2, cos, sin
from daskmap.program.expr import Expr, Term, apply, cast, complex_of, constant, parts, promote, where

_Unary = Callable[[Expr], Expr]

_LARGE_EXPONENT = 80
"""Above this, exp(x) is near the overflow of float32."""
_MAX_MULTIPLIED_POWER = 100
"""NumPy multiplies out the whole powers below this."""


def _complex(real: Term, imaginary: Term) -> Expr:
    return complex_of(*promote(real, imaginary))


def _by_parts(op: str, *arguments: Expr) -> Expr:
    """Apply an operation to the real parts and to the imaginary parts separately."""
    reals, imaginaries = zip(*map(parts, arguments), strict=True)
    return _complex(apply(op, *reals), apply(op, *imaginaries))


def _scale(z: Expr, factor: Term) -> Expr:
    x, y = parts(z)
    return _complex(x * factor, y * factor)


def _either_part(test: _Unary, z: Expr) -> Expr:
    x, y = parts(z)
    return test(x) | test(y)


def _conjugate(z: Expr) -> Expr:
    x, y = parts(z)
    return _complex(x, -y)


def _rotate(function: _Unary, z: Expr) -> Expr:
    """Return −i f(iz), which makes a circular function of a hyperbolic one, and the other way round."""
    x, y = parts(z)
    real, imaginary = parts(function(_complex(-y, x)))
    return _complex(imaginary, -real)


def _finite_parts(z: Expr, size: float | None = None) -> tuple[Expr, Expr]:
    """Return the parts of z, or if it is infinite those of a finite point in the same direction.

    Each part of that point is 0 or has that size, which by default is huge.
    """
    x, y = parts(z)
    far = constant(size or 2.0 ** (FORMATS[x.dtype].bias - 2), x.dtype)

    def make_finite(part: Expr) -> Expr:
        replacement = copysign(where(is_infinite(part), far, 0), part)
        return where(_either_part(is_infinite, z), replacement, part)

    return make_finite(x), make_finite(y)


def _nan_without_angle(x: Expr, y: Expr, result: Expr) -> Expr:
    """Make a function that is periodic in y NaN where y is not finite, unless x is zero or not finite either."""
    is_undefined = ~is_finite(y) & is_finite(x) & not_equal(x, 0)
    nan = constant(complex(math.nan, math.nan), result.dtype)
    return where(is_undefined, nan, result)


# Arithmetic


def _multiply(z: Expr, w: Expr) -> Expr:
    a, b = parts(z)
    c, d = parts(w)
    return _complex(fma(a, c, -(b * d)), fma(a, d, b * c))


def _divide(z: Expr, w: Expr) -> Expr:
    """Divide by Smith's method (1962), which squares nothing and so does not overflow early."""
    a, b = parts(z)
    c, d = parts(w)
    is_real_larger = abs(c) >= abs(d)
    large = where(is_real_larger, c, d)
    small = where(is_real_larger, d, c)
    ratio = small / large
    if_real_larger = _complex(a + b * ratio, b - a * ratio)
    if_imaginary_larger = _complex(a * ratio + b, b * ratio - a)
    numerator = where(is_real_larger, if_real_larger, if_imaginary_larger)
    quotient = _scale(numerator, 1 / (large + small * ratio))
    return where(equal(c, 0) & equal(d, 0), _scale(z, math.inf), quotient)


def _reciprocal(z: Expr) -> Expr:
    return _divide(constant(1, z.dtype), z)


def _sign(z: Expr) -> Expr:
    """Return z / |z|. That is 0 at 0, and NaN where both parts are infinite."""
    x, y = parts(z)
    size = hypot(x, y)
    at_infinity = _complex(*_finite_parts(z, size=1))
    sign = where(_either_part(is_infinite, z), at_infinity, _complex(x / size, y / size))
    sign = where(equal(size, 0), constant(0, z.dtype), sign)
    return where(is_infinite(x) & is_infinite(y), _complex(x - x, y - y), sign)


def _equal(z: Expr, w: Expr) -> Expr:
    a, b = parts(z)
    c, d = parts(w)
    return equal(a, c) & equal(b, d)


def _compare(real_op: str, imaginary_op: str, z: Expr, w: Expr) -> Expr:
    """Compare as NumPy does: by the real parts, and on a tie by the imaginary ones."""
    a, b = parts(z)
    c, d = parts(w)
    by_real = apply(real_op, a, c) & ~is_nan(b) & ~is_nan(d)
    by_imaginary = equal(a, c) & apply(imaginary_op, b, d)
    return by_real | by_imaginary


# Roots, exponentials and logarithms


def _sqrt(z: Expr) -> Expr:
    """Find the root's larger part first, since its formula cancels no digits, and the smaller one from that."""
    x, y = parts(z)
    scale = safe_scale(x, y)
    scaled_size = hypot(x * scale, y * scale)
    larger = sqrt(0.5 * (abs(x * scale) + scaled_size)) / sqrt(scale)
    smaller = where(equal(larger, 0), 0, abs(y) / (2 * larger))
    smaller = where(is_infinite(y), math.inf, smaller)
    larger = where(is_infinite(y), math.inf, larger)
    real = where(x < 0, smaller, larger)
    imaginary = copysign(where(x < 0, larger, smaller), y)
    return _complex(real, imaginary)


def _times(a: Expr, b: Expr) -> Expr:
    """Multiply two real numbers, so that zero times infinity or NaN is zero."""
    product = a * b
    return where(is_nan(product) & (equal(a, 0) | equal(b, 0)), 0, product)


def _exp(z: Expr) -> Expr:
    x, y = parts(z)
    # A large exp(x) comes in two factors, since it may overflow where the result does not.
    is_large = x > _LARGE_EXPONENT
    first = exp(where(is_large, 0.5 * x, x))
    second = where(is_large, first, 1)
    real = _times(_times(first, cos(y)), second)
    imaginary = _times(_times(first, sin(y)), second)
    return _nan_without_angle(x, y, _complex(real, imaginary))


def _expm1(z: Expr) -> Expr:
    x, y = parts(z)
    half_sine = sin(0.5 * y)
    real = exponentials.expm1(x) * cos(y) - 2 * half_sine * half_sine
    return _complex(real, exp(x) * sin(y))


def _log(z: Expr) -> Expr:
    x, y = parts(z)
    # Near the unit circle, |z| would round away the digits that its logarithm needs. There |z|² − 1 is used.
    is_real_larger = abs(x) > abs(y)
    large = where(is_real_larger, x, y)
    small = where(is_real_larger, y, x)
    excess = fma(small, small, fma(large, large, -1))
    is_near = abs(excess) < 0.5

    scale = safe_scale(x, y)
    scaled_size = hypot(x * scale, y * scale)
    logarithm = log(where(is_near, 1 + excess, scaled_size))
    correction = (excess - ((1 + excess) - 1)) / (1 + excess)
    real = where(is_near, 0.5 * (logarithm + correction), logarithm - log(scale))
    return _complex(real, arctan2(y, x))


def _log1p(z: Expr) -> Expr:
    x, y = parts(z)
    return _log(_complex(x + 1, y))


def _power(z: Expr, w: Expr) -> Expr:
    """Return z to the power w. As in NumPy, a small whole exponent multiplies, so powers of whole numbers are exact."""
    x, y = parts(w)
    is_small_whole = equal(y, 0) & equal(apply("rint", x), x) & (abs(x) < _MAX_MULTIPLIED_POWER)
    count = cast(cast(where(is_small_whole, abs(x), 0), INT32), UINT32)
    product = power_by_squaring(z, count, _multiply)
    # The loop multiplies by one, which would make NaN of an infinite part.
    square = _multiply(z, z)
    for exponent, plain in enumerate((z, square, _multiply(z, square)), start=1):
        product = where(equal(count, exponent), plain, product)
    whole_power = where(x < 0, _reciprocal(product), product)
    power = where(is_small_whole, whole_power, _exp(_multiply(w, _log(z))))

    is_power_of_zero = _equal(z, constant(0, z.dtype)) & ~(equal(x, 0) & equal(y, 0))
    zero_or_nan = where(x > 0, 0, constant(math.nan, x.dtype))
    return where(is_power_of_zero, _complex(zero_or_nan, zero_or_nan), power)


# Hyperbolic and circular functions


def _sinh(z: Expr) -> Expr:
    x, y = parts(z)
    return _complex(_times(sinh(x), cos(y)), _times(cosh(x), sin(y)))


def _cosh(z: Expr) -> Expr:
    x, y = parts(z)
    return _complex(_times(cosh(x), cos(y)), _times(sinh(x), sin(y)))


def _cos(z: Expr) -> Expr:
    x, y = parts(z)
    return _cosh(_complex(-y, x))


def _tanh(z: Expr) -> Expr:
    x, y = parts(z)
    tan_y = trigonometry.tan(y)
    sinh_x = sinh(x)
    cosh_x = sqrt(fma(sinh_x, sinh_x, 1))
    secant_squared = fma(tan_y, tan_y, 1)
    divisor = fma(secant_squared * sinh_x, sinh_x, 1)
    near = _complex(secant_squared * cosh_x * sinh_x / divisor, tan_y / divisor)

    # Far from the imaginary axis the real part rounds to ±1, and sinh²(x) could overflow.
    is_far = abs(x) > FORMATS[x.dtype].mantissa / 2
    far_real = copysign(constant(1, x.dtype), x)
    far_imaginary = _times(4 * tan_y / secant_squared, exp(-2 * abs(x)))
    return _nan_without_angle(x, y, where(is_far, _complex(far_real, far_imaginary), near))


def _unbounded_part(z: Expr, sinh_of_part: Expr) -> Expr:
    """Return the part of an inverse function that grows with |z|, and is infinite if z is."""
    infinity = copysign(constant(math.inf, sinh_of_part.dtype), sinh_of_part)
    return where(_either_part(is_infinite, z), infinity, arcsinh(sinh_of_part))


def _arcsin(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    a, b = parts(_sqrt(_complex(1 - x, -y)))
    c, d = parts(_sqrt(_complex(1 + x, y)))
    return _complex(arctan2(x, a * c - b * d), _unbounded_part(z, a * d - b * c))


def _arccos(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    a, b = parts(_sqrt(_complex(1 - x, -y)))
    c, d = parts(_sqrt(_complex(1 + x, y)))
    return _complex(2 * arctan2(a, c), _unbounded_part(z, c * b - d * a))


def _arccosh(z: Expr) -> Expr:
    _, y = parts(z)
    angle, size = parts(_arccos(z))
    return _complex(abs(size), copysign(angle, y))


def _arctanh(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    size = abs(x)
    distance = hypot(1 - size, y)  # To the nearer of the poles, ±1.
    ratio = 4 * (size / distance) / distance
    real = where(is_finite(ratio), 0.25 * log1p(ratio), 0.5 * (LN2 - log(distance)))
    angle = arctan2(2 * y, fma(-y, y, (1 - size) * (1 + size)))
    angle = where(distance > 2.0**40, math.pi, angle)
    _, given_y = parts(z)
    imaginary = where(is_nan(given_y), math.nan, copysign(0.5 * angle, y))
    return _complex(copysign(real, x), imaginary)


FORMULAS: Formulas = {
    **{op: partial(_by_parts, op) for op in ("add", "subtract", "negative", "rint")},
    "real": lambda z: parts(z)[0],
    "imag": lambda z: parts(z)[1],
    "conjugate": _conjugate,
    "absolute": lambda z: hypot(*parts(z)),
    "sign": _sign,
    "multiply": _multiply,
    "divide": _divide,
    "reciprocal": _reciprocal,
    "isnan": partial(_either_part, is_nan),
    "isinf": partial(_either_part, is_infinite),
    "isfinite": lambda z: ~_either_part(lambda part: ~is_finite(part), z),
    "equal": _equal,
    "not_equal": lambda z, w: ~_equal(z, w),
    "less": partial(_compare, "less", "less"),
    "less_equal": partial(_compare, "less", "less_equal"),
    "greater": partial(_compare, "greater", "greater"),
    "greater_equal": partial(_compare, "greater", "greater_equal"),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(_scale(z, LN2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _scale(_log(z), 1 / LN2),
    "log10": lambda z: _scale(_log(z), 1 / math.log(10)),
    "log1p": _log1p,
    "power": _power,
    "float_power": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": partial(_rotate, _sinh),
    "cos": _cos,
    "tan": partial(_rotate, _tanh),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": partial(_rotate, _arctanh),
    "arcsinh": partial(_rotate, _arcsin),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
