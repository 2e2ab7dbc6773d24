"""The operations that no processor has, written in those that all have. So the CPU and the GPU give the same bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskmap.program.expr import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Expr,
    Term,
    apply,
    cast,
    constant,
    is_bfloat16,
    rewritten,
    view,
    where,
)
from daskmap.program.op import DType

UINT16, UINT32, UINT64 = map(np.dtype, ("u2", "u4", "u8"))


@dataclass(frozen=True, slots=True)
class _Format:
    bits: DType
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    """A head short enough that its product with any exponent is exact, and the rest."""
    exp_terms: int
    log_terms: int
    normal_tail: tuple[float, ...]
    """(a + 4) exp(a²/2) Φ(−a) in powers of (a − 4) / (a + 4), after Shepherd and Laframboise (1981).

    It is `mpmath.chebyfit`'s, for a from 0 to `normal_end`.
    """
    normal_end: float
    """Where Φ(−a) underflows."""


_FORMATS = {
    FLOAT32: _Format(
        UINT32, 23, 127, (0.693359375, -2.1219444005469057e-4), 7, 4,
        (
            0.755285138596193, -0.6078965941450818, 0.38713668307040544, -0.18652330675776782, 0.06040618551429179,
            -0.007525402418208545, -0.003520972823986374, 0.0015668816877809047, 0.00018899651942026397,
            -0.0001255583856022561,
        ),
        15,
    ),
    FLOAT64: _Format(
        UINT64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 13, 10,
        (
            0.7552851304157515, -0.6078966419718917, 0.38713740074221886, -0.18652185795969417, 0.06039657489069947,
            -0.007540188965593059, -0.0034796923622425332, 0.0016308184418903596, 0.00013334425401904912,
            -0.0002310948183193762, -1.9078665316613576e-06, 3.5144181157760973e-05, 7.150055959216099e-07,
            -5.918892731763236e-06, -6.25132104047868e-07, 1.0198048518135172e-06, 2.6368248576407624e-07,
            -1.5426320536771075e-07, -7.63808205349045e-08, 1.457859334703646e-08, 1.392402399350171e-08,
            7.26954547902669e-11, -9.653425420228504e-10,
        ),
        39,
    ),
}  # fmt: skip


def _fma(a: Term, b: Term, c: Term) -> Expr:
    return apply("multiply_add", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return reduce(lambda total, each: _fma(total, x, each), coefficients[-2::-1], constant(coefficients[-1], x.dtype))


def _is_nan(x: Expr) -> Expr:
    return apply("not_equal", x, x)


def _at_most(x: Expr, limit: float) -> Expr:
    return where(x > limit, limit, x)


def _at_least(x: Expr, limit: float) -> Expr:
    return where(x < limit, limit, x)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    bits = _FORMATS[x.dtype].bits
    return view(view(magnitude, bits) | (view(x, bits) & (1 << 8 * bits.itemsize - 1)), x.dtype)


def _reduced(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """For x = k ln 2 + r: an integer whose low bits are k + offset, and exp(r) − 1 by Taylor's series."""
    format_ = _FORMATS[x.dtype]
    rounder = 1.5 * 2**format_.mantissa + offset  # Adding it leaves no bits for a fraction.
    shifted = _fma(x, 1 / math.log(2), rounder)
    k, (head, tail) = shifted - rounder, format_.ln2
    r = _fma(k, -tail, _fma(k, -head, x))
    series = _polynomial(r, [1 / math.factorial(n) for n in range(2, format_.exp_terms + 1)])
    return view(shifted, format_.bits), _fma(r * r, series, r)


def _power_of_two(biased: Expr, dtype: DType) -> Expr:
    return view(biased << _FORMATS[dtype].mantissa, dtype)


def _exp(x: Expr) -> Expr:
    format_ = _FORMATS[x.dtype]
    limit = float(format_.bias)  # Beyond overflow and underflow, and within the reach of two factors.
    exponent, rest = _reduced(_at_least(_at_most(x, limit), -limit), 2 * format_.bias)
    first = _power_of_two(exponent >> 1, x.dtype)
    return _fma(rest, first, first) * _power_of_two(exponent - (exponent >> 1), x.dtype)


def _expm1(x: Expr) -> Expr:
    """For |x| up to 50."""
    exponent, rest = _reduced(x, _FORMATS[x.dtype].bias)
    scale = _power_of_two(exponent, x.dtype)
    return _fma(scale, rest, scale - 1)


def _log(x: Expr) -> Expr:
    """For x = 2ᵏ(1 + f) with 1 + f between √½ and √2, by the series of 2 atanh(f / (2 + f))."""
    format_, dtype = _FORMATS[x.dtype], x.dtype
    mantissa, (head, tail) = format_.mantissa, format_.ln2
    one, root, whole = (int(np.array(each, dtype).view(format_.bits)) for each in (1, math.sqrt(0.5), 2**mantissa))
    is_denormal = x < float(np.finfo(dtype).smallest_normal)
    bits = view(where(is_denormal, x * 2**mantissa, x), format_.bits) + (one - root)
    zero = where(is_denormal, constant(2**mantissa + format_.bias + mantissa, dtype), 2**mantissa + format_.bias)
    k = view((bits >> mantissa) | whole, dtype) - zero
    f = view((bits & (2**mantissa - 1)) + root, dtype) - 1
    s, half_square = f / (f + 2), 0.5 * f * f
    series = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(format_.log_terms)])
    finite = _fma(k, head, f - (half_square - _fma(s, half_square + series, k * tail)))
    unusual = where(x < 0, math.nan, where(x <= 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), finite, unusual)


