"""NumPy's contractions and other products, diagonals and traces."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Casting, optional_dtype, refuse_out
from daskmap.api.creation import asarray
from daskmap.api.dispatch import implements
from daskmap.api.numpy.axes import at_least, expand_dims, moveaxis, ravel
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import contract, operand_of
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops import subscripts
from daskmap.ops.networks import matmul_network, tensordot_network


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: None = None,
    dtype: DTypeLike | None = None,
    order: str = "K",
    casting: Casting = "safe",
    optimize: Any = True,
) -> Tensor:
    """`numpy.einsum`, in either of its forms, with any number of indices.

    By default the mapper picks among the best few contraction orders. `optimize` may instead be a path or an
    optimiser of NumPy's or opt_einsum's. `order` has no effect: a lazy result has no order in memory.

    One operand may be sparse. `optimize` then has no effect either.
    """
    refuse_out(out, "einsum")
    if len(operands) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    if isinstance(operands[0], str):
        views = [operand_of(operand) for operand in operands[1:]]
        network = subscripts.parse(operands[0], tuple(view.shape for view in views))
    else:
        views = [operand_of(operand) for operand in operands[:-1:2]]
        output = operands[-1] if len(operands) % 2 else None
        network = subscripts.parse_lists(operands[1::2], output, [view.shape for view in views])
    target = optional_dtype(dtype)
    target = np.result_type(*(view.dtype for view in views)) if target is None else target
    for position, view in enumerate(views):
        if not np.can_cast(view.dtype, target, casting):
            raise TypeError(f"einsum: operand {position} cannot be cast from {view.dtype} to {target} under {casting=}")
    return contract(network, views, target, optimize)


@implements(np.tensordot)
def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """`numpy.tensordot`."""
    left, right = operand_of(a), operand_of(b)
    return contract(tensordot_network(left.shape, right.shape, axes), [left, right])


@implements(np.matmul)
def matmul(a: TensorLike, b: TensorLike, /, out: None = None) -> Tensor:
    """`numpy.matmul`."""
    refuse_out(out, "matmul")
    left, right = operand_of(a), operand_of(b)
    return contract(matmul_network(left.shape, right.shape), [left, right])


@implements(np.diagonal)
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


@implements(np.diag)
def diag(v: TensorLike, k: int = 0) -> Tensor:
    if v.ndim != 1:
        return diagonal(v, k) if v.ndim == 2 else np.diag(np.empty([0] * v.ndim))  # type: ignore[return-value]
    places, zeros = asarray(np.arange(len(v) + abs(k))), np.zeros(abs(k), v.dtype)
    padded = concatenate([zeros, v] if k > 0 else [v, zeros]) if k else v
    return where(places[:, None] + k == places, padded, v.dtype.type(0))


@implements(np.trace)
def trace(
    a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: None = None
) -> Tensor:
    """`numpy.trace`."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.outer)
def outer(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    """`numpy.outer`."""
    refuse_out(out, "outer")
    return ravel(a)[:, None] * ravel(b)


@implements(np.dot)
def dot(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    refuse_out(out, "dot")
    left, right = asarray(a), asarray(b)
    return tensordot(left, right, (-1, max(right.ndim - 2, 0))) if left.ndim and right.ndim else left * right


@implements(np.inner)
def inner(a: TensorLike, b: TensorLike, /) -> Tensor:
    left, right = asarray(a), asarray(b)
    return tensordot(left, right, (-1, -1)) if left.ndim and right.ndim else left * right


@implements(np.vdot)
def vdot(a: TensorLike, b: TensorLike, /) -> Tensor:
    left, right = asarray(a).conj(), asarray(b)
    return tensordot(left, right, left.ndim) if left.shape == right.shape else dot(ravel(left), ravel(right))


@implements(np.kron)
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    left, right = at_least(rank := max(np.ndim(a), np.ndim(b)), [a, b])
    product = expand_dims(left, range(1, 2 * rank, 2)) * expand_dims(right, range(0, 2 * rank, 2))
    return product.reshape(list(map(operator.mul, left.shape, right.shape)))
