"""The Tensor Processing Primitives that NumPy lacks: activations, their slopes, dropout's numbers and quantisation."""

import math

import numpy as np

from daskmap.kernels.codegen.functions.basics import (
    UINT16,
    UINT32,
    Formulas,
    at_least,
    at_most,
    fma,
    is_nan,
    polynomial,
    with_sign_of,
)
from daskmap.kernels.codegen.functions.casts import join_halves
from daskmap.kernels.codegen.functions.exponentials import exp, moderate_expm1
from daskmap.program.expr import FLOAT32, FLOAT64, Expr, apply, cast, constant, view, where

_NORMAL_END = {FLOAT32: 15, FLOAT64: 39}
"""Where Φ(−a) underflows."""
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
"""(a + 4) exp(a²/2) Φ(−a) in powers of (a − 4) / (a + 4), after Shepherd and Laframboise (1981).

It is `mpmath.chebyfit`'s, for a from 0 to `_NORMAL_END`.
"""


def _sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return where(x > 0, 1, small) / (1 + small)


def _sigmoid_slope(x: Expr) -> Expr:
    small = exp(-abs(x))
    return small / fma(small, small + 2, 1)


def _normal(x: Expr) -> tuple[Expr, Expr, Expr]:
    """a = |x|, exp(−a²/2), and Φ(−a) over that."""
    a = at_most(abs(x), _NORMAL_END[x.dtype])
    square, inverse = a * a, 1 / (a + 4)
    bell = exp(-0.5 * square)
    bell = fma(bell, -0.5 * fma(a, a, -square), bell)  # The exponent would magnify the square's rounding.
    return a, bell, polynomial(fma(2 * a, inverse, -1), _NORMAL_TAIL[x.dtype]) * inverse


def _gelu(x: Expr) -> Expr:
    a, bell, ratio = _normal(x)
    return with_sign_of(x, abs(fma(-a * ratio, bell, at_least(x, 0))))


def _gelu_slope(x: Expr) -> Expr:
    a, bell, ratio = _normal(x)
    left = fma(a, -1 / math.sqrt(2 * math.pi), ratio) * bell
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
    return cast(where(is_nan(x), 0, at_least(at_most(apply("rint", x), 127), -128)), np.dtype(np.int8))


FORMULAS: Formulas = {
    "zero": lambda x: constant(0, x.dtype),
    "sigmoid": _sigmoid,
    "gelu": _gelu,
    "elu": lambda x, alpha: where(x >= 0, x, alpha * moderate_expm1(at_least(x, -50))),
    "sigmoid_slope": _sigmoid_slope,
    "gelu_slope": _gelu_slope,
    "uniform": _uniform,
    "quantize": _quantize,
    "join": join_halves,
    "high_half": lambda x: cast(view(x, UINT32) >> 16, UINT16),
    "low_half": lambda x: cast(view(x, UINT32), UINT16),
}
