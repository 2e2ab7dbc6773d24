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
    differ,
    equal,
    fma,
    is_finite,
    is_infinite,
    is_nan,
    sqrt,
)
from daskmap.kernels.codegen.functions.exponentials import LN2, arcsinh, cosh, exp, log, log1p, sinh
from daskmap.kernels.codegen.functions.integers import power_by_squaring
from daskmap.kernels.codegen.functions.reals import hypot, safe_scale
from daskmap.kernels.codegen.functions.trigonometry import arctan2, cos, sin
from daskmap.program.expr import Expr, Term, alike, apply, cast, complex_of, constant, parts, where

Function = Callable[[Expr], Expr]


def _complex(real: Term, imaginary: Term) -> Expr:
    return complex_of(*alike(real, imaginary))


def _by_parts(op: str, *arguments: Expr) -> Expr:
    reals, imaginaries = zip(*map(parts, arguments), strict=True)
    return _complex(apply(op, *reals), apply(op, *imaginaries))


def _scaled(z: Expr, factor: Term) -> Expr:
    x, y = parts(z)
    return _complex(x * factor, y * factor)


def _either_part(test: Function, z: Expr) -> Expr:
    x, y = parts(z)
    return test(x) | test(y)


def _conjugate(z: Expr) -> Expr:
    x, y = parts(z)
    return _complex(x, -y)


def _turned(function: Function, z: Expr) -> Expr:
    """−i f(iz), which makes a circular function of a hyperbolic one, and the other way round."""
    x, y = parts(z)
    real, imaginary = parts(function(_complex(-y, x)))
    return _complex(imaginary, -real)


def _finite_parts(z: Expr, size: float | None = None) -> tuple[Expr, Expr]:
    """If z is infinite, a point in the same direction whose parts are 0 or of that size, which by default is huge."""
    x, y = parts(z)
    far = constant(size or 2.0 ** (FORMATS[x.dtype].bias - 2), x.dtype)
    real, imaginary = (
        where(_either_part(is_infinite, z), copysign(where(is_infinite(each), far, 0), each), each) for each in (x, y)
    )
    return real, imaginary


def _needing_an_angle(x: Expr, y: Expr, made: Expr) -> Expr:
    """A function that is periodic in y has no value where y is not finite, unless x is infinite or zero."""
    is_undefined = ~is_finite(y) & is_finite(x) & differ(x, 0)
    return where(is_undefined, constant(complex(math.nan, math.nan), made.dtype), made)


# Arithmetic


def _multiply(z: Expr, w: Expr) -> Expr:
    (a, b), (c, d) = parts(z), parts(w)
    return _complex(fma(a, c, -(b * d)), fma(a, d, b * c))


