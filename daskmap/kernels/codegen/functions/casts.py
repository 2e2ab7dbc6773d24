"""Conversions that take more than one instruction."""

from daskmap.kernels.codegen.functions.basics import INT32, INT64, UINT16, UINT32, UINT64, differ, is_nan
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


def join_halves(high: Expr, *low: Expr) -> Expr:
    """The float32 with these halves."""
    bits = cast(view(high, UINT16), UINT32) << 16
    return view(bits | cast(low[0], UINT32) if low else bits, FLOAT32)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float32 that rounds to fewer bits just as x itself would."""
    if x.dtype.itemsize < 4 or x.dtype == FLOAT32:
        return cast(x, FLOAT32)
    exact = cast(x, FLOAT64)
    near = cast(cast(exact, FLOAT32), FLOAT64)
    bits = view(cast(exact, FLOAT32), UINT32)
    return view(where(abs(near) > abs(exact), (bits - 1) | 1, where(abs(near) < abs(exact), bits | 1, bits)), FLOAT32)


def _rounded_to_bfloat16(x: Expr) -> Expr:
    """To the nearest, and on a tie to the even one. Rounding could make a NaN infinite."""
    bits = view(x, UINT32)
    return cast(where(is_nan(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, UINT16)


def _to_integer(x: Expr, dtype: DType) -> Expr:
    """Convert through a signed integer of 32 or 64 bits. Past that range the result is the processor's, as in NumPy."""
    if dtype == UINT64:
        is_high = x >= 2.0**63
        return cast(cast(where(is_high, x - 2.0**64, x), INT64), UINT64)
    return cast(cast(x, INT64 if dtype.itemsize == 8 or dtype == UINT32 else INT32), dtype)


def converted(x: Expr, dtype: DType) -> Expr:
    """In casts that devices have: among integers, float32 and float64, and between float16 and float32."""
    if x.dtype.kind == "c":
        real, imaginary = parts(x)
        if dtype.kind == "c":
            return complex_of(cast(real, part_dtype(dtype)), cast(imaginary, part_dtype(dtype)))
        return differ(real, 0) | differ(imaginary, 0) if dtype == BOOL else cast(real, dtype)
    if dtype.kind == "c":
        return complex_of(cast(x, part_dtype(dtype)), constant(0, part_dtype(dtype)))
    if is_bfloat16(x.dtype):
        return cast(join_halves(x), dtype)
    if x.dtype == FLOAT16:
        return cast(cast(x, FLOAT32), dtype)
    if is_bfloat16(dtype):
        return view(_rounded_to_bfloat16(_rounded_to_odd(x)), dtype)
    if dtype == FLOAT16:
        return cast(_rounded_to_odd(x), dtype)
    return _to_integer(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else cast(x, dtype)
