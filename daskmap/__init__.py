"""Tensor programs on Dask clusters, mapped onto nodes and their GPUs by an SMT solver."""

from daskmap import linalg
from daskmap.api import autoray as _autoray  # noqa: F401
from daskmap.api.batches import gemm_batch
from daskmap.api.clusters import local_cluster
from daskmap.api.creation import apply, asarray, from_function, full, load, ones, random, symbol, zeros
from daskmap.api.derived.joining import concatenate, stack
from daskmap.api.derived.products import diagonal, outer, trace
from daskmap.api.functions import (
    abs,
    all,
    any,
    conj,
    cos,
    einsum,
    exp,
    log,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    prod,
    reshape,
    roll,
    sign,
    sin,
    sqrt,
    square,
    std,
    sum,
    tanh,
    tensordot,
    transpose,
    var,
    where,
)
from daskmap.api.machine import Machine
from daskmap.api.plan import Plan, Run, plan
from daskmap.api.ragged import Ragged
from daskmap.api.running import compute, persist, wait
from daskmap.api.sparse_arrays import SparseArray
from daskmap.api.stencils import stencil
from daskmap.api.tensor import Tensor
from daskmap.api.ttm import ttm
from daskmap.errors import DaskmapError, DoesNotFit, FormatError, LimitExceeded, WorkerLost
from daskmap.frontend.stencil import Stencil
from daskmap.release import VERSION as __version__

__all__ = [
    "DaskmapError", "DoesNotFit", "FormatError", "LimitExceeded", "Machine", "Plan", "Ragged", "Run", "SparseArray",
    "Stencil", "Tensor", "WorkerLost", "__version__", "abs", "all", "any", "apply", "asarray", "compute", "concatenate",
    "conj", "cos", "diagonal", "einsum", "exp", "from_function", "full", "gemm_batch", "linalg", "load",
    "local_cluster", "log", "matmul", "max", "maximum", "mean", "min", "minimum", "ones", "outer", "persist", "plan",
    "prod", "random", "reshape", "roll", "sign", "sin", "sqrt", "square", "stack", "std", "stencil", "sum", "symbol",
    "tanh", "tensordot", "trace", "transpose", "ttm", "var", "wait", "where", "zeros",
]  # fmt: skip
