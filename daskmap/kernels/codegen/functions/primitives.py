"""The Tensor Processing Primitives that NumPy lacks: activations, their slopes, dropout's numbers and quantisation."""

import math

import numpy as np

from daskmap.kernels.codegen.functions.basics import (
    UINT16,
    UINT32,
    Formulas,
    at_least,
    at_most,
    clamp,
    fma,
    is_nan,
    polynomial,
    with_sign_of,
)
from daskmap.kernels.codegen.functions.casts import join_halves
from daskmap.kernels.codegen.functions.exponentials import MODERATE, exp, moderate_expm1
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, apply, cast, constant, view, where

_GOLDEN_RATIO_BITS = 0x9E3779B9
"""2³² over the golden ratio. It keeps a seed of 0 from hashing to 0."""
_FLOAT32_ONE = 0x3F800000
"""The bits of 1.0."""

_NORMAL_END = {FLOAT32: 15, FLOAT64: 39}
"""The value of a at which Φ(−a), the tail of the normal distribution, underflows."""
_NORMAL_TAIL = {
    FLOAT32: (
        0.755285138596193, -0.6078965941450818, 0.38713668307040544, -0.18652330675776782, 0.06040618551429179,
        -0.007525402418208545, -0.003520972823986374, 0.0015668816877809047, 0.00018899651942026397,
        -0.0001255583856022561,
    ),
    FLOAT64: (
        0.7552851304157515, -0.6078966419718917, 0.38713740074221886, -0.18652185795969417, 0.06039657489069947,
        -0.007540188965593059, -0.0034796923622425332, 0.0016308184418903596, 0.00013334425401904912,
        -0.0002310948183193762, -1.9078665316613576e-06, 3.5144181157760973e-05, 7.150055959216099e-07,
        -5.918892731763236e-06, -6.25132104047868e-07, 1.0198048518135172e-06, 2.6368248576407624e-07,
        -1.5426320536771075e-07, -7.63808205349045e-08, 1.457859334703646e-08, 1.392402399350171e-08,
        7.26954547902669e-11, -9.653425420228504e-10,
    ),
}  # fmt: skip
"""The coefficients of (a + 4) exp(a²/2) Φ(−a) in powers of (a − 4) / (a + 4), after Shepherd and Laframboise (1981).

`mpmath.chebyfit` fitted them, for a from 0 to `_NORMAL_END`.
"""


def _sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return where(x > 0, 1, small) / (1 + small)


def _sigmoid_slope(x: Expr) -> Expr:
    small = exp(-abs(x))
    return small / fma(small, small + 2, 1)


def _elu(x: Expr, alpha: Expr) -> Expr:
    return where(x >= 0, x, alpha * moderate_expm1(at_least(x, -MODERATE)))


def _normal_tail(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return a = |x|, the bell curve exp(−a²/2), and the ratio of Φ(−a) to the bell curve."""
    a = at_most(abs(x), _NORMAL_END[x.dtype])
    square = a * a
    bell = exp(-0.5 * square)
    bell = fma(bell, -0.5 * fma(a, a, -square), bell)  # The exponent would magnify the square's rounding.
    inverse = 1 / (a + 4)
    ratio = polynomial(fma(2 * a, inverse, -1), _NORMAL_TAIL[x.dtype]) * inverse
    return a, bell, ratio


def _gelu(x: Expr) -> Expr:
    """Return x Φ(x), which is max(x, 0) − |x| Φ(−|x|)."""
    a, bell, ratio = _normal_tail(x)
    return with_sign_of(x, abs(fma(-a * ratio, bell, at_least(x, 0))))


def _gelu_slope(x: Expr) -> Expr:
    a, bell, ratio = _normal_tail(x)
    slope_at_minus_a = fma(a, -1 / math.sqrt(2 * math.pi), ratio) * bell
    return where(x > 0, 1 - slope_at_minus_a, slope_at_minus_a)


def _mix(bits: Expr) -> Expr:
    """Apply MurmurHash3's finaliser, in which each bit of the input flips half of the output's."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _uniform(seed: Expr, row: Expr, column: Expr) -> Expr:
    """Return a number in [0, 1) that depends on these alone, so that a backward pass can draw it again."""
    key = _mix(cast(seed >> 32, UINT32) + _GOLDEN_RATIO_BITS)
    key = _mix(key ^ cast(seed, UINT32))
    bits = _mix(key + cast(row, UINT32))
    bits = _mix(bits ^ cast(column, UINT32))
    bits = _mix(bits + key)
    # The highest 23 bits become the mantissa of a float in [1, 2).
    return view((bits >> 9) | _FLOAT32_ONE, FLOAT32) - 1


def _quantize(x: Expr) -> Expr:
    """Return the nearest int8, and 0 for NaN."""
    nearest = clamp(apply("rint", x), -128, 127)
    return cast(where(is_nan(x), 0, nearest), np.dtype(np.int8))


FORMULAS: Formulas = {
    "zero": lambda x: constant(0, x.dtype),
    "sigmoid": _sigmoid,
    "gelu": _gelu,
    "elu": _elu,
    "sigmoid_slope": _sigmoid_slope,
    "gelu_slope": _gelu_slope,
    "uniform": _uniform,
    "quantize": _quantize,
    "join": join_halves,
    "high_half": lambda x: cast(view(x, UINT32) >> 16, UINT16),
    "low_half": lambda x: cast(view(x, UINT32), UINT16),
}
