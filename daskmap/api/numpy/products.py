"""NumPy's contractions and other products, diagonals and traces."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import Casting, optional_dtype, refuse_out
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import expand_dims, moveaxis, prepend_axes, ravel
from daskmap.api.numpy.joining import concatenate, stack
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import Expression, contract_operands, operand_of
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
    """Contract tensors by Einstein's summation convention, as `numpy.einsum` does, with any number of indices.

    Parameters
    ----------
    *operands
        Subscripts such as "ik,kj->ij" and then the tensors; or each tensor followed by a list of integers, and perhaps
        the result's list last. Subscripts may use opt_einsum's symbols. One tensor may be sparse.
    out : None
        Only None is taken, since the result is lazy.
    dtype : dtype, optional
        The type of the result. By default, the common type of the tensors.
    order : str, optional
        It has no effect, since a lazy result has no order in memory.
    casting : {"no", "equiv", "safe", "same_kind", "unsafe"}, default "safe"
        Which conversions to `dtype` are allowed.
    optimize : bool, str, list or optimiser, default True
        By default the mapper picks among the best few contraction orders. This may instead be a path or an optimiser of
        NumPy's or opt_einsum's. With a sparse operand it has no effect.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> a = dm.asarray([[1, 2], [3, 4]])
    >>> dm.einsum("ij,jk,k->i", a, a, [1, 0]).compute()
    array([ 7, 15])
    >>> dm.einsum(a, [0, 0]).compute()
    np.int64(5)
    """
    refuse_out(out, "einsum")
    network, tensors = _parse_einsum(operands)
    target = optional_dtype(dtype)
    if target is None:
        target = np.result_type(*(tensor.dtype for tensor in tensors))
    for position, tensor in enumerate(tensors):
        if not np.can_cast(tensor.dtype, target, casting):
            raise TypeError(
                f"einsum: operand {position} cannot be cast from {tensor.dtype} to {target} under {casting=}"
            )
    return contract_operands(network, tensors, target, optimize)


@implements(np.einsum_path)
def einsum_path(*operands: Any, **keywords: Any) -> Any:
    """Return NumPy's contraction path for an einsum, which depends only on shapes."""
    stand_ins = [np.broadcast_to(0.0, each.shape) if isinstance(each, Tensor) else each for each in operands]
    return np.einsum_path(*stand_ins, **keywords)


