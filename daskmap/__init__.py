"""Tensor programs on Dask clusters, mapped onto nodes and their GPUs by an SMT solver."""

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
from daskmap.api.running import compute, persist, wait
from daskmap.api.tensor import Tensor
from daskmap.errors import DaskmapError, DoesNotFit, FormatError, LimitExceeded, WorkerLost

__version__ = "0.1.0"

__all__ = [
    "DaskmapError", "DoesNotFit", "FormatError", "LimitExceeded", "Machine", "Plan", "Run", "Tensor", "WorkerLost",
    "abs", "all", "any", "apply", "asarray", "compute", "cos", "einsum", "exp", "from_function", "load",
    "local_cluster", "log", "matmul", "max", "maximum", "mean", "min", "minimum", "persist", "plan", "prod", "reshape",
    "roll", "sign", "sin", "sqrt", "square", "std", "sum", "symbol", "tanh", "tensordot", "transpose", "var", "wait",
    "where",
]  # fmt: skip
