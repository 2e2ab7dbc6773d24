"""Shrinks a tall matrix to a short one with the same R, by a tree of QR factorisations of its blocks of rows.

This is the TSQR of Demmel, Grigori, Hoemmen and Langou. Each level replaces each block by its R. The top square of the
matrix is left as it is, and leads the short matrix. Householder's signs depend only on those rows and on the inner
products of the others, so LAPACK gives the short matrix the signs that it would give the tall one.

For vectors, a device also keeps a square for each of its blocks. If the blocks' own factors do not fit, each block is
read and factored again. For m rows of n columns on p devices, that takes about 10 n √(m n / p) elements on each.
"""

from collections.abc import Sequence
from typing import NamedTuple

from daskmap.kernels.linalg.tsqr import (
    Expand,
    ExpandAgain,
    FactorBlocks,
    JoinBlocks,
    ReduceToTriangle,
    RowBlocks,
    merge_triangles,
)
from daskmap.ops.indexing.slices import slice_along
from daskmap.ops.joining import concatenate
from daskmap.ops.linalg.steps import StepBuilder, as_matrix
from daskmap.ops.movement import reshape
from daskmap.program.op import DType, Role
from daskmap.program.row_spans import Groups
from daskmap.program.spans import Clipped
from daskmap.program.values import View

_ROUND_COUNTS = (13_440, 840, 24, 2)
"""Many numbers of devices divide these, so the blocks can follow the cuts of an operand that lies evenly."""
_LEAST_FAN_IN = 4
_SLOWDOWN = 1.3


class _Level(NamedTuple):
    """The factors of the blocks of one matrix."""

    blocks: RowBlocks
    matrix: View
    triangles: View
    bases: View | None


def shorten(matrices: Sequence[View], dtype: DType) -> View:
    """Return the short matrix of tall ones that stand side by side, where Q is not wanted.

    The triangles then merge as the terms of a sum do, so the memory does not grow with the rows.
    """
    matrices = list(map(as_matrix, matrices))
    rows = matrices[0].shape[0]
    columns = sum(matrix.shape[1] for matrix in matrices)
    most_blocks = rows // (2 * columns)
    count = most_blocks - most_blocks % next(each for each in _ROUND_COUNTS if each <= most_blocks)
    step = StepBuilder("reduce to triangle", dtype, merge_triangles)
    block = step.index(count, Role.REDUCED)
    for matrix in matrices:
        step.read_as_stored(matrix, Groups(block, count, rows, count), step.index(matrix.shape[1]), copies=1)
    step.write(step.index(columns), step.index(columns), copies=7)
    kernel = ReduceToTriangle(RowBlocks(rows, count, columns), tuple(matrix.axes for matrix in matrices), dtype)
    (triangle,) = step.finish(kernel, 1.5 * rows * columns**2, _SLOWDOWN)
    tops = [slice_along(matrix, 0, slice(columns)) for matrix in matrices]
    return concatenate([concatenate(tops, 1, dtype) if len(tops) > 1 else tops[0], triangle], 0, dtype)


class Tree:
    """The tree over a tall matrix, which keeps what it takes to multiply by Q. It computes in one dtype."""

    def __init__(self, matrix: View, count: int, dtype: DType, keeps_bases: bool) -> None:
        """There are `count` blocks at first. Unless it `keeps_bases`, `expand` factors those again."""
        self._dtype = dtype
        self._columns = columns = matrix.shape[1]
        blocks = RowBlocks(matrix.shape[0], count, skipped=columns)
        self._levels = [self._factor(as_matrix(matrix), blocks, keeps_bases)]
        height = max(blocks.height, _LEAST_FAN_IN * columns)
        stack = reshape(self._levels[-1].triangles, (-1, columns))
        while stack.shape[0] > height:
            blocks = RowBlocks(stack.shape[0], count=-(-stack.shape[0] // height), skipped=0)
            self._levels.append(self._factor(stack, blocks, keeps_bases))
            stack = reshape(self._levels[-1].triangles, (-1, columns))
        self.short = concatenate([slice_along(matrix, 0, slice(columns)), stack], 0, dtype)
        """The matrix is this one, multiplied from the left by one with orthonormal columns."""

    def expand(self, weights: View, is_transposed: bool = False) -> View:
        """Return that matrix with orthonormal columns times `weights`, which has as many rows as the short one."""
        top = slice_along(weights, 0, slice(self._columns))
        weights = slice_along(weights, 0, slice(self._columns, None))
        first, *upper = self._levels
        for level in reversed(upper):
            weights = self._expand(level, weights, None, is_transposed=False)
        return self._expand(first, weights, top, is_transposed)

    def _factor(self, matrix: View, blocks: RowBlocks, keeps_bases: bool) -> _Level:
        step = StepBuilder("qr of blocks", self._dtype)
        block = step.index(blocks.count, Role.PARALLEL)
        row = step.index(self._columns)
        column = step.index(self._columns)
        rows = Groups(block, blocks.count, blocks.rows, blocks.count)
        step.read_as_stored(matrix, rows, column, copies=not keeps_bases)
        step.write(block, row, column, copies=5)
        if keeps_bases:
            step.write(block, column, step.index(self._columns + blocks.height))
        kernel = FactorBlocks(blocks, matrix.axes, self._dtype, keeps_bases)
        multiply_adds = 1.5 * blocks.rows * self._columns**2
        triangles, *bases = step.finish(kernel, multiply_adds, _SLOWDOWN)
        return _Level(blocks, matrix, triangles, bases[0] if bases else None)

    def _expand(self, level: _Level, weights: View, top: View | None, is_transposed: bool) -> View:
        blocks = level.blocks
        step = StepBuilder("expand blocks" if level.bases else "join blocks", self._dtype)
        row = step.index(blocks.rows, Role.PARALLEL)
        column = step.index(weights.shape[1], Role.PARALLEL)
        block = Groups(row, blocks.rows, blocks.count, blocks.count)
        if level.bases:
            step.read(level.bases, block, *map(step.index, level.bases.shape[1:]))
            step.read(weights, Groups(row, blocks.rows, weights.shape[0], blocks.count), column, copies=2)
        else:
            step.read(self._expand_again(level, weights), block, step.index(blocks.height), column)
        if top:
            step.read(top, Clipped(row, 0, self._columns), column)
        step.write(*((column, row) if is_transposed else (row, column)))
        if level.bases:
            (expanded,) = step.finish(Expand(blocks, is_transposed), blocks.rows * self._columns * weights.shape[1])
        else:
            (expanded,) = step.finish(JoinBlocks(blocks, is_transposed))
        return expanded.select([1, 0]) if is_transposed else expanded

    def _expand_again(self, level: _Level, weights: View) -> View:
        blocks = level.blocks
        step = StepBuilder("expand blocks anew", self._dtype)
        block = step.index(blocks.count, Role.PARALLEL)
        column = step.index(weights.shape[1])
        inner = step.index(self._columns)
        step.read_as_stored(level.matrix, Groups(block, blocks.count, blocks.rows, blocks.count), inner, copies=1)
        step.read(weights, Groups(block, blocks.count, weights.shape[0], blocks.count), column, copies=2)
        step.read(level.triangles, block, step.index(self._columns), inner, copies=6)
        step.write(block, step.index(blocks.height), column)
        multiply_adds = blocks.rows * self._columns * (1.5 * self._columns + weights.shape[1])
        (products,) = step.finish(ExpandAgain(blocks, level.matrix.axes), multiply_adds, _SLOWDOWN)
        return products