def _divide(z: Expr, w: Expr) -> Expr:
    """Smith's method (1962), which squares nothing and so does not overflow early."""
    (a, b), (c, d) = parts(z), parts(w)
    is_flat = abs(c) >= abs(d)
    large, small = where(is_flat, c, d), where(is_flat, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    quotient = where(is_flat, _complex(a + b * ratio, b - a * ratio), _complex(a * ratio + b, b * ratio - a))
    return where(equal(c, 0) & equal(d, 0), _scaled(z, math.inf), _scaled(quotient, scale))


def _reciprocal(z: Expr) -> Expr:
    return _divide(constant(1, z.dtype), z)


def _sign(z: Expr) -> Expr:
    x, y = parts(z)
    size = hypot(x, y)
    real, imaginary = _finite_parts(z, 1)
    made = where(_either_part(is_infinite, z), _complex(real, imaginary), _complex(x / size, y / size))
    made = where(equal(size, 0), constant(0, z.dtype), made)
    return where(is_infinite(x) & is_infinite(y), _complex(x - x, y - y), made)


def _equal(z: Expr, w: Expr) -> Expr:
    (a, b), (c, d) = parts(z), parts(w)
    return equal(a, c) & equal(b, d)


def _ordered(strict: str, op: str, z: Expr, w: Expr) -> Expr:
    """NumPy orders by the real parts, and on a tie by the imaginary ones."""
    (a, b), (c, d) = parts(z), parts(w)
    return (apply(strict, a, c) & ~is_nan(b) & ~is_nan(d)) | (equal(a, c) & apply(op, b, d))


# Roots, exponentials and logarithms


def _sqrt(z: Expr) -> Expr:
    x, y = parts(z)
    scale = safe_scale(x, y)
    larger = sqrt(0.5 * (abs(x * scale) + hypot(x * scale, y * scale))) / sqrt(scale)
    smaller = where(is_infinite(y), math.inf, where(equal(larger, 0), 0, abs(y) / (2 * larger)))
    larger = where(is_infinite(y), math.inf, larger)
    return _complex(where(x < 0, smaller, larger), copysign(where(x < 0, larger, smaller), y))


def _times(a: Expr, b: Expr) -> Expr:
    """A product in which zero outweighs infinity and NaN."""
    product = a * b
    return where(is_nan(product) & (equal(a, 0) | equal(b, 0)), 0, product)


def _exp(z: Expr) -> Expr:
    """A large exp(x) comes in two factors, since it may overflow where the result does not."""
    x, y = parts(z)
    is_large = x > 80
    first = exp(where(is_large, 0.5 * x, x))
    second = where(is_large, first, 1)
    return _needing_an_angle(x, y, _complex(*(_times(_times(first, each(y)), second) for each in (cos, sin))))


def _expm1(z: Expr) -> Expr:
    x, y = parts(z)
    half_sine = sin(0.5 * y)
    return _complex(exponentials.expm1(x) * cos(y) - 2 * half_sine * half_sine, exp(x) * sin(y))


def _log(z: Expr) -> Expr:
    """Near the unit circle, |z| would round away the digits that its logarithm needs."""
    x, y = parts(z)
    scale = safe_scale(x, y)
    is_flat = abs(x) > abs(y)
    large, small = where(is_flat, x, y), where(is_flat, y, x)
    excess = fma(small, small, fma(large, large, -1))
    is_near = abs(excess) < 0.5
    far = hypot(x * scale, y * scale)
    logarithm = log(where(is_near, 1 + excess, far))
    near = 0.5 * (logarithm + (excess - ((1 + excess) - 1)) / (1 + excess))
    return _complex(where(is_near, near, logarithm - log(scale)), arctan2(y, x))


def _log1p(z: Expr) -> Expr:
    x, y = parts(z)
    return _log(_complex(x + 1, y))


def _power(z: Expr, w: Expr) -> Expr:
    """As in NumPy, a small whole exponent multiplies, so that such powers of whole numbers are exact."""
    x, y = parts(w)
    is_small = equal(y, 0) & equal(apply("rint", x), x) & (abs(x) < 100)
    count = cast(cast(where(is_small, abs(x), 0), INT32), UINT32)
    product = power_by_squaring(z, count, _multiply)
    # The loop multiplies by one, which would make NaN of an infinite part.
    for exponent, plain in enumerate((z, _multiply(z, z), _multiply(z, _multiply(z, z))), 1):
        product = where(equal(count, exponent), plain, product)
    made = where(is_small, where(x < 0, _reciprocal(product), product), _exp(_multiply(w, _log(z))))
    of_zero = where(x > 0, 0, constant(math.nan, x.dtype))
    is_zero = _equal(z, constant(0, z.dtype)) & ~(equal(x, 0) & equal(y, 0))
    return where(is_zero, _complex(of_zero, of_zero), made)


# Hyperbolic and circular functions


def _hyperbolic(real: Function, imaginary: Function, z: Expr) -> Expr:
    x, y = parts(z)
    return _complex(_times(real(x), cos(y)), _times(imaginary(x), sin(y)))


def _cos(z: Expr) -> Expr:
    x, y = parts(z)
    return _hyperbolic(cosh, sinh, _complex(-y, x))


def _tanh(z: Expr) -> Expr:
    x, y = parts(z)
    tangent, sine = trigonometry.tan(y), sinh(x)
    secant_squared = fma(tangent, tangent, 1)
    divisor = fma(secant_squared * sine, sine, 1)
    near = _complex(secant_squared * sqrt(fma(sine, sine, 1)) * sine / divisor, tangent / divisor)
    far = _complex(copysign(constant(1, x.dtype), x), _times(4 * tangent / secant_squared, exp(-2 * abs(x))))
    return _needing_an_angle(x, y, where(abs(x) > FORMATS[x.dtype].mantissa / 2, far, near))


def _size_part(z: Expr, sinh_of_it: Expr) -> Expr:
    """The part of an inverse function that grows with |z|, and is infinite if z is."""
    infinity = copysign(constant(math.inf, sinh_of_it.dtype), sinh_of_it)
    return where(_either_part(is_infinite, z), infinity, arcsinh(sinh_of_it))


def _arcsin(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    (a, b), (c, d) = parts(_sqrt(_complex(1 - x, -y))), parts(_sqrt(_complex(1 + x, y)))
    return _complex(arctan2(x, a * c - b * d), _size_part(z, a * d - b * c))


def _arccos(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    (a, b), (c, d) = parts(_sqrt(_complex(1 - x, -y))), parts(_sqrt(_complex(1 + x, y)))
    return _complex(2 * arctan2(a, c), _size_part(z, c * b - d * a))


def _arccosh(z: Expr) -> Expr:
    angle, size = parts(_arccos(z))
    return _complex(abs(size), copysign(angle, parts(z)[1]))


def _arctanh(z: Expr) -> Expr:
    x, y = _finite_parts(z)
    size = abs(x)
    distance = hypot(1 - size, y)
    ratio = 4 * (size / distance) / distance
    real = where(is_finite(ratio), 0.25 * log1p(ratio), 0.5 * (LN2 - log(distance)))
    angle = where(distance > 2.0**40, math.pi, arctan2(2 * y, fma(-y, y, (1 - size) * (1 + size))))
    return _complex(copysign(real, x), where(is_nan(parts(z)[1]), math.nan, copysign(0.5 * angle, y)))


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
    "less": partial(_ordered, "less", "less"),
    "less_equal": partial(_ordered, "less", "less_equal"),
    "greater": partial(_ordered, "greater", "greater"),
    "greater_equal": partial(_ordered, "greater", "greater_equal"),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, LN2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), 1 / LN2),
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "log1p": _log1p,
    "power": _power,
    "float_power": _power,
    "sinh": partial(_hyperbolic, sinh, cosh),
    "cosh": partial(_hyperbolic, cosh, sinh),
    "tanh": _tanh,
    "sin": partial(_turned, partial(_hyperbolic, sinh, cosh)),
    "cos": _cos,
    "tan": partial(_turned, _tanh),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": partial(_turned, _arctanh),
    "arcsinh": partial(_turned, _arcsin),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
