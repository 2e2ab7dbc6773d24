"""Batches of products of unequal sizes, as a step of a program."""

from functools import partial
from typing import Any

import numpy as np

from daskmap.api.batches.ragged import BatchLike, Ragged, flat_view, matrices_of
from daskmap.api.tensor import Tensor
from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, Packed
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.ops import gemm_batch as ops
from daskmap.program.op import DType

RESULTS_HAVE = "the products have"


def gemm_batch(
    As: BatchLike,
    Bs: BatchLike,
    Cs: BatchLike = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Ragged:
    """`alpha * As[i] @ Bs[i] + beta * Cs[i]` for each i, as a lazy Ragged. As in BLAS, `beta=0` does not read `Cs`.

    Each operand is a Ragged, a list of matrices, or an array of three axes.
    """
    ops.check_scaling(alpha, beta, Cs is not None)
    a, b = matrices_of(As, "As"), matrices_of(Bs, "Bs")
    pairs = pairs_of(a, b, transpose_a, transpose_b)
    if (c := None if Cs is None else matrices_of(Cs, "Cs")) is not None:
        pairs.results.expect(c.shapes, "Cs", RESULTS_HAVE)
    addend = None if c is None else flat_view(c, "Cs")
    view = ops.gemm_batch(pairs, flat_view(a, "As"), flat_view(b, "Bs"), addend, alpha, beta)
    lazy = Ragged._of(Packed(Tensor(view), pairs.results))
    if all(each is None or (not is_lazy(each) and each.device is None) for each in (a, b, c)):
        lazy._eagerly = partial(_multiplied, pairs, view.dtype, a, b, c, alpha, beta)
    return lazy


def _multiplied(
    pairs: Pairs, dtype: DType, a: Matrices, b: Matrices, c: Matrices | None, alpha: Any, beta: Any
) -> Ragged:
    out = aligned_empty([pairs.results.size], dtype)
    Batch(pairs, dtype, gpu=False)(a, b, scaling_of(dtype, alpha, beta, c), out)
    return Ragged._of(Packed(out, pairs.results))


def pairs_of(a: Matrices, b: Matrices, transpose_a: Any, transpose_b: Any) -> Pairs:
    for name, given in (("transpose_a", transpose_a), ("transpose_b", transpose_b)):
        if not isinstance(given, int | np.bool_):
            raise TypeError(f"{name} must be True or False for the whole batch, not {type(given).__name__}")
    return Pairs(a.shapes, b.shapes, (bool(transpose_a), bool(transpose_b))).checked()


def scaling_of(dtype: DType, alpha: Any, beta: Any, c: Matrices | None) -> Scaling:
    return Scaling(dtype.type(alpha), dtype.type(beta), None if c is None or beta == 0 else c.packed(dtype).data)


def is_lazy(matrices: Matrices) -> bool:
    return isinstance(matrices, Packed) and isinstance(matrices.data, Tensor)
