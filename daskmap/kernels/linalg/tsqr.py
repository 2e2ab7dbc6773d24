"""The kernels of the QR factorisation of a tall matrix by blocks of rows.

The Q of a block is `I - V @ S`, cut to the block's columns. V has the Householder vectors, and S is a square. The
*basis* that stands for Q has the rows of S, and then those of V. Multiplying Q out would add a fifth to the flops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.formula import fill
from daskmap.kernels.linalg import tiles
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.program.access import Axes
from daskmap.program.box import Box, clip_range
from daskmap.program.op import Array, DType

_SLAB_ELEMENTS = 1 << 20
_SLAB_SQUARES = 32
"""A slab has at least so many times the rows of the triangle that is factored again with it."""
_ROUNDING_ERRORS = 256
"""Two triangles agree if they differ by at most so many units in the last place of their largest element."""


@dataclass(frozen=True, slots=True)
class RowBlocks:
    """The rows of a matrix, cut evenly into blocks."""

    rows: int
    count: int
    skipped: int
    """So many rows at the top belong to no block."""

    @property
    def height(self) -> int:
        """The rows of the largest block."""
        return -(-self.rows // self.count)

    def start(self, block: int) -> int:
        return block * self.rows // self.count

    def rows_of(self, block: int) -> range:
        return range(max(self.start(block), self.skipped), self.start(block + 1))

    def touched_by(self, rows: range) -> range:
        first, last = (((row + 1) * self.count - 1) // self.rows for row in (rows[0], rows[-1]))
        return range(first, last + 1)


def _copy_side_by_side(matrices: Sequence[Array], rows: slice, target: Array) -> None:
    column = 0
    for matrix in matrices:
        copy(matrix[rows], target[:, column : column + matrix.shape[1]])
        column += matrix.shape[1]


@dataclass(frozen=True, slots=True)
class ReduceToTriangle:
    """Gives the R of its rows of some matrices that stand side by side. It takes in a slab of rows at a time."""

    blocks: RowBlocks
    operands: tuple[Axes, ...]
    dtype: DType

    def __call__(self, box: Box, *operands: Array) -> Array:
        matrices = list(map(permute, operands, self.operands))
        columns = sum(matrix.shape[1] for matrix in matrices)
        triangle = namespace_of(*operands).zeros((columns, columns), self.dtype)
        first = max(self.blocks.skipped - self.blocks.start(box[0].start), 0)
        slab_rows = max(_SLAB_ELEMENTS // columns, _SLAB_SQUARES * columns)
        for start in range(first, len(matrices[0]), slab_rows):
            stop = min(start + slab_rows, len(matrices[0]))
            panel = tiles.empty((columns, columns + stop - start), triangle).T
            copy(triangle, panel[:columns])
            _copy_side_by_side(matrices, slice(start, stop), panel[columns:])
            _, triangle = tiles.factor_reflectors(panel)
        return triangle


def merge_triangles(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    """Return the R of two triangles, one above the other. Their order changes only its signs."""
    side = len(first[0])
    panel = tiles.empty((side, 2 * side), first[0]).T
    copy(first[0], panel[:side])
    copy(second[0], panel[side:])
    return tiles.factor_reflectors(panel)[1:]


def _factor_block(matrix: Array, rows: range, first_row: int, basis: Array) -> Array:
    """Factor some rows of a matrix that starts at `first_row`. Fill the basis, and return R."""
    columns = matrix.shape[1]
    vectors = basis[columns : columns + len(rows)]
    copy(matrix[rows.start - first_row : rows.stop - first_row], vectors)
    coupling, triangle = tiles.factor_reflectors(vectors)
    tiles.multiply(coupling, tiles.adjoint(vectors[:columns]), basis[:columns])
    fill(basis[columns + len(rows) :], 0)
    return triangle


@dataclass(frozen=True, slots=True)
class FactorBlocks:
    """Gives the R of each block, and if it `keeps_bases` also each transposed basis."""

    blocks: RowBlocks
    axes: Axes
    dtype: DType
    keeps_bases: bool

    def __call__(self, box: Box, tile: Array) -> Array | tuple[Array, Array]:
        numbers = box[0]
        matrix = permute(tile, self.axes)
        columns = matrix.shape[1]
        triangles = aligned_empty((len(numbers), columns, columns), self.dtype, on_gpu(tile))
        bases = tiles.empty((len(numbers) if self.keeps_bases else 1, columns, columns + self.blocks.height), triangles)
        first_row = self.blocks.start(numbers.start)
        for position, number in enumerate(numbers):
            basis = bases[position if self.keeps_bases else 0].T
            copy(_factor_block(matrix, self.blocks.rows_of(number), first_row, basis), triangles[position])
        return (triangles, bases) if self.keeps_bases else triangles


@dataclass(frozen=True, slots=True)
class _Unfolding:
    """Makes the rows of a box from the blocks that it touches. The rows that no block has are its last tile."""

    blocks: RowBlocks
    is_transposed: bool

    def __call__(self, box: Box, *operands: Array) -> Array:
        rows, columns, *_ = box
        shape = (len(rows), len(columns))
        result = tiles.empty(shape[::-1], operands[0]).T if self.is_transposed else tiles.empty(shape, operands[0])
        if skipped := clip_range(rows, 0, self.blocks.skipped):
            copy(operands[-1], result[: len(skipped)])
        for position, number in enumerate(self.blocks.touched_by(rows)):
            own = self.blocks.rows_of(number)
            if wanted := clip_range(rows, own.start, own.stop):
                target = result[wanted.start - rows.start : wanted.stop - rows.start]
                self._fill(target, position, wanted.start - own.start, operands)
        return result.T if self.is_transposed else result

    def _fill(self, target: Array, position: int, first_row: int, operands: Sequence[Array]) -> None:
        """Write a block's rows from this one on. The block has this position in the tiles."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Expand(_Unfolding):
    """Multiplies each block's Q by its own rows of a small matrix. It takes the bases, and those weights."""

    def _fill(self, target: Array, position: int, first_row: int, operands: Sequence[Array]) -> None:
        bases, weights, *_ = operands
        _multiply_rows(bases[position].T, first_row, _square_at(weights, position, bases.shape[1]), target)


