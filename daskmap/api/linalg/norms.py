"""Norms. Those of elements are spread like any reduction, and those of singular values use the SVD."""

import math
from typing import Any

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.linalg.elements import frobenius_norm
from daskmap.api.linalg.factorisations import svd
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis, axes_of
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.expr import is_half, is_inexact


@implements(np.linalg.norm)
def norm(x: TensorLike, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Return the norms of vectors or of matrices, as `numpy.linalg.norm` does.

    The matrix norms 2, -2 and "nuc" come from the singular values. The others are reductions.

    Parameters
    ----------
    x : Tensor or array_like
        The vectors or matrices.
    ord : number, "fro" or "nuc", optional
        The order of the norm. By default, the root of the sum of squares.
    axis : int or pair of int, optional
        The axis of the vectors, or the two axes of the matrices. By default, all of `x`.
    keepdims : bool, default False
        Whether those axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.asarray([[3, 4], [-5, 12]])
    >>> dm.linalg.norm(x, axis=1).compute()
    array([ 5., 13.])
    >>> dm.linalg.norm(x, np.inf).compute()  # The largest sum of a row's magnitudes.
    np.float64(17.0)
    """
    tensor = asarray(x)
    if is_half(tensor.dtype):  # Its squares would overflow long before the norm does.
        return norm(tensor.astype(np.float32), ord, axis, keepdims).astype(tensor.dtype)
    if not is_inexact(tensor.dtype):
        tensor = tensor.astype(float)
    np.linalg.norm(np.ones([1] * tensor.ndim), ord, axis)  # Refuses the arguments that NumPy refuses.
    axes = axes_of(tensor.ndim, axis)
    if ord in (None, "fro", "f") or (ord == 2 and len(axes) == 1):
        norms = frobenius_norm(tensor, axes)
    elif len(axes) == 1:
        norms = _vector_norms(abs(tensor), ord, axes)
    else:
        norms = _matrix_norms(tensor, ord, axes)
    return norms.reshape(collapse_axes(tensor.shape, axes)) if keepdims else norms


@implements(np.linalg.vector_norm)
def vector_norm(x: TensorLike, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the norms of vectors, as `numpy.linalg.vector_norm` does.

    Parameters
    ----------
    x : Tensor or array_like
        The vectors.
    axis : int or tuple of int, optional
        The axes that together hold one vector. By default, all.
    keepdims : bool, default False
        Whether those axes stay, with an extent of 1.
    ord : number, default 2
        The order of the norm.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.linalg.vector_norm([[3, -4], [1, 2]], ord=1).compute()
    np.float64(10.0)
    """
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number, not {ord!r}")
    tensor = asarray(x)
    if is_half(tensor.dtype):
        return vector_norm(tensor.astype(np.float32), axis=axis, keepdims=keepdims, ord=ord).astype(tensor.dtype)
    axes = axes_of(tensor.ndim, axis)
    norms = _vector_norms(abs(tensor if is_inexact(tensor.dtype) else tensor.astype(float)), ord, axes)
    return norms.reshape(collapse_axes(tensor.shape, axes)) if keepdims else norms


@implements(np.linalg.matrix_norm)
def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """Return the norm of each matrix in the last two axes of `x`. `keepdims` and `ord` are as for `norm`.

    Examples
    --------
    >>> dm.linalg.matrix_norm([[[3, 0], [0, 4]], [[1, 0], [0, 0]]]).compute()
    array([5., 1.])
    """
    return norm(x, ord, (-2, -1), keepdims)


def _vector_norms(magnitudes: Tensor, order: float, axes: Shape) -> Tensor:
    if order == math.inf:
        return _max_or_zero(magnitudes, axes)
    if order == -math.inf:
        return magnitudes.min(axes)
    if order == 0:
        return (magnitudes != 0).sum(axes, magnitudes.dtype)
    if order == 1:
        return magnitudes.sum(axes)
    power = float(order)
    return (magnitudes**power).sum(axes) ** (1 / power)


def _matrix_norms(tensor: Tensor, order: Any, axes: Shape) -> Tensor:
    """Return the sum, the largest or the least of each matrix's singular values, column sums or row sums."""
    stack_axes = [axis for axis in range(tensor.ndim) if axis not in axes]
    matrices = tensor.transpose(*stack_axes, *axes)
    if order in (2, -2, "nuc"):
        terms = svd(matrices, compute_uv=False)
    else:
        summed_axis = -2 if abs(order) == 1 else -1
        terms = abs(matrices).sum(summed_axis)
    if order == "nuc":
        return terms.sum(-1)
    return _max_or_zero(terms, (-1,)) if order > 0 else terms.min(-1)


def _max_or_zero(magnitudes: Tensor, axes: Shape) -> Tensor:
    """Return the maximum along the axes. If they are empty, which `max` refuses, the norm is 0."""
    is_empty = any(magnitudes.shape[axis] == 0 for axis in axes)
    return magnitudes.sum(axes) if is_empty else magnitudes.max(axes)
