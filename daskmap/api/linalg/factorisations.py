"""Factorisations of matrices. The mapper gives each to one device, or to many."""

from typing import Any, NamedTuple

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.linalg import orthogonal_forms, triangular_forms
from daskmap.api.linalg.recipes import factorise, view_of_matrices
from daskmap.api.symmetry import factorisations as by_sector
from daskmap.api.tensor import Tensor, TensorLike


class SVDResult(NamedTuple):
    """The factors of `svd`: the left singular vectors, the singular values, and the right vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class EighResult(NamedTuple):
    """The results of `eigh`: the eigenvalues in ascending order, and the eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    """The results of `eig`: the eigenvalues, and the right eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The factors of `qr`: one with orthonormal columns, and an upper triangular one."""

    Q: Tensor
    R: Tensor


@implements(np.linalg.cholesky)
def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Return the Cholesky factor of a matrix, as `numpy.linalg.cholesky` does.

    A matrix that is not positive definite raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A Hermitian, positive definite matrix, or a stack of them.
    upper : bool, default False
        Whether to read the upper triangle, and return `L.conj().mT`.

    Returns
    -------
    Tensor
        The lower triangular `L` for which `L @ L.conj().mT` is `a`.

    Examples
    --------
    >>> dm.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).compute()
    array([[2., 0.],
           [1., 3.]])
    """
    view = view_of_matrices("cholesky", a, must_be_square=True)
    if upper:
        return cholesky(Tensor(view).mT).mT
    return factorise("cholesky", triangular_forms.cholesky_forms, view)[0]


@implements(np.linalg.eigh)
def eigh(a: TensorLike, UPLO: str = "L") -> EighResult:
    """Diagonalise a Hermitian or real symmetric matrix, as `numpy.linalg.eigh` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        The matrix, or a stack of them.
    UPLO : {"L", "U"}, default "L"
        Whether to read the lower or the upper triangle.

    Returns
    -------
    eigenvalues : Tensor, shape (..., m)
        In ascending order.
    eigenvectors : Tensor, shape (..., m, m)
        One in each column. Compute the two together, and they share one factorisation.

    Examples
    --------
    >>> values, vectors = dm.compute(*dm.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]))
    >>> values
    array([1., 3.])
    """
    if pairs := by_sector.eigh(a, UPLO):
        return EighResult(*pairs)
    view = view_of_matrices("eigh", a, must_be_square=True)
    return EighResult(*factorise("eigh", orthogonal_forms.eigh_forms, view, UPLO=UPLO))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: TensorLike, UPLO: str = "L") -> Tensor:
    """Return the eigenvalues of a Hermitian matrix in ascending order. `a` and `UPLO` are as for `eigh`.

    Examples
    --------
    >>> dm.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]]).compute()
    array([1., 3.])
    """
    if (values := by_sector.eigvalsh(a, UPLO)) is not None:
        return values
    view = view_of_matrices("eigvalsh", a, must_be_square=True)
    return factorise("eigvalsh", orthogonal_forms.eigvalsh_forms, view, UPLO=UPLO)[0]


@implements(np.linalg.eig)
def eig(a: TensorLike) -> EigResult:
    """Diagonalise a square matrix, on one device, as `numpy.linalg.eig` does. The results are always complex.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        The matrix, or a stack of them.

    Returns
    -------
    eigenvalues : Tensor, shape (..., m)
        In no particular order.
    eigenvectors : Tensor, shape (..., m, m)
        One in each column, of norm 1.

    Examples
    --------
    >>> dm.linalg.eig([[0.0, -1.0], [1.0, 0.0]]).eigenvalues.compute()
    array([0.+1.j, 0.-1.j])
    """
    view = view_of_matrices("eig", a, must_be_square=True)
    return EigResult(*factorise("eig", None, view))


@implements(np.linalg.eigvals)
def eigvals(a: TensorLike) -> Tensor:
    """Return the eigenvalues of each square matrix of `a`, found on one device. They are always complex.

    Examples
    --------
    >>> dm.linalg.eigvals([[2.0, 1.0], [0.0, 3.0]]).compute()
    array([2.+0.j, 3.+0.j])
    """
    view = view_of_matrices("eigvals", a, must_be_square=True)
    return factorise("eigvals", None, view)[0]


@implements(np.linalg.svd)
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """Return the singular value decomposition of a matrix, as `numpy.linalg.svd` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    full_matrices : bool, default True
        Whether `U` and `Vh` are square. Otherwise they have only min(m, n) singular vectors each.
    compute_uv : bool, default True
        If False, only `S` is made and returned.
    hermitian : bool, default False
        A promise that `a` is Hermitian. It has no effect.

    Returns
    -------
    U, S, Vh : Tensor
        The left singular vectors as columns, the singular values in descending order, and the right vectors as rows.

    Examples
    --------
    >>> u, s, vh = dm.linalg.svd([[3.0, 0.0], [0.0, 4.0], [0.0, 0.0]], full_matrices=False)
    >>> u.shape, s.compute()
    ((3, 2), array([4., 3.]))
    """
    if (found := by_sector.svd(a, full_matrices) if compute_uv else by_sector.svdvals(a)) is not None:
        return SVDResult(*found) if compute_uv else found
    view = view_of_matrices("svd", a)
    if not compute_uv:
        return factorise("svd", orthogonal_forms.svd_forms, view, compute_uv=False)[0]
    return SVDResult(*factorise("svd", orthogonal_forms.svd_forms, view, full_matrices=bool(full_matrices)))


@implements(np.linalg.svdvals)
def svdvals(x: TensorLike, /) -> Tensor:
    """Return the singular values of each matrix of `x` in descending order.

    Examples
    --------
    >>> dm.linalg.svdvals([[3.0, 0.0], [0.0, 4.0]]).compute()
    array([4., 3.])
    """
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """Return the QR factorisation of a matrix, as `numpy.linalg.qr` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    mode : {"reduced", "complete", "r"}, default "reduced"
        `Q` has min(m, n) columns if "reduced", and m if "complete". With "r", only the reduced `R` is returned.

    Returns
    -------
    Q, R : Tensor
        A matrix with orthonormal columns, and an upper triangular one.

    Examples
    --------
    >>> q, r = dm.linalg.qr([[3.0, 1.0], [4.0, 2.0], [12.0, 5.0]])
    >>> (q @ r).compute()
    array([[ 3.,  1.],
           [ 4.,  2.],
           [12.,  5.]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    if found := by_sector.qr(a, mode):
        return found[1] if mode == "r" else QRResult(*found)
    view = view_of_matrices("qr", a)
    factors = factorise("qr", orthogonal_forms.qr_forms, view, mode=mode)
    return factors[0] if mode == "r" else QRResult(*factors)
