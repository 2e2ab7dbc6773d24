"""Tensor programs on Dask clusters, mapped onto nodes and their GPUs by an SMT solver."""

from daskmap.api.batches import gemm_batch
from daskmap.api.creation import apply, asarray, from_function, load, symbol
from daskmap.api.functions import (
    abs,
    all,
    any,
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
from daskmap.api.machine import Machine, local_cluster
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
    "DaskmapError",
    "DoesNotFit",
    "FormatError",
    "LimitExceeded",
    "Machine",
    "Plan",
    "Ragged",
    "Run",
    "SparseArray",
    "Stencil",
    "Tensor",
    "WorkerLost",
    "__version__",
    "abs",
    "all",
    "any",
    "apply",
    "asarray",
    "compute",
    "cos",
    "einsum",
    "exp",
    "from_function",
    "gemm_batch",
    "load",
    "local_cluster",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "persist",
    "plan",
    "prod",
    "reshape",
    "roll",
    "sign",
    "sin",
    "sqrt",
    "square",
    "std",
    "stencil",
    "sum",
    "symbol",
    "tanh",
    "tensordot",
    "transpose",
    "ttm",
    "var",
    "wait",
    "where",
]  # fmt: skip
