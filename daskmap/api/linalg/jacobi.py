"""The one-sided block Jacobi method, which rotates the rows of a square matrix until they are orthogonal.

The rows are then the right singular vectors, each times its singular value. All shapes are fixed, so it is one loop.
"""

import math
from typing import NamedTuple

from daskmap.api.creation import random
from daskmap.api.linalg.elements import frobenius_norm, largest_magnitude
from daskmap.api.loops import fori_loop, repeat_while
from daskmap.api.numpy.grids import eye, tril
from daskmap.api.numpy.sorting import argsort
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, view_of
from daskmap.ops.linalg.cholesky import fold_rows
from daskmap.ops.linalg.convergence import check_converged
from daskmap.ops.linalg.jacobi import rotate_pairs
from daskmap.program.op import DType

_USUAL_SWEEPS = 9
_MAX_SWEEPS = 100
_POWER_STEPS = 12
_PROBES = 4
_SHIFT = 1.5
"""An estimate of a norm from so many steps and random vectors is within this factor, but for a negligible chance."""
_FAILURE = "the Jacobi method did not converge. Does the matrix hold a NaN or an infinity?"


class _State(NamedTuple):
    ring: Tensor
    rounds: Tensor | int
    quiet_rounds: Tensor | int
    """How many rounds in a row have rotated nothing."""


def phases_of(numbers: Tensor) -> Tensor:
    """Return each number over its magnitude, or 1 for 0."""
    return where(numbers == 0, 1, apply_elementwise("sign", numbers))


def right_vectors(matrix: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Return the singular values in descending order, and multiples of the right vectors as rows."""
    scale = _estimate_norm(matrix)
    norms, rows = _orthogonal_rows(matrix / scale, pairs)
    return norms * scale, rows


def eigh_by_jacobi(pairs: int, triangle: str, dtype: DType, matrix: Tensor) -> list[Tensor]:
    """Return the eigenvalues and eigenvectors. A shift makes the matrix definite, so those are its singular vectors."""
    given = matrix.astype(dtype) if triangle.upper() == "L" else matrix.astype(dtype).conj().T
    lower = tril(given, -1)
    identity = eye(len(matrix), dtype=dtype)
    hermitian = lower + lower.conj().T + where(identity == 1, given.real, 0)
    shifted = (hermitian / _estimate_norm(hermitian) + _SHIFT * identity) / (1 + _SHIFT)
    norms, rows = _orthogonal_rows(shifted, pairs)
    vectors = (rows / norms[:, None]).conj().T
    # The shift has cost digits, which a step towards the nearest unitary matrix and Rayleigh's quotients win back.
    vectors = vectors + vectors @ ((identity - vectors.conj().T @ vectors) / 2)
    values = (vectors.conj() * (hermitian @ vectors)).real.sum(axis=0)
    ascending = argsort(values)
    return [values[ascending], vectors[:, ascending]]


def _estimate_norm(matrix: Tensor) -> Tensor:
    """Return a little less than the largest singular value, by the power method. It is 1 for a matrix of zeros."""
    largest = largest_magnitude(matrix)

    def power_step(_: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        probes, _ = state
        images = matrix @ probes / largest
        back = (images.conj().T @ matrix).conj().T / largest
        length = frobenius_norm(back)
        return back / where(length == 0, 1, length), frobenius_norm(images)

    probes = (random((len(matrix), _PROBES), seed=0) - 0.5).astype(matrix.dtype)
    _, ratio = fori_loop(0, _POWER_STEPS, power_step, (probes, largest))
    return largest * ratio.clip(1)


def _orthogonal_rows(matrix: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Rotate the rows of a matrix whose norm is about 1. Return their norms in descending order, and the rows."""
    side = len(matrix)
    sweep = 2 * pairs

    def goes_on(state: _State) -> Tensor | bool:
        return (state.quiet_rounds < sweep) & (state.rounds < _MAX_SWEEPS * sweep)

    def rotate(state: _State) -> _State:
        ring, couplings = map(Tensor, rotate_pairs(view_of(state.ring), view_of(state.rounds)))
        quiet_rounds = where(couplings.max() > 1, 0, state.quiet_rounds + 1)
        return _State(ring, state.rounds + 1, quiet_rounds)

    first = Tensor(fold_rows(view_of(matrix), pairs, 2 * -(-side // sweep)))
    last = repeat_while(goes_on, rotate, _State(first, rounds=0, quiet_rounds=0), _USUAL_SWEEPS * sweep)
    rows = last.ring.reshape(-1, side)
    norms = frobenius_norm(rows, axis=1)
    has_failed = (last.quiet_rounds < sweep) | ~(norms.max() < math.inf)
    norms = Tensor(check_converged(view_of(norms), view_of(has_failed), tolerance=0, message=_FAILURE))
    descending = argsort(-norms)[:side]
    return norms[descending], rows[descending]