def _tanh(x: Expr) -> Expr:
    grown = _expm1(2 * _at_most(abs(x), 20))
    return _with_sign_of(x, grown / (grown + 2))


def _sigmoid(x: Expr) -> Expr:
    small = _exp(-abs(x))
    return where(x > 0, 1, small) / (1 + small)


def _sigmoid_slope(x: Expr) -> Expr:
    small = _exp(-abs(x))
    return small / _fma(small, small + 2, 1)


def _normal(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a = |x|, exp(−a²/2), and Φ(−a) over that."""
    format_ = _FORMATS[x.dtype]
    a = _at_most(abs(x), format_.normal_end)
    square, inverse = a * a, 1 / (a + 4)
    bell = _exp(-0.5 * square)
    bell = _fma(bell, -0.5 * _fma(a, a, -square), bell)  # The exponent would magnify the square's rounding.
    return a, bell, _polynomial(_fma(2 * a, inverse, -1), format_.normal_tail) * inverse


def _gelu(x: Expr) -> Expr:
    a, bell, ratio = _normal(x)
    return _with_sign_of(x, abs(_fma(-a * ratio, bell, _at_least(x, 0))))


def _gelu_slope(x: Expr) -> Expr:
    a, bell, ratio = _normal(x)
    left = _fma(a, -1 / math.sqrt(2 * math.pi), ratio) * bell
    return where(x > 0, 1 - left, left)


def _mixed(bits: Expr) -> Expr:
    """MurmurHash3's finaliser, in which each bit of the input flips half of the output's."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _uniform(seed: Expr, row: Expr, column: Expr) -> Expr:
    """A number in [0, 1) that depends on these alone, so that a backward pass can draw it again."""
    key = _mixed(_mixed(cast(seed >> 32, UINT32) + 0x9E3779B9) ^ cast(seed, UINT32))
    bits = _mixed(_mixed(_mixed(key + cast(row, UINT32)) ^ cast(column, UINT32)) + key)
    return view((bits >> 9) | 0x3F800000, FLOAT32) - 1


def _quantize(x: Expr) -> Expr:
    return cast(where(_is_nan(x), 0, _at_least(_at_most(apply("rint", x), 127), -128)), np.dtype(np.int8))


def _join(high: Expr, *low: Expr) -> Expr:
    """The float32 with these halves."""
    bits = cast(view(high, UINT16), UINT32) << 16
    return view(bits | cast(low[0], UINT32) if low else bits, FLOAT32)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float32 that rounds to fewer bits just as x itself would."""
    if np.can_cast(x.dtype, FLOAT32):
        return cast(x, FLOAT32)
    exact = cast(x, FLOAT64)
    near, bits = cast(cast(exact, FLOAT32), FLOAT64), view(cast(exact, FLOAT32), UINT32)
    return view(where(abs(near) > abs(exact), (bits - 1) | 1, where(abs(near) < abs(exact), bits | 1, bits)), FLOAT32)


def _rounded_to_bfloat16(x: Expr) -> Expr:
    """To the nearest, and on a tie to the even one. Rounding could make a NaN infinite."""
    bits = view(x, UINT32)
    return cast(where(_is_nan(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, UINT16)


DERIVED: dict[str, Callable[..., Expr]] = {
    "positive": lambda x: x,
    "zero": lambda x: constant(0, x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "maximum": lambda a, b: where((a > b) | _is_nan(a), a, b),
    "minimum": lambda a, b: where((a < b) | _is_nan(a), a, b),
    "invert": lambda x: x ^ constant(1, BOOL),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "gelu": _gelu,
    "elu": lambda x, alpha: where(x >= 0, x, alpha * _expm1(_at_least(x, -50))),
    "sigmoid_slope": _sigmoid_slope,
    "gelu_slope": _gelu_slope,
    "uniform": _uniform,
    "quantize": _quantize,
    "join": _join,
    "high_half": lambda x: cast(view(x, UINT32) >> 16, UINT16),
    "low_half": lambda x: cast(view(x, UINT32), UINT16),
}


def _expand(node: Expr) -> Expr:
    if node.op in DERIVED:
        made = DERIVED[node.op](*node.args)
    elif node.op == "cast" and is_bfloat16(node.args[0].dtype):
        made = cast(_join(node.args[0]), node.dtype)
    elif node.op == "cast" and is_bfloat16(node.dtype):
        made = _rounded_to_bfloat16(_rounded_to_odd(node.args[0]))
    else:
        return node
    return view(made, node.dtype) if is_bfloat16(node.dtype) else made


def expanded(*roots: Expr) -> tuple[Expr, ...]:
    return rewritten(roots, {}, _expand)
