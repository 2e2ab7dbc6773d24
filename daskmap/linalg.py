"""Lazy forms of the functions of `numpy.linalg`, which NumPy's own functions also call on a Tensor.

Products and most norms are spread over the devices. Factorisations, and what follows from them, run on one device, so
their operands must fit it.
"""

from numpy.linalg import LinAlgError

from daskmap.api.linalg.factorisations import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from daskmap.api.linalg.norms import matrix_norm, norm, vector_norm
from daskmap.api.linalg.products import cross, diagonal, matrix_power, outer, trace
from daskmap.api.linalg.solvers import det, inv, matrix_rank, pinv, slogdet, solve
from daskmap.api.numpy.arranging import matrix_transpose
from daskmap.api.numpy.products import matmul, tensordot, vecdot

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip
