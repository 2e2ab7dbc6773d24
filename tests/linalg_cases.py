"""Matrices that are hard to factor, and the errors by which a factorisation is held to LAPACK's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

import daskmap as dm

MULTIPLE = 12
"""An error may be so many times LAPACK's, in the same precision."""
LEAST_ERROR = 4
"""LAPACK's counts as at least so many units in the last place. On an easy matrix it can be 0."""

SPECTRA = {
    "even": lambda count, digits: np.linspace(1, 0.1, count),
    "graded": lambda count, digits: np.logspace(0, -digits, count),
    "clustered": lambda count, digits: np.repeat([1, 0.5, 1e-3], count)[::3] + np.arange(count) * 10.0**-digits,
    "one large": lambda count, digits: np.append(1, np.full(count - 1, 10.0**-digits)),
    "deficient": lambda count, digits: np.linspace(1, -2, count).clip(0),
}
"""Singular values from 1 down. They span 15 digits in double precision, and 6 in single."""
FULL_RANK = list(SPECTRA)[:-1]


def gaussian(shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(matrix):
    return matrix.conj().swapaxes(-1, -2)


def _orthonormal(shape, dtype, seed):
    return np.linalg.qr(gaussian(shape, np.result_type(dtype, float), seed)).Q


def _values(spectrum, count, dtype):
    return SPECTRA[spectrum](count, np.finfo(dtype).precision)


def general(shape, spectrum, dtype="float64", seed=0):
    count = min(shape)
    left, right = (_orthonormal((side, count), dtype, seed + number) for number, side in enumerate(shape))
    return (left * _values(spectrum, count, dtype) @ adjoint(right)).astype(dtype)


def hermitian(shape, spectrum, dtype="float64", seed=0, signs=(1, -1)):
    vectors = _orthonormal(shape, dtype, seed)
    matrix = vectors * (_values(spectrum, shape[0], dtype) * np.resize(signs, shape[0])) @ adjoint(vectors)
    return ((matrix + adjoint(matrix)) / 2).astype(dtype)


def definite(shape, spectrum, dtype="float64", seed=0):
    """The shift keeps it definite after rounding."""
    shift = 10 * np.finfo(dtype).eps * np.eye(shape[0])
    return (hermitian(shape, spectrum, dtype, seed, signs=(1,)) + shift).astype(dtype)


def triangular(shape, spectrum, dtype="float64", seed=0):
    return np.linalg.qr(general(shape, spectrum, dtype, seed)).R


def sides_for(matrix):
    return gaussian((len(matrix), 3), matrix.dtype, seed=7)


def made_by_workers(matrix):
    """A source that can stream."""
    return dm.from_function(matrix.__getitem__, matrix.shape, matrix.dtype)


def _norm(matrix):
    return np.linalg.norm(matrix, 2)


def _orthogonality(basis):
    return _norm(adjoint(basis) @ basis - np.eye(basis.shape[1]))


def _qr_errors(a, q, r):
    assert not np.tril(r, -1).any()
    return _norm(q @ r - a), _orthogonality(q)


def _svd_errors(a, u, s, vh):
    assert (np.diff(s) <= 0).all() and s[-1] >= 0
    return _norm(u[:, : len(s)] * s @ vh[: len(s)] - a), _orthogonality(u), _orthogonality(adjoint(vh))


def _eigh_errors(a, values, vectors):
    assert (np.diff(values) >= 0).all()
    return _norm(a @ vectors - vectors * values), _orthogonality(vectors)


def _cholesky_errors(a, lower):
    assert not np.triu(lower, 1).any()
    return (_norm(lower @ adjoint(lower) - a),)


def _solve_errors(a, x):
    return (_norm(a @ x - sides_for(a)) / _norm(x),)


def _lstsq_errors(a, x):
    """The residual must be orthogonal to the columns."""
    residual = a @ x - sides_for(a)
    return (_norm(adjoint(a) @ residual) / (_norm(x) + _norm(residual)),)


class Case(NamedTuple):
    """A function as daskmap has it, and as SciPy has it in the matrix's own precision. Matrices have a norm of 1."""

    matrix: Callable
    ours: Callable
    lapack: Callable
    errors: Callable
    spectra: tuple = tuple(SPECTRA)

    def tensors(self, a, wrap=dm.asarray):
        return list(self.ours(wrap(a), sides_for(a)))

    def assert_accurate(self, a, results):
        expected = self.lapack(a, sides_for(a))
        assert [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in expected]
        precision = np.finfo(a.dtype).eps

        def errors_of(factors):
            return np.array(self.errors(a, *(each.astype(np.result_type(each, float)) for each in factors))) / precision

        ours, lapacks = errors_of(results), errors_of(expected)
        assert (ours <= MULTIPLE * np.maximum(lapacks, LEAST_ERROR)).all(), (ours, lapacks)


def _lu_solve(a, b):
    return [scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)]


def _eigh(a, b):
    return scipy.linalg.eigh(a, driver="evd")


CASES = {
    "qr": Case(general, lambda a, b: np.linalg.qr(a), lambda a, b: scipy.linalg.qr(a, mode="economic"), _qr_errors),
    "complete qr": Case(general, lambda a, b: np.linalg.qr(a, "complete"), lambda a, b: scipy.linalg.qr(a), _qr_errors),
    "svd": Case(general, lambda a, b: np.linalg.svd(a, False), lambda a, b: scipy.linalg.svd(a, False), _svd_errors),
    "full svd": Case(general, lambda a, b: np.linalg.svd(a), lambda a, b: scipy.linalg.svd(a), _svd_errors),
    "svdvals": Case(
        general,
        lambda a, b: [np.linalg.svdvals(a)],
        lambda a, b: [scipy.linalg.svdvals(a)],
        lambda a, s: (abs(s - np.linalg.svdvals(a.astype(np.result_type(a, float)))).max(),),
    ),
    "lstsq": Case(
        general, lambda a, b: np.linalg.lstsq(a, b)[:1], lambda a, b: np.linalg.lstsq(a, b)[:1], _lstsq_errors
    ),
    "pinv": Case(
        general,
        lambda a, b: [np.linalg.pinv(a)],
        lambda a, b: [scipy.linalg.pinv(a)],
        lambda a, x: (_norm(x @ a @ x - x) / _norm(x) ** 2, _norm(a @ x - adjoint(a @ x)) / _norm(x)),
    ),
    "eigh": Case(hermitian, lambda a, b: np.linalg.eigh(a), _eigh, _eigh_errors),
    "cholesky": Case(
        definite, lambda a, b: [np.linalg.cholesky(a)], lambda a, b: [scipy.linalg.cholesky(a, True)], _cholesky_errors
    ),
    "solve": Case(general, lambda a, b: [np.linalg.solve(a, b)], _lu_solve, _solve_errors, FULL_RANK),
    "solve_triangular": Case(
        triangular,
        lambda a, b: [dm.linalg.solve_triangular(a, b)],
        lambda a, b: [scipy.linalg.solve_triangular(a, b)],
        _solve_errors,
        FULL_RANK,
    ),
    "inv": Case(
        general,
        lambda a, b: [np.linalg.inv(a)],
        lambda a, b: _lu_solve(a, np.eye(len(a), dtype=a.dtype)),
        lambda a, x: (_norm(a @ x - np.eye(len(a))) / _norm(x),),
        FULL_RANK,
    ),
}
RECTANGULAR = list(CASES)[:7]