def _parse_einsum(arguments: tuple[Any, ...]) -> tuple[subscripts.Network, list[Expression]]:
    """Return the network and the operands of a call of `einsum`, in either of its forms."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    if isinstance(arguments[0], str):
        operands = [operand_of(each) for each in arguments[1:]]
        shapes = tuple(operand.shape for operand in operands)
        return subscripts.parse(arguments[0], shapes), operands
    operands = [operand_of(each) for each in arguments[:-1:2]]
    terms = arguments[1::2]
    output = arguments[-1] if len(arguments) % 2 else None
    return subscripts.parse_lists(terms, output, [operand.shape for operand in operands]), operands


@implements(np.tensordot)
def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """Sum the products of two tensors over pairs of axes, as `numpy.tensordot` does.

    Parameters
    ----------
    a, b : Tensor or array_like
        The tensors. One may be sparse.
    axes : int or pair of sequences of int, default 2
        The axes of `a` and those of `b` to sum over. A number n means the last n of `a` and the first n of `b`.

    Returns
    -------
    Tensor
        It has the other axes of `a`, and then those of `b`.

    Examples
    --------
    >>> dm.tensordot(dm.ones((2, 3, 4)), dm.ones((4, 3)), axes=([1, 2], [1, 0])).compute()
    array([12., 12.])
    """
    left = operand_of(a)
    right = operand_of(b)
    return contract_operands(tensordot_network(left.shape, right.shape, axes), [left, right])


@implements(np.matmul)
def matmul(a: TensorLike, b: TensorLike, /, out: None = None) -> Tensor:
    """Return the matrix product `a @ b`, as `numpy.matmul` does.

    Parameters
    ----------
    a, b : Tensor or array_like
        Vectors, matrices, or stacks of matrices whose leading axes broadcast. One may be sparse.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.matmul([[1, 2], [3, 4]], [1, 10]).compute()
    array([21, 43])
    >>> dm.matmul(dm.ones((5, 2, 3)), dm.ones((3, 4))).shape
    (5, 2, 4)
    """
    refuse_out(out, "matmul")
    left = operand_of(a)
    right = operand_of(b)
    return contract_operands(matmul_network(left.shape, right.shape), [left, right])


@implements(np.diagonal)
def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a diagonal of a matrix, or of each matrix in a tensor, as `numpy.diagonal` does.

    Parameters
    ----------
    a : Tensor or array_like
        A tensor of two axes or more.
    offset : int, default 0
        How far the diagonal lies above the main one, or below it if negative.
    axis1, axis2 : int, default 0 and 1
        The axes of the rows and of the columns.

    Returns
    -------
    Tensor
        It has the other axes of `a`, and then the diagonal.

    Examples
    --------
    >>> dm.diagonal([[1, 2, 3], [4, 5, 6]], offset=1).compute()
    array([2, 6])
    """
    tensor = asarray(a)
    if tensor.ndim < 2:
        raise ValueError(f"a diagonal needs two axes, and the tensor has shape {tensor.shape}")
    matrices = moveaxis(tensor, (axis1, axis2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    top = max(-operator.index(offset), 0)
    left = max(offset, 0)
    length = max(min(rows - top, columns - left), 0)
    if (rows, columns) != (length, length):
        matrices = matrices[..., top : top + length, left : left + length]
    return einsum("...ii->...i", matrices)


@implements(np.diag)
def diag(v: TensorLike, k: int = 0) -> Tensor:
    """Return diagonal `k` of a matrix, or the matrix that has a vector as that diagonal."""
    v = asarray(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        return np.diag(np.empty([0] * v.ndim))  # type: ignore[return-value]  # Raises NumPy's own error.
    positions = asarray(np.arange(len(v) + abs(k)))
    zeros = np.zeros(abs(k), v.dtype)
    by_column = v
    if k:
        by_column = concatenate([zeros, v] if k > 0 else [v, zeros])
    is_on_diagonal = positions[:, None] + k == positions
    return where(is_on_diagonal, by_column, v.dtype.type(0))


@implements(np.trace)
def trace(
    a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: None = None
) -> Tensor:
    """Sum a diagonal of a matrix, or of each matrix in a tensor, as `numpy.trace` does.

    Parameters
    ----------
    a : Tensor or array_like
        A tensor of two axes or more.
    offset : int, default 0
        How far the diagonal lies above the main one, or below it if negative.
    axis1, axis2 : int, default 0 and 1
        The axes of the rows and of the columns.
    dtype : dtype, optional
        The type of the sum, as for `sum`.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It has the other axes of `a`.

    Examples
    --------
    >>> dm.trace([[1, 2], [3, 4]]).compute()
    np.int64(5)
    """
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.outer)
def outer(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    """Multiply each element of one vector by each of another, as `numpy.outer` does.

    Parameters
    ----------
    a, b : Tensor or array_like
        The vectors. Tensors of more axes are flattened.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        A matrix of shape `(a.size, b.size)`.

    Examples
    --------
    >>> dm.outer([1, 2], [1, 10, 100]).compute()
    array([[  1,  10, 100],
           [  2,  20, 200]])
    """
    refuse_out(out, "outer")
    return ravel(a)[:, None] * ravel(b)


@implements(np.dot)
def dot(a: TensorLike, b: TensorLike, out: None = None) -> Tensor:
    """Contract the last axis of `a` with the last but one of `b`, or with its only one."""
    refuse_out(out, "dot")
    left = asarray(a)
    right = asarray(b)
    if not left.ndim or not right.ndim:
        return left * right
    return tensordot(left, right, (-1, max(right.ndim - 2, 0)))


@implements(np.inner)
def inner(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Contract the last axes of the two tensors."""
    left = asarray(a)
    right = asarray(b)
    if not left.ndim or not right.ndim:
        return left * right
    return tensordot(left, right, (-1, -1))


@implements(np.vdot)
def vdot(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the dot product of the flattened tensors, with the first conjugated."""
    left = asarray(a).conj()
    right = asarray(b)
    if left.shape == right.shape:
        return tensordot(left, right, left.ndim)
    return dot(ravel(left), ravel(right))


@implements(np.kron)
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the Kronecker product: interleave the axes of the two tensors, multiply, and merge each pair of axes."""
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = prepend_axes(ndim, [a, b])
    even_axes = range(0, 2 * ndim, 2)
    odd_axes = range(1, 2 * ndim, 2)
    product = expand_dims(left, odd_axes) * expand_dims(right, even_axes)
    return product.reshape(list(map(operator.mul, left.shape, right.shape)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot product of each pair of vectors, with the first conjugated, as `numpy.vecdot` does.

    Parameters
    ----------
    x1, x2 : Tensor or array_like
        The vectors. Their other axes broadcast.
    axis : int, default -1
        The axis of the vectors, which must have one extent in both.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.vecdot([[1, 2], [3, 4]], [1, 10]).compute()
    array([21, 43])
    """
    left = moveaxis(asarray(x1), axis, -1)
    right = moveaxis(asarray(x2), axis, -1)
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"vecdot: the vectors of x1 have {left.shape[-1]} elements, and those of x2 {right.shape[-1]}")
    return einsum("...i,...i->...", left.conj(), right)


@implements(np.cross)
def cross(
    a: TensorLike, b: TensorLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """Return the cross product of each pair of vectors of three elements."""
    if axis is not None:
        axisa = axisb = axisc = axis
    left = moveaxis(asarray(a), axisa, 0)
    right = moveaxis(asarray(b), axisb, 0)
    if len(left) != 3 or len(right) != 3:
        raise ValueError(f"cross takes vectors of 3 elements, and these have {len(left)} and {len(right)}")
    components = [left[i] * right[j] - left[j] * right[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(components, axisc)
