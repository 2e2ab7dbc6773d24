"""Solutions, inverses and determinants, from LU factorisations with partial pivoting."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.linalg import triangular_forms
from daskmap.api.linalg.recipes import factorise, view_of_matrices
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.elementwise import astype
from daskmap.program.values import View


class SlogdetResult(NamedTuple):
    """The results of `slogdet`. The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


@implements(np.linalg.solve)
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """Solve `a @ x == b` for `x`, as `numpy.linalg.solve` does.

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
    return factorise("solve", triangular_forms.solve_forms, left, _view_of_sides("solve", left, b))[0]


def solve_triangular(a: TensorLike, b: TensorLike, lower: bool = False) -> Tensor:
    """Solve `a @ x == b` for a triangular `a`, as `scipy.linalg.solve_triangular` does.

    A zero on the diagonal raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A square matrix, or a stack of them. Only one triangle is read.
    b : Tensor or array_like, shape (m,) or (..., m, k)
        The right-hand sides.
    lower : bool, default False
        Whether that is the lower triangle.

    Returns
    -------
    Tensor
        The solutions, of shape (..., m) or (..., m, k).

    Examples
    --------
    >>> dm.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0], lower=True).compute()
    array([2., 3.])
    """
    left = view_of_matrices("solve_triangular", a, must_be_square=True)
    right = _view_of_sides("solve_triangular", left, b)
    is_vector = len(right.shape) == 1
    dtype = np.linalg.solve(np.ones((1, 1), left.dtype), np.ones(1, right.dtype)).dtype
    operands = astype(left, dtype), astype(right.select([0, None]) if is_vector else right, dtype)
    (solution,) = factorise("solve_triangular", triangular_forms.solve_triangular_forms, *operands, lower=bool(lower))
    return solution[..., 0].copy() if is_vector else solution


def _view_of_sides(caller: str, matrices: View, b: TensorLike) -> View:
    sides = view_of(b)
    if sides.shape[-2:][:1] != matrices.shape[-1:]:
        raise ValueError(
            f"{caller}: a has shape {matrices.shape}, so b needs {matrices.shape[-1]} rows, but has shape {sides.shape}"
        )
    return sides


@implements(np.linalg.inv)
def inv(a: TensorLike) -> Tensor:
    """Invert a matrix, as `numpy.linalg.inv` does.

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
    return factorise("inv", triangular_forms.inv_forms, view)[0]


@implements(np.linalg.det)
def det(a: TensorLike) -> Tensor:
    """Return the determinant of each square matrix of `a`, as `numpy.linalg.det` does.

    Examples
    --------
    >>> dm.linalg.det([[1.0, 5.0], [0.0, 2.0]]).compute()
    np.float64(2.0)
    """
    view = view_of_matrices("det", a, must_be_square=True)
    return factorise("det", triangular_forms.det_forms, view)[0]


@implements(np.linalg.slogdet)
def slogdet(a: TensorLike) -> SlogdetResult:
    """Return the sign and the logarithm of the determinant of each square matrix of `a`, which cannot overflow.

    Examples
    --------
    >>> dm.compute(*dm.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]]))
    (np.float64(-1.0), np.float64(0.0))
    """
    view = view_of_matrices("slogdet", a, must_be_square=True)
    return SlogdetResult(*factorise("slogdet", triangular_forms.slogdet_forms, view))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: TensorLike, b: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Return the `x` for which `tensordot(a, x, x.ndim)` is `b`. Any `axes` of `a` that are given count as its last.

    Examples
    --------
    >>> dm.linalg.tensorsolve(2 * dm.eye(4).reshape(4, 2, 2), [2.0, 4.0, 6.0, 8.0]).compute()
    array([[1., 2.],
           [3., 4.]])
    """
    tensor = Tensor(view_of(a))
    sides = Tensor(view_of(b))
    if axes is not None:
        tensor = tensor.transpose(*(axis for axis in range(tensor.ndim) if axis not in axes), *axes)
    return solve(_as_square("tensorsolve", tensor, sides.ndim), sides.ravel()).reshape(tensor.shape[sides.ndim :])


@implements(np.linalg.tensorinv)
def tensorinv(a: TensorLike, ind: int = 2) -> Tensor:
    """Invert `a` as a map from its last axes to its first `ind` ones, as `numpy.linalg.tensorinv` does.

    Examples
    --------
    >>> dm.linalg.tensorinv(dm.eye(6).reshape(2, 3, 6)).shape
    (6, 2, 3)
    """
    if ind <= 0:
        raise ValueError(f"tensorinv: ind must be above 0, not {ind}")
    tensor = Tensor(view_of(a))
    return inv(_as_square("tensorinv", tensor, ind)).reshape(*tensor.shape[ind:], *tensor.shape[:ind])


def _as_square(caller: str, tensor: Tensor, row_axes: int) -> Tensor:
    side = math.prod(tensor.shape[:row_axes])
    if side != math.prod(tensor.shape[row_axes:]):
        raise np.linalg.LinAlgError(
            f"{caller}: the first {row_axes} axes of a need as many elements as the others, in shape {tensor.shape}"
        )
    return tensor.reshape(side, side)
