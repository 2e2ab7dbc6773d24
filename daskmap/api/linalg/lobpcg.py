"""Knyazev's LOBPCG, as a loop that the devices repeat.

A basis has three blocks: the best vectors so far, the direction of their last change, and their residuals.
Householder's QR keeps it orthonormal at any rank, and each trip multiplies only the last block.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from daskmap.api.creation import random
from daskmap.api.inputs import asarray
from daskmap.api.linalg.elements import frobenius_norm
from daskmap.api.linalg.factorisations import qr
from daskmap.api.linalg.solvers import solve_triangular
from daskmap.api.loops import while_loop
from daskmap.api.numpy.grids import eye
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.errors import check_limit
from daskmap.ops.linalg.convergence import check_converged
from daskmap.program.op import DType

Multiply = Callable[[Tensor], Tensor]

_TOLERANCE_EXPONENT = 3 / 4
_SETTLED = 0.01
"""A spare vector is settled if its residual is this share of its value's distance from the wanted ones."""
_PATIENCE = 15
"""So many trips without a smaller residual show that rounding has set in."""


class Ritz(NamedTuple):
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


class Lobpcg:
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

    def run(self, multiply: Multiply, extract: Callable[[Tensor, Tensor], Ritz]) -> list[Tensor]:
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

    def _progress(self, ritz: Ritz, before: _Progress | None) -> _Progress:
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
