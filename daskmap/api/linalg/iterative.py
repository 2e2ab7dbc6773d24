"""A few eigenpairs or singular triples, by a loop that the devices repeat.

The method is Knyazev's LOBPCG. A basis has three blocks: the best vectors so far, the direction of their last change,
and their residuals. Householder's QR keeps it orthonormal at any rank, and each trip multiplies only the last block.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.creation import random, symbol
from daskmap.api.inputs import asarray
from daskmap.api.linalg.elements import frobenius_norm, largest_magnitude
from daskmap.api.linalg.factorisations import EighResult, SVDResult, eigh, qr, svd
from daskmap.api.linalg.solvers import solve_triangular
from daskmap.api.loops import while_loop
from daskmap.api.numpy.grids import eye
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.sorting import argsort
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import check_limit
from daskmap.ops.linalg.jacobi import check_converged
from daskmap.program.op import DType

Multiply = Callable[[Tensor], Tensor]

_DEFAULT_TRIPS = 2000
_TOLERANCE_EXPONENT = 3 / 4
_SETTLED = 0.01
"""A spare vector is settled if its residual is this share of its value's distance from the wanted ones."""
_PATIENCE = 15
"""So many trips without a smaller residual show that rounding has set in."""
_ORDERS: dict[str, Callable[[Tensor], Tensor]] = {"LA": operator.neg, "SA": operator.pos, "LM": lambda each: -abs(each)}
"""For each choice of eigenvalues, a key that is least for those that are wanted."""


class _Ritz(NamedTuple):
    """The best approximations that a basis holds, for a block of vectors."""

    weights: Tensor
    """They combine the basis into the vectors."""
    values: Tensor
    residuals: Tensor
    """Their part that lies outside the basis, over the norm of the matrix."""
    keys: Tensor
    """They ascend, and are the values over that norm, up to their signs."""
    left_vectors: tuple[Tensor, ...] = ()


class _Progress(NamedTuple):
    """Each error is the largest of the residuals, as a multiple of what it may be."""

    error: Tensor
    """Beside the norm of the matrix. The iteration has failed if this ends above 1."""
    least_strict_error: Tensor
    """The least so far, beside each vector's own value. Rounding may keep it above 1."""
    stale_trips: Tensor
    """Those since that last fell."""
    trips: Tensor


class _State(NamedTuple):
    basis: Tensor
    """The vectors, and the directions of their last change."""
    image: Tensor
    """The matrix times the basis."""
    residuals: Tensor
    values: Tensor
    left_vectors: tuple[Tensor, ...]
    progress: _Progress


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
    search = _Search("eigsh", side, k, working, v0, tol, maxiter, ends=2 if which == "LM" else 1)

    def extract(basis: Tensor, image: Tensor) -> _Ritz:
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
        return _Ritz(weights, values[best], residuals / scale, keys[best])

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
    search = _Search("svds", min(matrix.shape), k, _working_dtype(matrix.dtype), v0, tol, maxiter)

    def extract(basis: Tensor, image: Tensor) -> _Ritz:
        # An SVD of the image keeps the small values accurate, where the eigenvalues of its Gram matrix would not.
        left, values, right = svd(image, full_matrices=False)
        best = slice(search.width)
        back = multiply_by_adjoint(left[:, best])
        residuals = back - basis @ (basis.conj().T @ back)
        scale = largest_magnitude(values)
        return _Ritz(right[best].conj().T, values[best], residuals / scale, -values[best] / scale, (left[:, best],))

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


