"""The products, diagonals and powers of `numpy.linalg`, which take the last two axes as the matrix."""

import itertools
import operator
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.linalg.recipes import view_of_matrices
from daskmap.api.linalg.solvers import inv
from daskmap.api.numpy import products
from daskmap.api.numpy.axes import broadcast_to
from daskmap.api.numpy.grids import eye
from daskmap.api.tensor import Tensor, TensorLike

implements(np.linalg.matmul)(products.matmul)
implements(np.linalg.tensordot)(products.tensordot)


@implements(np.linalg.cross)
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the vectors of three elements along an `axis` of `x1` and `x2`, which broadcast.

    Examples
    --------
    >>> dm.linalg.cross([1, 0, 0], [0, 1, 0]).compute()
    array([0, 0, 1])
    """
    return products.cross(x1, x2, axis=axis)


@implements(np.linalg.outer)
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Multiply each element of the vector `x1` by each of the vector `x2`.

    Examples
    --------
    >>> dm.linalg.outer([1, 2], [1, 10]).compute()
    array([[ 1, 10],
           [ 2, 20]])
    """
    left = asarray(x1)
    right = asarray(x2)
    if left.ndim != 1 or right.ndim != 1:
        raise ValueError(f"linalg.outer takes vectors, and these have shapes {left.shape} and {right.shape}")
    return products.outer(left, right)


@implements(np.linalg.diagonal)
def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Return a diagonal of each matrix in the last two axes of `x`. It lies `offset` above the main one.

    Examples
    --------
    >>> dm.linalg.diagonal(dm.ones((5, 3, 3)), offset=1).shape
    (5, 2)
    """
    return products.diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Sum a diagonal of each matrix in the last two axes of `x`. `offset` and `dtype` are as for `daskmap.trace`.

    Examples
    --------
    >>> dm.linalg.trace(dm.ones((2, 3, 3))).compute()
    array([3., 3.])
    """
    return products.trace(x, offset, -2, -1, dtype)


@implements(np.linalg.matrix_power)
def matrix_power(a: TensorLike, n: int) -> Tensor:
    """Raise each square matrix of `a` to the integer power `n`, by repeated squaring.

    If `n` is negative, the inverse is made first.

    Examples
    --------
    >>> dm.linalg.matrix_power([[1, 1], [1, 0]], 10).compute()
    array([[89, 55],
           [55, 34]])
    """
    view = view_of_matrices("matrix_power", a, must_be_square=True)
    base = a if isinstance(a, Tensor) and a.symmetry else Tensor(view)
    exponent = operator.index(n)
    if exponent == 0:
        return broadcast_to(eye(base.shape[-1], dtype=base.dtype), base.shape)
    if exponent < 0:
        base = inv(base)
    power = base
    for bit in f"{abs(exponent):b}"[1:]:
        power = power @ power
        if bit == "1":
            power = power @ base
    return power


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Iterable[TensorLike]) -> Tensor:
    """Multiply two or more `arrays`, in the order that the plan finds fastest. Only the outer ones may be vectors.

    Examples
    --------
    >>> dm.linalg.multi_dot([[1, 1], dm.ones((2, 3)), [1, 2, 3]]).compute()
    np.float64(12.0)
    """
    factors = list(map(asarray, arrays))
    if len(factors) < 2:
        raise ValueError("multi_dot takes at least two arrays")
    if len(factors) == 2:
        return products.dot(factors[0], factors[1])
    first, *inner, last = factors
    if {first.ndim, last.ndim} - {1, 2} or any(each.ndim != 2 for each in inner):
        shapes = ", ".join(str(each.shape) for each in factors)
        raise np.linalg.LinAlgError(f"multi_dot takes matrices, and vectors only at the ends, not shapes {shapes}")
    for left, right in itertools.pairwise(factors):
        if left.shape[-1] != right.shape[0]:
            raise ValueError(f"multi_dot: shapes {left.shape} and {right.shape} cannot be multiplied")
    count = len(factors)
    labels = [[number, number + 1] for number in range(count)]
    labels[0] = labels[0][-first.ndim :]
    labels[-1] = labels[-1][: last.ndim]
    output = [*labels[0][:-1], *labels[-1][1:]]
    return products.einsum(*itertools.chain.from_iterable(zip(factors, labels, strict=True)), output)
