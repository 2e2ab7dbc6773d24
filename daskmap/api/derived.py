"""NumPy's functions that are a few of the basic ones. Most are reached only through NumPy, or as methods."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from daskmap.api.creation import asarray, full
from daskmap.api.functions import Casting, einsum, tensordot, where
from daskmap.api.tensor import Tensor, TensorLike, mapped, optional_dtype, refuse_out, view_of
from daskmap.ops import joining
from daskmap.ops.reduction import Axis, axes_of
from daskmap.program.expr import clipped

# Joining


def concatenate(
    arrays: Iterable[TensorLike],
    /,
    axis: int | None = 0,
    out: None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tensor:
    """`numpy.concatenate`."""
    refuse_out(out, "concatenate")
    if not (views := [view_of(ravel(each) if axis is None else each) for each in arrays]):
        raise ValueError("concatenate needs at least one tensor")
    target = np.concatenate([np.empty(0, view.dtype) for view in views], dtype=optional_dtype(dtype), casting=casting)
    return Tensor(joining.concatenate(views, normalize_axis_index(axis or 0, len(views[0].shape)), target.dtype))


def stack(arrays: Iterable[TensorLike], axis: int = 0, out: None = None, **keywords: Any) -> Tensor:
    """`numpy.stack`."""
    tensors = list(map(asarray, arrays))
    if len(shapes := dict.fromkeys(each.shape for each in tensors)) > 1:
        raise ValueError(f"stack: the tensors must have one shape, and have {', '.join(map(str, shapes))}")
    return concatenate([expand_dims(each, axis) for each in tensors], axis, out, **keywords)


def _at_least(rank: int, arrays: Iterable[TensorLike]) -> list[Tensor]:
    return [each[(None,) * (rank - each.ndim)] for each in map(asarray, arrays)]


def vstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    return concatenate(_at_least(2, tup), 0, **keywords)


def hstack(tup: Iterable[TensorLike], **keywords: Any) -> Tensor:
    tensors = _at_least(1, tup)
    return concatenate(tensors, int(tensors[0].ndim > 1), **keywords)


def pad(array: TensorLike, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    if mode != "constant" or not np.isscalar(constant_values):
        raise TypeError("a Tensor is padded only with one constant")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        before, after = (
            full((*array.shape[:axis], n, *array.shape[axis + 1 :]), constant_values, array.dtype) for n in widths
        )
        array = concatenate([before, array, after], axis) if any(widths) else array
    return array


# Axes


def take(a: TensorLike, indices: Any, axis: int | None = None) -> Tensor:
    tensor = ravel(a) if axis is None else a
    return tensor[(*[slice(None)] * normalize_axis_index(axis or 0, tensor.ndim), indices)]


def ravel(a: TensorLike, order: str = "C") -> Tensor:
    return asarray(a).reshape(-1, order=order)


def expand_dims(a: TensorLike, axis: int | Sequence[int]) -> Tensor:
    rank = (tensor := asarray(a)).ndim + np.size(axis)
    new = normalize_axis_tuple(axis, rank)
    return tensor[tuple(None if n in new else slice(None) for n in range(rank))]


def squeeze(a: TensorLike, axis: Axis = None) -> Tensor:
    return a.reshape(np.broadcast_to(0, a.shape).squeeze(axis).shape)


def moveaxis(a: TensorLike, source: Any, destination: Any) -> Tensor:
    return a.transpose(_numbered(np.moveaxis, a.ndim, source, destination))


def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    return a.transpose(_numbered(np.swapaxes, a.ndim, axis1, axis2))


def _numbered(rearranged: Callable[..., Any], rank: int, *arguments: Any) -> tuple[int, ...]:
    """Where NumPy's function puts the axes. It is shown an empty array whose extents are their numbers."""
    return rearranged(np.broadcast_to(0, range(rank)), *arguments).shape


def flip(m: TensorLike, axis: Axis = None) -> Tensor:
    axes = axes_of(m.ndim, axis)
    return m[tuple(slice(None, None, -1 if n in axes else 1) for n in range(m.ndim))]


def broadcast_to(array: TensorLike, shape: Any) -> Tensor:
    wanted = np.broadcast_to(np.broadcast_to(0, array.shape), shape).shape
    (tensor,) = _at_least(len(wanted), [array])
    missing = [extent if extent != own else 1 for extent, own in zip(wanted, tensor.shape, strict=True)]
    return tensor if tensor.shape == wanted else where(full(missing, True), tensor, tensor)


def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """`numpy.diagonal`."""
    if (tensor := asarray(a)).ndim < 2:
        raise ValueError(f"a diagonal needs two axes, and the tensor has shape {tensor.shape}")
    matrices = moveaxis(tensor, (axis1, axis2), (-2, -1))
    top, left = max(-operator.index(offset), 0), max(offset, 0)
    length = max(min(matrices.shape[-2] - top, matrices.shape[-1] - left), 0)
    if matrices.shape[-2:] != (length, length):
        matrices = matrices[..., top : top + length, left : left + length]
    return einsum("...ii->...i", matrices)


