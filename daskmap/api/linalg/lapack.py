"""Calls a function of LAPACK as one step of a program, on one device."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.linalg import Lapack
from daskmap.ops.apply import apply
from daskmap.program.box import Shape
from daskmap.program.op import Primitive
from daskmap.program.values import View


class _LapackCost(NamedTuple):
    flops: int
    """The flops of GEMM that take as long, for each m · n · min(m, n) of the matrix."""
    copies: int
    """The copies of each tensor that LAPACK works in."""


_COSTS = {
    "solve": _LapackCost(flops=2, copies=2),
    "inv": _LapackCost(flops=3, copies=3),
    "cholesky": _LapackCost(flops=1, copies=2),
    "det": _LapackCost(flops=2, copies=2),
    "slogdet": _LapackCost(flops=2, copies=2),
    "qr": _LapackCost(flops=8, copies=3),
    "eigh": _LapackCost(flops=20, copies=4),
    "eigvalsh": _LapackCost(flops=8, copies=2),
    "eig": _LapackCost(flops=200, copies=4),
    "eigvals": _LapackCost(flops=100, copies=2),
    "svd": _LapackCost(flops=60, copies=5),
}

_ALWAYS_COMPLEX = ("eig", "eigvals")
"""NumPy's results of these are real if they happen to be so, but a lazy result's dtype cannot depend on the data."""

_lapack = lru_cache(maxsize=None)(Lapack)  # Steps are merged only if their functions are one object.


def view_of_matrices(caller: str, a: TensorLike, must_be_square: bool = False) -> View:
    """Return the expression of a tensor, after checking that its last two axes are matrices."""
    view = view_of(a)
    if len(view.shape) < 2 or (must_be_square and view.shape[-1] != view.shape[-2]):
        kind = "square matrices" if must_be_square else "matrices"
        raise np.linalg.LinAlgError(f"{caller} takes {kind}, in the last two axes, and this has shape {view.shape}")
    return view


def call_lapack(name: str, operands: list[View], result_shapes: list[Shape], **options: Any) -> list[Tensor]:
    """Return the lazy results of the function of this name in `numpy.linalg`, which is one step on one device."""
    function = _lapack(name, tuple(options.items()))

    # A trial on 1 × 1 matrices lets NumPy settle the dtypes of the results, or refuse.
    trial = function(*(np.ones((1, 1), view.dtype) for view in operands))
    returns_tuple = isinstance(trial, tuple)
    dtypes = [each.dtype for each in trial] if returns_tuple else [trial.dtype]
    if name in _ALWAYS_COMPLEX:
        dtypes = [np.result_type(dtype, np.complex64) for dtype in dtypes]
    declared = list(zip(result_shapes, dtypes, strict=True))

    cost = _COSTS[name]
    shape = operands[0].shape
    flops = cost.flops * math.prod(shape) * min(shape[-2:])
    views = apply(
        function,
        operands,
        declared,
        returns_tuple,
        label=name,
        flops=flops,
        copies=cost.copies,
        primitive=Primitive.LINALG,
    )
    return [Tensor(view) for view in views]
