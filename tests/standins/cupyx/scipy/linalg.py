"""A stand-in for CuPy's forms of SciPy's solvers. Like those, they take single matrices and raise for no zero pivot."""

import warnings

import numpy as np
import scipy.linalg
from cupy import _streams
from cupy._arrays import _unwrap, _wrap


def lu_factor(a, overwrite_a=False, check_finite=True):
    _streams.get_current_stream().synchronize()
    with warnings.catch_warnings(action="ignore"):
        packed, swaps = scipy.linalg.lu_factor(_unwrap(a), overwrite_a, check_finite)
    if not packed.diagonal().all():
        warnings.warn("Diagonal number is exactly zero. Singular matrix.", RuntimeWarning, stacklevel=2)
    return _wrap((packed, swaps))


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False, overwrite_b=False, check_finite=False):
    a, b = _unwrap((a, b))
    assert a.ndim == b.ndim == 2 and a.dtype == b.dtype and not trans
    _streams.get_current_stream().synchronize()
    (trsm,) = scipy.linalg.get_blas_funcs(["trsm"], [a])
    return _wrap(np.asfortranarray(trsm(1, a, b, lower=lower, diag=unit_diagonal)))
