"""Multiplies parts of packed matrices: many small ones as a batch, and others by a call of BLAS each."""

from collections.abc import Callable

import numpy as np

from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Submatrices, submatrix
from daskmap.kernels.gemm_batch.reference import multiply_into
from daskmap.kernels.gemm_batch.shapes import Pairs, Shapes, Transposes
from daskmap.kernels.transfer import to_device
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType

_LEAST_BATCH = 8
"""Fewer products do not repay scheduling a batch."""

Multiplier = Callable[[Array, Array, Array], None]
"""Takes the flat arrays of the two factors, and writes the products end to end into a third."""


def multiplier_for(left: Ints, right: Ints, transposes: Transposes, dtype: DType, gpu: bool) -> Multiplier:
    """Each table has a row for each product: its start, the step between its rows, and its rows and columns.

    The flat arrays must have a row to spare at their ends.
    """
    if len(left) < _LEAST_BATCH and dtype.kind in "fc":
        return _OneByOne(left, right, transposes)
    return _Batched(left, right, transposes, dtype, gpu)


class _OneByOne:
    def __init__(self, left: Ints, right: Ints, transposes: Transposes) -> None:
        self._pairs = list(zip(left.tolist(), right.tolist(), strict=True))
        self._transposes = transposes

    def __call__(self, left: Array, right: Array, out: Array) -> None:
        start = 0
        for pair in self._pairs:
            a, b = map(_matrix, (left, right), pair, self._transposes)
            stop = start + a.shape[0] * b.shape[1]
            multiply_into(a, b, out[start:stop].reshape(a.shape[0], b.shape[1]))
            start = stop


def _matrix(flat: Array, place: list[int], is_transposed: bool) -> Array:
    matrix = submatrix(flat, *place)
    return matrix.T if is_transposed else matrix


class _Batched:
    def __init__(self, left: Ints, right: Ints, transposes: Transposes, dtype: DType, gpu: bool) -> None:
        shapes = [Shapes.of(table[:, 2:]) for table in (left, right)]
        places = [np.column_stack([table[:, :2], np.ones(len(table), int)]) * dtype.itemsize for table in (left, right)]
        self._operands = [(own, table, to_device(table, gpu)) for own, table in zip(shapes, places, strict=True)]
        self._batch = Batch(Pairs(shapes[0], shapes[1], transposes), dtype, gpu)

    def __call__(self, left: Array, right: Array, out: Array) -> None:
        self._batch(Submatrices(left, *self._operands[0]), Submatrices(right, *self._operands[1]), Scaling(), out)
