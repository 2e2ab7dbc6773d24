"""Lazy forms of the functions of `numpy.linalg`, which NumPy's own also call on a Tensor, and of a few of SciPy's.

The plan gives each factorisation to one device or to many, and spreads stacks. Only `eig` and `eigvals` need each
matrix to fit one device.
"""

from numpy.linalg import LinAlgError

from daskmap.api.linalg.factorisations import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from daskmap.api.linalg.iterative import eigsh, svds
from daskmap.api.linalg.least_squares import cond, lstsq, matrix_rank, pinv
from daskmap.api.linalg.norms import matrix_norm, norm, vector_norm
from daskmap.api.linalg.products import cross, diagonal, matrix_power, multi_dot, outer, trace
from daskmap.api.linalg.solvers import det, inv, slogdet, solve, solve_triangular, tensorinv, tensorsolve
from daskmap.api.numpy.arranging import matrix_transpose
from daskmap.api.numpy.products import matmul, tensordot, vecdot

__all__ = [
    "LinAlgError", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigsh", "eigvals", "eigvalsh", "inv",
    "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot", "norm", "outer",
    "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svds", "svdvals", "tensordot", "tensorinv",
    "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip
