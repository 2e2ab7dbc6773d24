"""Factorises block-diagonal matrices sector by sector, with NumPy's shapes and orders.

Each function returns None for a matrix that it leaves to the dense algorithms.
"""

from typing import Any

import numpy as np

from daskmap.api.data_shapes import has_data
from daskmap.api.symmetry.tensor import SymmetricTensor
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.gemm_batch import KERNEL_DTYPES
from daskmap.ops.symmetry.factorisations import Factors, Sectors
from daskmap.program.items import Ints
from daskmap.program.values import View


def _sectors_of(a: TensorLike) -> Sectors | None:
    if not isinstance(a, SymmetricTensor):
        return None
    matrix: Any = a.astype(float) if a.dtype.kind in "biu" else a
    return Sectors.of(matrix._symmetric) if matrix.dtype.char in KERNEL_DTYPES else None


def _values_of(factors: Factors) -> Tensor:
    return Tensor(factors.values())


def _settle(factors: Factors) -> tuple[Factors, Any] | None:
    """Factorise now, and return the values too. The order of those decides the charges of the new axis."""
    stacks = View.of(factors.stacks)
    if not has_data(stacks):
        return None
    kept = factors.with_stacks(view_of(Tensor(stacks).persist()).value)
    return kept, _values_of(kept).compute()


def _no_vectors(sectors: Sectors) -> Ints:
    return np.zeros_like(sectors.ranks)


def qr(a: TensorLike, mode: str) -> tuple[Tensor, Tensor] | None:
    sectors = _sectors_of(a)
    if not sectors:
        return None
    count = a.shape[0] if mode == "complete" else min(a.shape)
    factors = Factors.of("qr", sectors, sectors.share_out(0, count), sectors.ranks)
    order = np.argsort(factors.pivots())  # So that R is upper triangular.
    return SymmetricTensor(factors.vectors(0, order)), SymmetricTensor(factors.vectors(1, order, like=0).select([1, 0]))


def svd(a: TensorLike, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor] | None:
    sectors = _sectors_of(a)
    if not sectors:
        return None
    left, right = (sectors.share_out(side, a.shape[side] if full_matrices else min(a.shape)) for side in range(2))
    if not (settled := _settle(Factors.of("svd", sectors, left, right))):
        return None
    factors, values = settled
    order = np.argsort(-values, kind="stable")
    in_order = Tensor(view_of(np.pad(values[order], (0, min(a.shape) - len(values)))))
    return (
        SymmetricTensor(factors.vectors(0, order)),
        in_order,
        SymmetricTensor(factors.vectors(1, order).select([1, 0])),
    )


def svdvals(a: TensorLike) -> Tensor | None:
    sectors = _sectors_of(a)
    if not sectors:
        return None
    values: Any = _values_of(Factors.of("svd", sectors, _no_vectors(sectors), _no_vectors(sectors)))
    return np.pad(np.sort(values)[::-1], (0, min(a.shape) - len(values)))  # type: ignore[return-value]


def eigh(a: TensorLike, uplo: str) -> tuple[Tensor, Tensor] | None:
    sectors = _sectors_of(a)
    if not sectors or not sectors.is_on_the_diagonal or uplo not in ("L", "U"):
        return None
    if not (settled := _settle(Factors.of("eigh", sectors, sectors.ranks, _no_vectors(sectors), uplo == "L"))):
        return None
    factors, values = settled
    order = np.argsort(values, kind="stable")
    return Tensor(view_of(values[order])), SymmetricTensor(factors.vectors(0, order))


def eigvalsh(a: TensorLike, uplo: str) -> Tensor | None:
    sectors = _sectors_of(a)
    if not sectors or not sectors.is_on_the_diagonal or uplo not in ("L", "U"):
        return None
    values: Any = _values_of(Factors.of("eigh", sectors, _no_vectors(sectors), _no_vectors(sectors), uplo == "L"))
    return np.sort(values)  # type: ignore[return-value]
