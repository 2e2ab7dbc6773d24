"""Shrinks a tall matrix to a short one with the same R, by a tree of QR factorisations of its blocks of rows.

This is the TSQR of Demmel, Grigori, Hoemmen and Langou. Each level replaces each block by its R. The top square of the
matrix is left as it is, and leads the short matrix. Householder's signs depend only on those rows and on the inner
products of the others, so LAPACK gives the short matrix the signs that it would give the tall one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from daskmap.kernels.linalg.tsqr import Expand, FactorBlocks, RowBlocks
from daskmap.ops.indexing.slices import slice_along
from daskmap.ops.joining import concatenate
from daskmap.ops.linalg.steps import StepBuilder, as_matrix
from daskmap.ops.movement import reshape
from daskmap.program.op import DType, Role
from daskmap.program.row_spans import Groups
from daskmap.program.spans import Clipped
from daskmap.program.values import View

_LEAST_FAN_IN = 4
_SLOWDOWN = 1.3


class _Level(NamedTuple):
    """The factors of the blocks of one matrix."""

    blocks: RowBlocks
    matrix: View
    triangles: View
    bases: View | None


class Tree:
    """The tree over some matrices of equal height that stand side by side. It computes in one dtype."""

    def __init__(self, matrices: Sequence[View], count: int, dtype: DType, keeps_bases: bool) -> None:
        """There are `count` blocks at first. Unless it `keeps_bases`, `expand` factors those again."""
        self._dtype = dtype
        self._columns = columns = sum(matrix.shape[1] for matrix in matrices)
        blocks = RowBlocks(matrices[0].shape[0], count, skipped=columns)
        self._levels = [self._factor(list(map(as_matrix, matrices)), blocks, keeps_bases)]
        height = max(blocks.height, _LEAST_FAN_IN * columns)
        stack = reshape(self._levels[-1].triangles, (-1, columns))
        while stack.shape[0] > height:
            blocks = RowBlocks(stack.shape[0], count=-(-stack.shape[0] // height), skipped=0)
            self._levels.append(self._factor([stack], blocks, keeps_bases))
            stack = reshape(self._levels[-1].triangles, (-1, columns))
        tops = [slice_along(matrix, 0, slice(columns)) for matrix in matrices]
        top = concatenate(tops, 1, dtype) if len(tops) > 1 else tops[0]
        self.short = concatenate([top, stack], 0, dtype)
        """The matrix is this one, multiplied from the left by one with orthonormal columns."""

    def expand(self, weights: View, is_transposed: bool = False) -> View:
        """Return that matrix with orthonormal columns times `weights`, which has as many rows as the short one."""
        top = slice_along(weights, 0, slice(self._columns))
        weights = slice_along(weights, 0, slice(self._columns, None))
        first, *upper = self._levels
        for level in reversed(upper):
            weights = self._expand(level, weights, None, is_transposed=False)
        return self._expand(first, weights, top, is_transposed)

    def _factor(self, matrices: Sequence[View], blocks: RowBlocks, keeps_bases: bool) -> _Level:
        step = StepBuilder("qr of blocks", self._dtype)
        block = step.index(blocks.count, Role.PARALLEL)
        row = step.index(self._columns)
        column = step.index(self._columns)
        for matrix in matrices:
            rows = Groups(block, blocks.count, blocks.rows, blocks.count)
            step.read_as_stored(matrix, rows, step.index(matrix.shape[1]), copies=not keeps_bases)
        step.write(block, row, column, copies=5)
        if keeps_bases:
            step.write(block, column, step.index(self._columns + blocks.height))
        kernel = FactorBlocks(blocks, tuple(matrix.axes for matrix in matrices), self._dtype, keeps_bases)
        multiply_adds = 1.5 * blocks.rows * self._columns**2
        triangles, *bases = step.finish(kernel, multiply_adds, _SLOWDOWN)
        return _Level(blocks, matrices[0], triangles, bases[0] if bases else None)

    def _expand(self, level: _Level, weights: View, top: View | None, is_transposed: bool) -> View:
        blocks = level.blocks
        step = StepBuilder("expand blocks", self._dtype)
        row = step.index(blocks.rows, Role.PARALLEL)
        column = step.index(weights.shape[1], Role.PARALLEL if level.bases else Role.WHOLE)
        inner = step.index(self._columns)

        def blocks_of(extent: int) -> Groups:
            return Groups(row, blocks.rows, extent, blocks.count)

        multiply_adds: float = blocks.rows * self._columns * weights.shape[1]
        if level.bases:
            step.read(level.bases, blocks_of(blocks.count), inner, step.index(level.bases.shape[2]))
        else:
            step.read_as_stored(level.matrix, blocks_of(blocks.rows), inner, copies=1)
            multiply_adds += 1.5 * _SLOWDOWN * blocks.rows * self._columns**2
        step.read(weights, blocks_of(weights.shape[0]), column, copies=2)
        if not level.bases:
            step.read(level.triangles, blocks_of(blocks.count), step.index(self._columns), inner, copies=6)
        if top:
            step.read(top, Clipped(row, 0, self._columns), column)
        step.write(*((column, row) if is_transposed else (row, column)))
        kernel = Expand(blocks, None if level.bases else level.matrix.axes, is_transposed)
        (expanded,) = step.finish(kernel, multiply_adds)
        return expanded.select([1, 0]) if is_transposed else expanded
