"""Tensor programs on Dask clusters, mapped onto nodes and their GPUs by an SMT solver.

Make lazy Tensors with `asarray`, `load` or `random`, and operate on them as on NumPy arrays. Then `compute`, `persist`
or `Tensor.to_zarr` runs the whole expression as one program: on the current Dask client, or else in this process.
`plan` shows how it would run.

Examples
--------
>>> import daskmap as dm
>>> a = dm.ones((4, 3))
>>> (a.T @ a).sum(axis=0).compute()
array([12., 12., 12.])
"""

from daskmap import fft, linalg
from daskmap.api import autoray as _autoray  # noqa: F401
from daskmap.api.batches.gemm_batch import gemm_batch
from daskmap.api.batches.ragged import Ragged
from daskmap.api.clusters import local_cluster
from daskmap.api.compute import compute, persist, wait
from daskmap.api.creation import apply, from_function, full, ones, random, symbol, zeros
from daskmap.api.inputs import asarray, load
from daskmap.api.jit.function import jit
from daskmap.api.loops import fori_loop, while_loop
from daskmap.api.machine import Machine
from daskmap.api.numpy import arg_reductions as _arg_reductions  # noqa: F401
from daskmap.api.numpy import attributes as _attributes  # noqa: F401  These two only register functions.
from daskmap.api.numpy import elementwise as _elementwise  # noqa: F401
from daskmap.api.numpy import indexing as _indexing  # noqa: F401
from daskmap.api.numpy import quantiles as _quantiles  # noqa: F401
from daskmap.api.numpy import scans as _scans  # noqa: F401
from daskmap.api.numpy import sets as _sets  # noqa: F401
from daskmap.api.numpy import sorting as _sorting  # noqa: F401
from daskmap.api.numpy import windows as _windows  # noqa: F401
from daskmap.api.numpy.axes import reshape, roll, transpose
from daskmap.api.numpy.joining import concatenate, stack
from daskmap.api.numpy.products import diagonal, einsum, matmul, outer, tensordot, trace
from daskmap.api.numpy.reductions import all, any, max, mean, min, prod, std, sum, var
from daskmap.api.numpy.ufuncs import abs, conj, cos, exp, log, maximum, minimum, sign, sin, sqrt, square, tanh, where
from daskmap.api.plan import Plan, Run, plan
from daskmap.api.sparse.array import SparseArray
from daskmap.api.sparse.ttm import ttm
from daskmap.api.stencils.stencil import stencil
from daskmap.api.tensor import Tensor
from daskmap.errors import DaskmapError, DoesNotFit, FormatError, LimitExceeded, WorkerLost
from daskmap.frontend.stencil import Stencil
from daskmap.release import VERSION as __version__

__all__ = [
    "DaskmapError", "DoesNotFit", "FormatError", "LimitExceeded", "Machine", "Plan", "Ragged", "Run", "SparseArray",
    "Stencil", "Tensor", "WorkerLost", "__version__", "abs", "all", "any", "apply", "asarray", "compute", "concatenate",
    "conj", "cos", "diagonal", "einsum", "exp", "fft", "fori_loop", "from_function", "full", "gemm_batch", "jit",
    "linalg", "load", "local_cluster", "log", "matmul", "max", "maximum", "mean", "min", "minimum", "ones", "outer",
    "persist", "plan", "prod", "random", "reshape", "roll", "sign", "sin", "sqrt", "square", "stack", "std", "stencil",
    "sum", "symbol", "tanh", "tensordot", "trace", "transpose", "ttm", "var", "wait",
    "where", "while_loop", "zeros",
]  # fmt: skip
