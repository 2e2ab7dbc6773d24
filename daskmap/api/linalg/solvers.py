"""Solutions, inverses, determinants and ranks, each from a factorisation on one device."""

from typing import NamedTuple

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.linalg.factorisations import svd, svdvals
from daskmap.api.linalg.lapack import call_lapack, view_of_matrices
from daskmap.api.numpy.dtypes import finfo
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.program.box import Shape


class SlogdetResult(NamedTuple):
    """The results of `slogdet`. The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


@implements(np.linalg.solve)
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """Solve `a @ x == b` for `x`, on one device, as `numpy.linalg.solve` does.

    A singular matrix raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A square matrix, or a stack of them.
    b : Tensor or array_like, shape (m,) or (..., m, k)
        The right-hand sides.

    Returns
    -------
    Tensor
        The solutions, of shape (..., m) or (..., m, k).

    Examples
    --------
    >>> dm.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).compute()
    array([2., 3.])
    """
    left = view_of_matrices("solve", a, must_be_square=True)
    right = view_of(b)
    core_shape = right.shape[-2:]
    if core_shape[:1] != left.shape[-1:]:
        raise ValueError(
            f"solve: a has shape {left.shape}, so b needs {left.shape[-1]} rows, but has shape {right.shape}"
        )
    stack_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return call_lapack("solve", [left, right], [(*stack_shape, *core_shape)])[0]


@implements(np.linalg.inv)
def inv(a: TensorLike) -> Tensor:
    """Invert a matrix, on one device, as `numpy.linalg.inv` does.

    A singular matrix raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A square matrix, or a stack of them.

    Returns
    -------
    Tensor
        The inverses, in the shape of `a`.

    Examples
    --------
    >>> dm.linalg.inv([[1.0, 2.0], [0.0, 1.0]]).compute()
    array([[ 1., -2.],
           [ 0.,  1.]])
    """
    view = view_of_matrices("inv", a, must_be_square=True)
    return call_lapack("inv", [view], [view.shape])[0]


@implements(np.linalg.det)
def det(a: TensorLike) -> Tensor:
    """Return the determinant of each square matrix of `a`, found on one device, as `numpy.linalg.det` does.

    Examples
    --------
    >>> dm.linalg.det([[1.0, 5.0], [0.0, 2.0]]).compute()
    np.float64(2.0)
    """
    view = view_of_matrices("det", a, must_be_square=True)
    return call_lapack("det", [view], [view.shape[:-2]])[0]


@implements(np.linalg.slogdet)
def slogdet(a: TensorLike) -> SlogdetResult:
    """Return the sign and the logarithm of the determinant of each square matrix of `a`, which cannot overflow.

    Examples
    --------
    >>> dm.compute(*dm.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]]))
    (np.float64(-1.0), np.float64(0.0))
    """
    view = view_of_matrices("slogdet", a, must_be_square=True)
    return SlogdetResult(*call_lapack("slogdet", [view], [view.shape[:-2]] * 2))


@implements(np.linalg.pinv)
def pinv(a: TensorLike, rcond: TensorLike = None, hermitian: bool = False, *, rtol: TensorLike = None) -> Tensor:
    """Return the pseudo-inverse of a matrix, from its SVD, as `numpy.linalg.pinv` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    rcond, rtol : float or array_like, optional
        Two names for one tolerance: singular values up to this share of the largest count as 0. By default it is
        `max(m, n)` times the dtype's precision, as the array API has it.
    hermitian : bool, default False
        A promise that `a` is Hermitian. It has no effect.

    Returns
    -------
    Tensor, shape (..., n, m)

    Examples
    --------
    >>> dm.linalg.pinv([[2.0, 0.0, 0.0], [0.0, 0.0, 0.0]]).compute()
    array([[0.5, 0. ],
           [0. , 0. ],
           [0. , 0. ]])
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv takes rcond or rtol, but not both")
    view = view_of_matrices("pinv", a)
    left, values, right = svd(Tensor(view), full_matrices=False)
    is_kept = values > _threshold(values, view.shape, rtol if rcond is None else rcond)
    reciprocals = where(is_kept, 1 / values, 0)
    return (right.mT.conj() * reciprocals[..., None, :]) @ left.mT.conj()


@implements(np.linalg.matrix_rank)
def matrix_rank(A: TensorLike, tol: TensorLike = None, hermitian: bool = False, *, rtol: TensorLike = None) -> Tensor:
    """Count the singular values of a matrix that are above a tolerance, as `numpy.linalg.matrix_rank` does.

    Parameters
    ----------
    A : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    tol, rtol : float or array_like, optional
        The tolerance, either by itself or as a share of the largest singular value. By default that share is
        `max(m, n)` times the dtype's precision.
    hermitian : bool, default False
        A promise that `A` is Hermitian. It has no effect.

    Returns
    -------
    Tensor of int

    Examples
    --------
    >>> dm.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]).compute()
    np.int64(1)
    """
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but not both")
    tensor = asarray(A)
    if tensor.ndim < 2:
        return tensor.any().astype(int)
    values = svdvals(tensor)
    threshold = _threshold(values, tensor.shape, rtol) if tol is None else asarray(tol)[..., None]
    return (values > threshold).sum(-1)


def _threshold(singular_values: Tensor, shape: Shape, share: TensorLike) -> Tensor:
    """Return a share of each matrix's largest singular value, with a last axis to broadcast along."""
    largest = singular_values[..., :1]
    if share is None:
        return largest * (max(shape[-2:]) * finfo(singular_values).eps)
    return largest * asarray(share)[..., None]
