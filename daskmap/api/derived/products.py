"""NumPy's diagonals, traces and products."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import asarray
from daskmap.api.derived.axes import at_least, expand_dims, moveaxis, ravel
from daskmap.api.derived.joining import concatenate
from daskmap.api.functions import einsum, tensordot, where
from daskmap.api.tensor import Tensor, TensorLike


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
    left, right = at_least(rank := max(np.ndim(a), np.ndim(b)), [a, b])
    product = expand_dims(left, range(1, 2 * rank, 2)) * expand_dims(right, range(0, 2 * rank, 2))
    return product.reshape(list(map(operator.mul, left.shape, right.shape)))
