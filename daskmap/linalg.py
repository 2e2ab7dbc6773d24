"""`numpy.linalg`, as steps of a program."""

from daskmap.api.linalg import cholesky, eigh, inv, norm, qr, solve, svd

__all__ = ["cholesky", "eigh", "inv", "norm", "qr", "solve", "svd"]
