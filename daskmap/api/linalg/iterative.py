"""A few eigenpairs or singular triples, by an iteration on the devices."""

import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import symbol
from daskmap.api.inputs import asarray
from daskmap.api.linalg.elements import largest_magnitude
from daskmap.api.linalg.factorisations import EighResult, SVDResult, eigh, svd
from daskmap.api.linalg.lobpcg import Lobpcg, Multiply, Ritz
from daskmap.api.numpy.sorting import argsort
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.linalg.convergence import check_converged
from daskmap.program.op import DType

_DEFAULT_TRIPS = 2000
_ORDERS: dict[str, Callable[[Tensor], Tensor]] = {"LA": operator.neg, "SA": operator.pos, "LM": lambda each: -abs(each)}
"""For each choice of eigenvalues, a key that is least for those that are wanted."""


def eigsh(
    a: TensorLike | Multiply,
    k: int,
    which: str = "LA",
    *,
    n: int | None = None,
    dtype: DTypeLike | None = None,
    v0: TensorLike = None,
    tol: float | None = None,
    maxiter: int = _DEFAULT_TRIPS,
) -> EighResult:
    """Find a few eigenpairs at one end of the spectrum of a Hermitian matrix, by iterating on the devices.

    If they have not converged after `maxiter` trips, the run raises `numpy.linalg.LinAlgError`.

    Parameters
    ----------
    a : Tensor, array_like or callable
        The matrix, dense or sparse. Or a function that multiplies it with a Tensor of `n` rows and some columns.
        That is traced, as the body of a loop is.
    k : int
        How many pairs are wanted.
    which : {"LA", "SA", "LM"}, default "LA"
        Whether they have the largest values, the smallest, or those of the largest magnitude.
    n : int, optional
        The side of the matrix. A function needs it.
    dtype : dtype, optional
        That of the vectors that a function is given. By default it is float64, or complex if the function returns that.
    v0 : Tensor or array_like, shape (n,) or (n, j), optional
        Up to `k` vectors to start from. The others are random, and the same at each call.
    tol : float, optional
        The norm of each residual, as a share of its value, or else of the matrix's norm if rounding allows no better.
        By default 2e-12, or 6e-6 in single precision.
    maxiter : int, default 2000
        The most trips. Each multiplies the matrix with a little over `k` vectors, or twice that for "LM".

    Returns
    -------
    eigenvalues : Tensor, shape (k,)
        In ascending order.
    eigenvectors : Tensor, shape (n, k)
        One in each column. Compute the two together, and they share one iteration.

    Examples
    --------
    >>> diagonal = dm.arange(1.0, 101.0)
    >>> values, vectors = dm.linalg.eigsh(lambda x: diagonal[:, None] * x, 2, n=100)
    >>> values.compute().round(9)
    array([ 99., 100.])
    """
    if which not in _ORDERS:
        raise ValueError(f"eigsh: which must be 'LA', 'SA' or 'LM', not {which!r}.")
    multiply, side, working = _as_function(a, n, dtype)
    search = Lobpcg("eigsh", side, k, working, v0, tol, maxiter, ends=2 if which == "LM" else 1)

    def extract(basis: Tensor, image: Tensor) -> Ritz:
        projected = basis.conj().T @ image
        values, vectors = eigh(_hermitian_part(projected))
        if which == "LM" and len(values) > search.width:  # Either end may turn out to be the larger, so both are kept.
            ends = np.r_[: search.width // 2, -search.width // 2 : 0]
            values, vectors = values[ends], vectors[:, ends]
        scale = largest_magnitude(values)
        keys = _ORDERS[which](values) / scale
        best = argsort(keys)[: search.width]
        weights = vectors[:, best]
        residuals = image @ weights - basis @ (projected @ weights)
        return Ritz(weights, values[best], residuals / scale, keys[best])

    values, vectors, *_ = search.run(multiply, extract)
    ascending = argsort(values)
    return EighResult(values[ascending], vectors[:, ascending])


def svds(
    a: TensorLike, k: int, *, v0: TensorLike = None, tol: float | None = None, maxiter: int = _DEFAULT_TRIPS
) -> SVDResult:
    """Find the largest singular values of a matrix and their vectors, by iterating on the devices.

    If they have not converged after `maxiter` trips, the run raises `numpy.linalg.LinAlgError`.

    Parameters
    ----------
    a : Tensor or array_like, shape (m, n)
        The matrix, dense or sparse.
    k : int
        How many triples are wanted.
    v0 : Tensor or array_like, optional
        Up to `k` columns to start from. They are singular vectors of the shorter side, and right ones if it is square.
    tol, maxiter : optional
        As for `eigsh`. Each trip reads the matrix twice.

    Returns
    -------
    U : Tensor, shape (m, k)
    S : Tensor, shape (k,)
        In descending order.
    Vh : Tensor, shape (k, n)

    Examples
    --------
    >>> u, s, vh = dm.linalg.svds(dm.eye(60, 40) * dm.arange(40.0), 3)
    >>> u.shape, s.compute().round(9)
    ((60, 3), array([39., 38., 37.]))
    """
    matrix = _as_matrix("svds", a)
    is_wide = matrix.shape[0] < matrix.shape[1]

    def forward(block: Tensor) -> Tensor:
        return (matrix @ block).todense()

    def backward(block: Tensor) -> Tensor:
        return (matrix.T @ block.conj()).todense().conj()

    multiply, multiply_by_adjoint = (backward, forward) if is_wide else (forward, backward)
    search = Lobpcg("svds", min(matrix.shape), k, _working_dtype(matrix.dtype), v0, tol, maxiter)

    def extract(basis: Tensor, image: Tensor) -> Ritz:
        # An SVD of the image keeps the small values accurate, where the eigenvalues of its Gram matrix would not.
        left, values, right = svd(image, full_matrices=False)
        best = slice(search.width)
        back = multiply_by_adjoint(left[:, best])
        residuals = back - basis @ (basis.conj().T @ back)
        scale = largest_magnitude(values)
        return Ritz(right[best].conj().T, values[best], residuals / scale, -values[best] / scale, (left[:, best],))

    values, shorter, longer = search.run(multiply, extract)
    left, right = (shorter, longer) if is_wide else (longer, shorter)
    return SVDResult(left, values, right.conj().T)


def _hermitian_part(square: Tensor) -> Tensor:
    """Return the matrix without its rounding errors. The run raises if it differs by more from its adjoint."""
    adjoint = square.conj().T
    asymmetry = abs(square - adjoint).max() / largest_magnitude(square)
    tolerance = float(np.finfo(square.dtype).eps) ** (1 / 3)
    message = "eigsh: the matrix is not Hermitian, or it holds a NaN or an infinity"
    return Tensor(check_converged(view_of((square + adjoint) / 2), view_of(asymmetry), tolerance, message))


def _working_dtype(dtype: DType) -> DType:
    return dtype if dtype.char in "fdFD" else np.dtype(np.float64)


def _as_matrix(caller: str, a: TensorLike) -> Tensor:
    matrix = asarray(a)
    if matrix.ndim != 2:
        raise np.linalg.LinAlgError(f"{caller} takes one matrix, and this has shape {matrix.shape}")
    return matrix


def _as_function(a: TensorLike | Multiply, side: int | None, dtype: DTypeLike | None) -> tuple[Multiply, int, DType]:
    """Check the operator of `eigsh`, and return it as a function, with its side and the dtype of its vectors."""
    if not callable(a):
        matrix = _as_matrix("eigsh", a)
        if len({*matrix.shape, matrix.shape[0] if side is None else side}) > 1:
            raise np.linalg.LinAlgError(f"eigsh takes a square matrix of side n, and this has shape {matrix.shape}")
        working = _working_dtype(np.result_type(matrix.dtype, matrix.dtype if dtype is None else dtype))
        return lambda block: (matrix @ block).todense(), matrix.shape[0], working
    if hasattr(a, "matvec"):
        raise TypeError("eigsh traces its function on Tensors, which a LinearOperator cannot take.")
    if side is None:
        raise TypeError("eigsh: a function needs n=, the side of its matrix")

    def multiply(block: Tensor) -> Tensor:
        image = asarray(a(block.copy())).todense()
        if image.shape != block.shape:
            raise ValueError(f"eigsh: the function was given shape {block.shape}, and returned {image.shape}")
        return image

    given = _working_dtype(np.dtype(dtype))
    return multiply, side, np.result_type(given, multiply(symbol((side, 2), given)).dtype)
