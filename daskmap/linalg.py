"""Lazy forms of the functions of `numpy.linalg`, which NumPy's own functions also call on a Tensor.

`norm` is spread over the devices like any reduction. The others run on one device, so their operands must fit it.
"""

from daskmap.api.linalg import cholesky, eigh, inv, norm, qr, solve, svd

__all__ = ["cholesky", "eigh", "inv", "norm", "qr", "solve", "svd"]
