"""Least squares, pseudo-inverses, ranks and condition numbers, which all follow from the singular values."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from daskmap.api.data_shapes import compute_for_shape, has_data
from daskmap.api.dispatch import implements
from daskmap.api.handles import Handle
from daskmap.api.inputs import asarray
from daskmap.api.linalg.factorisations import svd, svdvals
from daskmap.api.linalg.norms import norm
from daskmap.api.linalg.orthogonal_forms import triangle_forms
from daskmap.api.linalg.recipes import factorise, view_of_matrices
from daskmap.api.linalg.solvers import inv, slogdet
from daskmap.api.numpy.dtypes import finfo
from daskmap.api.numpy.grids import eye
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64

_FEW_SIDES = 32
"""So many right-hand sides are factored along with any matrix, and more only with one that has as many columns."""


class LstsqResult(NamedTuple):
    """The results of `lstsq`: the solution, the sums of its squared residuals, the rank, and the singular values."""

    x: Tensor
    residuals: Tensor
    rank: Tensor
    s: Tensor


class _Deferred(Tensor):
    """A Tensor whose shape depends on data. It is found when the Tensor is first used, so most programs never pay."""

    __slots__ = ()

    @classmethod
    def of(cls, make: Callable[[], Tensor]) -> Tensor:
        deferred = cls.__new__(cls)
        Handle.__init__(deferred)
        vars(deferred)["_make"] = make
        return deferred

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "_view":
                Tensor.__init__(self, view_of(vars(self)["_make"]()))
                del vars(self)["_make"]
                return self._view
            return super().__getattr__(name)


@implements(np.linalg.lstsq)
def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> LstsqResult:
    """Return the shortest `x` that minimises the norm of `a @ x - b`, as `numpy.linalg.lstsq` does.

    A tall matrix is read once, and may stream from storage. The arithmetic is in double precision.

    Parameters
    ----------
    a : Tensor or array_like, shape (m, n)
        The matrix, of any rank.
    b : Tensor or array_like, shape (m,) or (m, k)
        The right-hand sides.
    rcond : float, optional
        Singular values up to this share of the largest count as 0. By default it is `max(m, n)` times the precision.

    Returns
    -------
    x : Tensor, shape (n,) or (n, k)
    residuals : Tensor, shape (1,), (k,) or (0,)
        The squared norm of each column of `a @ x - b`. It is empty unless `m > n` and the rank is `n`. So if `m > n`,
        its first use computes the rank. Under `jit`, in a loop and for symbols, it is as if the rank were `n`.
    rank : Tensor of int
    s : Tensor, shape (min(m, n),)
        The singular values of `a`.

    Examples
    --------
    >>> x, residuals, rank, s = dm.linalg.lstsq([[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]], [2.0, 4.0, 6.0])
    >>> dm.compute(x.round(12), rank)
    (array([1., 1.]), np.int32(1))
    """
    matrix = Tensor(view_of(a))
    given = Tensor(view_of(b))
    if matrix.ndim != 2 or given.ndim not in (1, 2) or len(given) != len(matrix):
        raise np.linalg.LinAlgError(
            f"lstsq takes a matrix, and right-hand sides of as many rows, not shapes {matrix.shape} and {given.shape}"
        )
    trial_x, _, _, trial_s = np.linalg.lstsq(np.ones((1, 1), matrix.dtype), np.ones(1, given.dtype))
    rows, columns = matrix.shape
    precision = np.finfo(FLOAT64).eps
    share = precision * max(rows, columns) if rcond is None else rcond if 0 < rcond < 1 else precision
    matrix, sides = _fewest_rows(matrix, given[:, None] if given.ndim == 1 else given)

    left, values, right = svd(matrix, full_matrices=False)
    is_kept = values > share * values[:1]
    solution = right.conj().T @ (_reciprocals(values, is_kept)[:, None] * (left.conj().T @ sides))
    rank = is_kept.sum().astype(np.int32)
    squares = (abs(sides - matrix @ solution) ** 2).sum(axis=0).astype(trial_s.dtype)

    def residuals() -> Tensor:
        lacks_rank = has_data(view_of(rank)) and compute_for_shape(view_of(rank)) < columns
        return squares[:0] if lacks_rank else squares

    return LstsqResult(
        x=(solution[:, 0] if given.ndim == 1 else solution).astype(trial_x.dtype),
        residuals=_Deferred.of(residuals) if rows > columns else squares[:0],
        rank=rank.copy(),
        s=values.astype(trial_s.dtype),
    )


def _fewest_rows(matrix: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """Return a problem in double precision with the same solution and residuals. A tall one becomes its R."""
    rows, columns = matrix.shape
    count = sides.shape[1]
    if rows > columns + count and 0 < count <= max(columns, _FEW_SIDES) and columns:
        (triangle,) = factorise("triangle", triangle_forms, view_of(matrix), view_of(sides))
        return triangle[:, :columns], triangle[:, columns:]
    dtype = np.result_type(FLOAT64, matrix.dtype, sides.dtype)
    return matrix.astype(dtype), sides.astype(dtype)


def _reciprocals(values: Tensor, is_kept: Tensor) -> Tensor:
    return is_kept / where(is_kept, values, 1)


@implements(np.linalg.cond)
def cond(x: TensorLike, p: Any = None) -> Tensor:
    """Return the condition number of each matrix, as `numpy.linalg.cond` does. That of a singular one is infinite.

    Parameters
    ----------
    x : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them. It must be square unless `p` is None, 2 or -2.
    p : {None, 1, -1, 2, -2, inf, -inf, "fro", "nuc"}, optional
        The norm, as for `norm`. By default it is 2.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.linalg.cond([[4.0, 0.0], [0.0, 0.5]]).compute()
    np.float64(8.0)
    """
    needs_inverse = p not in (None, 2, -2)
    matrices = Tensor(view_of_matrices("cond", x, must_be_square=needs_inverse))
    if not all(matrices.shape[-2:]):
        raise np.linalg.LinAlgError("cond is not defined on empty matrices")
    if needs_inverse:
        is_singular = slogdet(matrices).sign == 0
        regular = where(is_singular[..., None, None], eye(matrices.shape[-1], dtype=bool), matrices)
        return where(is_singular, np.inf, norm(regular, p, (-2, -1)) * norm(inv(regular), p, (-2, -1)))
    values = svdvals(matrices)
    above, below = (values[..., -1], values[..., 0]) if p == -2 else (values[..., 0], values[..., -1])
    return where(below == 0, np.inf, above / where(below == 0, 1, below))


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
    return (right.mT.conj() * _reciprocals(values, is_kept)[..., None, :]) @ left.mT.conj()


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