@dataclass(frozen=True, slots=True)
class JoinBlocks(_Unfolding):
    """Lays the results of `ExpandAgain` end to end."""

    def _fill(self, target: Array, position: int, first_row: int, operands: Sequence[Array]) -> None:
        copy(operands[0][position, first_row : first_row + len(target)], target)


@dataclass(frozen=True, slots=True)
class ExpandAgain:
    """Does as `Expand` does, but factors each block anew. Its boxes are whole blocks, so none is factored twice."""

    blocks: RowBlocks
    axes: Axes

    def __call__(self, box: Box, tile: Array, weights: Array, triangles: Array) -> Array:
        numbers, columns, *_ = box
        matrix = permute(tile, self.axes)
        products = tiles.zeros((len(numbers), self.blocks.height, len(columns)), weights)
        for position, number in enumerate(numbers):
            rows = self.blocks.rows_of(number)
            basis = _basis_again(matrix, rows, self.blocks.start(numbers.start), triangles[position])
            _multiply_rows(basis, 0, _square_at(weights, position, matrix.shape[1]), products[position, : len(rows)])
        return products


def _square_at(weights: Array, position: int, side: int) -> Array:
    """Return the rows of the weights that go with one block's R."""
    return weights[position * side : (position + 1) * side]


def _multiply_rows(basis: Array, first_row: int, weights: Array, target: Array) -> None:
    """Fill the target with the rows of `Q @ weights` from this one on."""
    columns = len(weights)
    reflected = tiles.zeros(weights.shape, weights)
    tiles.subtract_product(reflected, basis[:columns], weights)
    tiles.multiply(basis[columns + first_row :][: len(target)], reflected, target)
    from_identity = weights[first_row:][: len(target)]
    if top := len(from_identity):
        combine("add", target[:top], from_identity, out=target[:top])


def _basis_again(matrix: Array, rows: range, first_row: int, triangle: Array) -> Array:
    """Return the basis of a block, after checking that it goes with the R that the first pass found."""
    basis = tiles.empty((len(triangle), len(triangle) + len(rows)), triangle).T
    again = to_device(_factor_block(matrix, rows, first_row, basis), gpu=False)
    first = to_device(triangle, gpu=False)
    tolerance = _ROUNDING_ERRORS * np.finfo(first.dtype).eps
    if abs(again - first).max() > tolerance * abs(first).max():
        raise np.linalg.LinAlgError(
            "a block of the matrix gave other factors when it was read again. Either it has changed, or it lacks "
            "full rank and the devices round differently. With more memory, its first factors would be kept."
        )
    return basis
