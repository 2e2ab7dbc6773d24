"""Conversions that take more than one instruction."""

from daskmap.kernels.codegen.functions.basics import INT32, INT64, UINT16, UINT32, UINT64, is_nan, not_equal
from daskmap.program.expr import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Expr,
    cast,
    complex_of,
    constant,
    is_bfloat16,
    part_dtype,
    parts,
    view,
    where,
)
from daskmap.program.op import DType

_QUIET_NAN_BIT = 0x400000
"""The highest bit of a float32's mantissa."""


def join_halves(high: Expr, low: Expr | None = None) -> Expr:
    """Return the float32 with these upper and lower 16 bits. The lower ones are zero by default."""
    bits = cast(view(high, UINT16), UINT32) << 16
    if low is not None:
        bits = bits | cast(low, UINT32)
    return view(bits, FLOAT32)


def _round_to_odd(x: Expr) -> Expr:
    """Return a float32 that rounds to fewer bits just as x itself would.

    It is x rounded towards zero, with its last bit set if that was inexact.
    """
    if x.dtype.itemsize < 4 or x.dtype == FLOAT32:
        return cast(x, FLOAT32)
    exact = cast(x, FLOAT64)
    nearest = cast(exact, FLOAT32)
    bits = view(nearest, UINT32)
    rounded_size = abs(cast(nearest, FLOAT64))
    odd = where(rounded_size < abs(exact), bits | 1, bits)
    odd = where(rounded_size > abs(exact), (bits - 1) | 1, odd)
    return view(odd, FLOAT32)


def _round_to_bfloat16(x: Expr) -> Expr:
    """Return the bits of the bfloat16 that is nearest to a float32, and on a tie of the even one."""
    bits = view(x, UINT32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    # Rounding could make a NaN infinite, so it is made quiet instead.
    return cast(where(is_nan(x), bits | _QUIET_NAN_BIT, rounded) >> 16, UINT16)


def _to_integer(x: Expr, dtype: DType) -> Expr:
    """Convert through a signed integer of 32 or 64 bits. Past that range the result is the processor's, as in NumPy."""
    if dtype == UINT64:
        wrapped = where(x >= 2.0**63, x - 2.0**64, x)
        return cast(cast(wrapped, INT64), UINT64)
    signed = INT64 if dtype.itemsize == 8 or dtype == UINT32 else INT32
    return cast(cast(x, signed), dtype)


def expand_cast(x: Expr, dtype: DType) -> Expr:
    """Convert by the casts that devices have: among integers, float32 and float64, and between float16 and float32."""
    if x.dtype.kind == "c":
        real, imaginary = parts(x)
        if dtype.kind == "c":
            return complex_of(cast(real, part_dtype(dtype)), cast(imaginary, part_dtype(dtype)))
        if dtype == BOOL:
            return not_equal(real, 0) | not_equal(imaginary, 0)
        return cast(real, dtype)
    if dtype.kind == "c":
        return complex_of(cast(x, part_dtype(dtype)), constant(0, part_dtype(dtype)))
    if is_bfloat16(x.dtype):
        return cast(join_halves(x), dtype)
    if x.dtype == FLOAT16:
        return cast(cast(x, FLOAT32), dtype)
    if is_bfloat16(dtype):
        return view(_round_to_bfloat16(_round_to_odd(x)), dtype)
    if dtype == FLOAT16:
        return cast(_round_to_odd(x), dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _to_integer(x, dtype)
    return cast(x, dtype)
