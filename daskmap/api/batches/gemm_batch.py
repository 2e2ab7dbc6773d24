"""Batches of products of unequal sizes, as a step of a program."""

from functools import partial
from typing import Any

import numpy as np

from daskmap.api.batches.ragged import BatchLike, Ragged, flat_view, matrices_of
from daskmap.api.tensor import Tensor
from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, PackedMatrices
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.ops import gemm_batch as ops
from daskmap.program.op import DType

RESULTS_HAVE = "the products have"
"""How an error introduces the shapes that `Cs` or `out` should have had."""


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
    """Multiply many pairs of matrices of unequal sizes: `alpha * As[i] @ Bs[i] + beta * Cs[i]` for each `i`.

    The batch is cut between products, at equal work. A product is never cut, so give one that dwarfs the others to `@`.
    `daskmap.prepared.GemmBatch` is the eager form.

    Extents of 0 and empty batches are allowed. Operands from the client go straight to their devices, and of a
    persisted operand only the matrices that another device needs are moved. A list that holds Tensors, or arrays that
    are neither NumPy's nor CuPy's, is counted on one device by the plan.

    Parameters
    ----------
    As, Bs : Ragged, list of matrices, or array of three axes
        The factors. A `Ragged` costs no Python time for each matrix. In a list of Tensors each matrix is a step of the
        program, which suits tens of them.
    Cs : Ragged, list of matrices, or array of three axes, optional
        The matrices to add, in the shapes of the products.
    alpha : scalar, default 1
        The factor of the products.
    beta : scalar, default 0
        The factor of `Cs`. As in BLAS, `beta=0` does not read them.
    transpose_a, transpose_b : bool, default False
        Whether to transpose every matrix of `As`, or of `Bs`. It does not conjugate.

    Returns
    -------
    Ragged
        The lazy results, in NumPy's dtype for that formula.

    Examples
    --------
    >>> As = [np.ones((1, 2)), np.ones((2, 3))]
    >>> Bs = [np.ones((2, 2)), np.ones((3, 1))]
    >>> products = dm.gemm_batch(As, Bs, alpha=10).compute()
    >>> products[0]
    array([[20., 20.]])
    >>> products[1].shape
    (2, 1)
    """
    ops.check_scaling(alpha, beta, Cs is not None)
    a = matrices_of(As, "As")
    b = matrices_of(Bs, "Bs")
    pairs = pairs_of(a, b, transpose_a, transpose_b)
    c = None
    addend = None
    if Cs is not None:
        c = matrices_of(Cs, "Cs")
        pairs.results.expect(c.shapes, "Cs", RESULTS_HAVE)
        addend = flat_view(c, "Cs")
    view = ops.gemm_batch(pairs, flat_view(a, "As"), flat_view(b, "Bs"), addend, alpha, beta)
    products = Ragged._of(PackedMatrices(Tensor(view), pairs.results))
    if all(each is None or _is_in_host_memory(each) for each in (a, b, c)):
        products._compute_eagerly = partial(_multiply_now, pairs, view.dtype, a, b, c, alpha, beta)
    return products


def pairs_of(a: Matrices, b: Matrices, transpose_a: Any, transpose_b: Any) -> Pairs:
    """Return the shapes of the products, after checking that each pair of matrices can be multiplied."""
    for name, given in (("transpose_a", transpose_a), ("transpose_b", transpose_b)):
        if not isinstance(given, int | np.bool_):
            raise TypeError(f"{name} must be True or False for the whole batch, not {type(given).__name__}")
    return Pairs(a.shapes, b.shapes, (bool(transpose_a), bool(transpose_b))).validate()


def scaling_of(dtype: DType, alpha: Any, beta: Any, c: Matrices | None) -> Scaling:
    """Return the kernel's `alpha`, `beta` and `c` in this dtype. With `beta=0` it has no `c`, which is not read."""
    addend = None if c is None or beta == 0 else c.pack(dtype).data
    return Scaling(dtype.type(alpha), dtype.type(beta), addend)


def is_lazy(matrices: Matrices) -> bool:
    """Return whether the matrices lie in a Tensor, and not in arrays."""
    return isinstance(matrices, PackedMatrices) and isinstance(matrices.data, Tensor)


def _is_in_host_memory(matrices: Matrices) -> bool:
    return not is_lazy(matrices) and matrices.device is None


def _multiply_now(
    pairs: Pairs, dtype: DType, a: Matrices, b: Matrices, c: Matrices | None, alpha: Any, beta: Any
) -> Ragged:
    """Multiply NumPy matrices in this process, without a plan."""
    out = aligned_empty([pairs.results.size], dtype)
    batch = Batch(pairs, dtype, gpu=False)
    batch(a, b, scaling_of(dtype, alpha, beta, c), out)
    return Ragged._of(PackedMatrices(out, pairs.results))