class _Search:
    """The iteration for `count` vectors of some length. Some *spare* ones go with them, to speed the last."""

    def __init__(
        self,
        caller: str,
        length: int,
        count: int,
        dtype: DType,
        start: TensorLike,
        tol: float | None,
        trips: int,
        ends: int = 1,
    ) -> None:
        """It pursues so many `ends` of the spectrum."""
        self._count = operator.index(count)
        self._trips = operator.index(trips)
        self._tolerance = float(np.finfo(dtype).eps ** _TOLERANCE_EXPONENT if tol is None else tol)
        if not 0 < self._count <= length:
            raise ValueError(f"{caller}: k must be from 1 to {length}, not {count}")
        if not (self._tolerance > 0 and self._trips > 0):
            raise ValueError(f"{caller}: tol and maxiter must be above 0, and are {self._tolerance} and {trips}")
        check_limit("trips of one loop", self._trips)
        self._caller = caller
        self._length = length
        self._dtype = dtype
        self._start = None if start is None else self._check_start(asarray(start))
        self.width = ends * (self._count + max(self._count // 4, 1))
        """The number of vectors in a block."""

    def _check_start(self, start: Tensor) -> Tensor:
        columns = start[:, None] if start.ndim == 1 else start
        if columns.ndim != 2 or len(columns) != self._length or columns.shape[1] > self._count:
            raise ValueError(
                f"{self._caller}: v0 needs {self._length} rows and at most k columns, and has shape {start.shape}"
            )
        return columns.astype(self._dtype, casting="same_kind")

    def run(self, multiply: Multiply, extract: Callable[[Tensor, Tensor], _Ritz]) -> list[Tensor]:
        """Return the values, the vectors, and any left vectors. `extract` takes a basis and its image."""
        width = self.width
        wanted: Any = slice(self._count)
        if self._length <= 3 * width:  # A basis would span everything.
            identity = eye(self._length, dtype=self._dtype)
            ritz = extract(identity, multiply(identity))
            return [each[..., wanted] for each in (ritz.values, ritz.weights, *ritz.left_vectors)]

        def restart(basis: Tensor, image: Tensor, before: _Progress | None) -> _State:
            ritz = extract(basis, image)
            changes = ritz.weights.copy()
            changes[:width] = 0
            directions = qr(concatenate([ritz.weights, changes], axis=1)).Q[:, width:]
            kept = concatenate([ritz.weights, directions], axis=1)
            progress = self._progress(ritz, before)
            return _State(basis @ kept, image @ kept, ritz.residuals, ritz.values, ritz.left_vectors, progress)

        def improve(state: _State) -> _State:
            basis, triangle = qr(concatenate([state.basis, state.residuals], axis=1))
            old = slice(2 * width)
            # The old columns were orthonormal but for rounding, so this triangle is nearly a diagonal of ones.
            old_image = state.image @ solve_triangular(triangle[old, old], eye(2 * width, dtype=self._dtype))
            image = concatenate([old_image, multiply(basis[:, old.stop :])], axis=1)
            return restart(basis, image, state.progress)

        def goes_on(state: _State) -> Tensor:
            error, strict_error, stale_trips, trips = state.progress
            can_improve = (strict_error > 1) & (stale_trips < _PATIENCE)
            return ((error > 1) | can_improve) & (trips < self._trips)

        basis = qr(self._first_vectors(3 * width)).Q
        last = while_loop(goes_on, improve, restart(basis, multiply(basis), None))
        results = (last.values, last.basis, *last.left_vectors)
        return [self._checked(each[..., wanted], last.progress.error) for each in results]

    def _progress(self, ritz: _Ritz, before: _Progress | None) -> _Progress:
        """Spare vectors must settle too. Until then one of them could still overtake those that seem to be wanted."""
        norms = frobenius_norm(ritz.residuals, axis=0)
        leeway = _SETTLED * (ritz.keys - ritz.keys[self._count - 1])
        error = (norms / leeway.clip(self._tolerance)).max()
        strict = (self._tolerance * abs(ritz.keys)).clip(float(np.finfo(self._dtype).eps))
        strict_error = (norms / leeway.clip(strict)).max()
        if before is None:
            return _Progress(error, strict_error, stale_trips=asarray(0), trips=asarray(0))
        has_fallen = strict_error < before.least_strict_error
        least = where(has_fallen, strict_error, before.least_strict_error)
        return _Progress(error, least, where(has_fallen, 0, before.stale_trips + 1), before.trips + 1)

    def _first_vectors(self, count: int) -> Tensor:
        vectors = (random((self._length, count), seed=0) - 0.5).astype(self._dtype)
        if self._start is not None:
            vectors[:, : self._start.shape[1]] = self._start
        return vectors

    def _checked(self, result: Tensor, error: Tensor) -> Tensor:
        message = (
            f"{self._caller} did not converge in {self._trips} trips: a residual is {{error:.3g}} times what "
            f"tol={self._tolerance:.1e} allows. Raise maxiter or tol."
        )
        return Tensor(check_converged(view_of(result), view_of(error), 1, message))