def diag(v: TensorLike, k: int = 0) -> Tensor:
    if v.ndim != 1:
        return diagonal(v, k) if v.ndim == 2 else np.diag(np.empty([0] * v.ndim))  # type: ignore[return-value]
    places, zeros = asarray(np.arange(len(v) + abs(k))), np.zeros(abs(k), v.dtype)
    padded = concatenate([zeros, v] if k > 0 else [v, zeros]) if k else v
    return where(places[:, None] + k == places, padded, v.dtype.type(0))


# Products


def trace(
    a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: None = None
) -> Tensor:
    """`numpy.trace`."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


def outer(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    """`numpy.outer`."""
    refuse_out(out, "outer")
    return ravel(a)[:, None] * ravel(b)


def dot(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    refuse_out(out, "dot")
    left, right = asarray(a), asarray(b)
    return tensordot(left, right, (-1, max(right.ndim - 2, 0))) if left.ndim and right.ndim else left * right


def inner(a: TensorLike, b: TensorLike, /) -> Tensor:
    left, right = asarray(a), asarray(b)
    return tensordot(left, right, (-1, -1)) if left.ndim and right.ndim else left * right


def vdot(a: TensorLike, b: TensorLike, /) -> Tensor:
    left, right = asarray(a).conj(), asarray(b)
    return tensordot(left, right, left.ndim) if left.shape == right.shape else dot(ravel(left), ravel(right))


def kron(a: TensorLike, b: TensorLike) -> Tensor:
    left, right = _at_least(rank := max(np.ndim(a), np.ndim(b)), [a, b])
    product = expand_dims(left, range(1, 2 * rank, 2)) * expand_dims(right, range(0, 2 * rank, 2))
    return product.reshape(list(map(operator.mul, left.shape, right.shape)))


# Elements


def clip(*arguments: Any, **keywords: Any) -> Tensor:
    return asarray(clipped(mapped, *arguments, **keywords))


def full_like(
    a: TensorLike,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    if np.isscalar(fill_value):
        return full(shape, fill_value, dtype)
    return broadcast_to(asarray(fill_value).astype(dtype), shape)


def round(a: TensorLike, decimals: int = 0) -> Tensor:
    if a.dtype.kind != "f":
        if a.dtype.kind == "c":
            return round(a.real, decimals) + 1j * round(a.imag, decimals)
        return a if decimals >= 0 else round(a.astype(float), decimals).astype(a.dtype)
    scale = 10.0 ** abs(decimals)
    return mapped("rint", a * scale) / scale if decimals >= 0 else mapped("rint", a / scale) * scale


def count_nonzero(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return (a != 0).sum(axis, keepdims=keepdims)


def isclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    # Python's numbers stay as they are, to promote weakly.
    operands: Any = (each if isinstance(each, int | float | complex) else asarray(each) * 1.0 for each in (a, b))
    left, right = operands
    is_near = (abs(left - right) <= atol + rtol * abs(right)) & mapped("isfinite", right) | (left == right)
    return is_near | (left != left) & (right != right) if equal_nan else is_near


def _without_nan(a: Tensor, filling: float) -> Tensor:
    return where(a != a, filling, a) if a.dtype.kind in "fc" else a


def nansum(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 0).sum(*arguments, **keywords)


def nanprod(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
    return _without_nan(a, 1).prod(*arguments, **keywords)


def nanmean(a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    kept = np.ones(1, a.dtype).mean(dtype=dtype).dtype
    return (nansum(a, axis, kept, keepdims=keepdims) / (a == a).sum(axis, keepdims=keepdims)).astype(kept)


def nanvar(
    a: TensorLike, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    total = where(a == a, abs(a - nanmean(a, axis, dtype, keepdims=True)) ** 2, 0).sum(axis, keepdims=keepdims)
    freedom = (a == a).sum(axis, keepdims=keepdims) - ddof
    return where(freedom > 0, total / freedom, math.nan).astype(total.dtype)


def nanstd(*arguments: Any, **keywords: Any) -> Tensor:
    return mapped("sqrt", nanvar(*arguments, **keywords))


def nanmax(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, -math.inf).max(axis, keepdims=keepdims), a, axis, keepdims)


def nanmin(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _unless_all_nan(_without_nan(a, math.inf).min(axis, keepdims=keepdims), a, axis, keepdims)


def _unless_all_nan(found: Tensor, a: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return where((a == a).any(axis, keepdims=keepdims), found, math.nan) if a.dtype.kind in "fc" else found
