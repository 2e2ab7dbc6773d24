"""The kernels of the blocked Cholesky factorisation, whose tiles are *folded*: they have rows by block and by place."""

import math
from dataclasses import dataclass

from daskmap.kernels.arrays import permute
from daskmap.kernels.assembly import OverwritingKernel
from daskmap.kernels.formula import fill
from daskmap.kernels.linalg.tiles import adjoint, empty, solve_in_place, subtract_product, zeros
from daskmap.kernels.transpose import as_contiguous, contiguous_copy, copy, reshape_tile
from daskmap.program.access import Axes
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array


def _unfolded(tile: Array) -> Array:
    """Return a tile as a matrix, whose rows are its first two axes."""
    return reshape_tile(tile, (tile.shape[0] * tile.shape[1], math.prod(tile.shape[2:])))


@dataclass(frozen=True, slots=True)
class FoldRows:
    """Gives the rows of a matrix by block. It is a view, unless rows of zeros must fill the last blocks."""

    axes: Axes

    def __call__(self, box: Box, tile: Array) -> Array:
        matrix = permute(tile, self.axes)
        blocks, places, columns = shape_of(box)
        if len(matrix) < blocks * places:
            padded = zeros((blocks * places, columns), matrix)
            copy(matrix, padded[: len(matrix)])
            matrix = padded
        return matrix.reshape(blocks, places, columns)


def pack_panels(box: Box, *parts: Array) -> Array:
    """Join panels along a new third axis. A part may have that axis already."""
    stacks = [part if part.ndim == 4 else part[:, :, None] for part in parts]
    blocks, places, _, columns = stacks[0].shape
    packed = empty((blocks, places, sum(stack.shape[2] for stack in stacks), columns), stacks[0])
    start = 0
    for stack in stacks:
        copy(stack, packed[:, :, start : start + stack.shape[2]])
        start += stack.shape[2]
    return packed


@dataclass(frozen=True, slots=True)
class UpdatePanel(OverwritingKernel):
    """Subtracts from a panel what the earlier ones contribute. Each of those gives two tiles: its rows, and its top.

    The fourth index runs along their columns, and only the box that starts that sum takes the panel itself.
    """

    def __call__(self, box: Box, panel: Array, *earlier: Array) -> Array:
        return self.overwrite(box, contiguous_copy(panel), *earlier)

    def overwrite(self, box: Box, tile: Array, *others: Array) -> Array:
        total = as_contiguous(tile)
        if box[3].start:
            fill(total, 0)
        for rows, top in zip(others[::2], others[1::2], strict=True):
            right = adjoint(_unfolded(top))
            if rows.flags.c_contiguous:
                subtract_product(_unfolded(total), _unfolded(rows), right)
            else:  # Unfolding it all at once would take a copy.
                for block in range(len(rows)):
                    subtract_product(total[block], _unfolded(rows[block : block + 1]), right)
        return total


def divide_panel(box: Box, panel: Array, triangle: Array) -> Array:
    """Return a panel of the factor. Its first block is the triangle, and the others are divided by its adjoint."""
    _, places, *_ = box
    factor = empty(panel.shape, panel)
    copy(triangle[places.start : places.stop], factor[0])
    copy(panel[1:], factor[1:])
    solve_in_place(adjoint(triangle).T, _unfolded(factor[1:]).T, is_lower=True)
    return factor


@dataclass(frozen=True, slots=True)
class JoinPanels:
    """Makes the lower triangle from its panels. The rows of each arrive unfolded, as far as the box has them."""

    width: int

    def __call__(self, box: Box, *panels: Array) -> Array:
        rows, columns = box
        triangle = zeros(shape_of(box), panels[0])
        for number, panel in enumerate(panels):
            top = max(number * self.width - rows.start, 0)
            left = max(number * self.width - columns.start, 0)
            if panel.size:
                copy(panel, triangle[top:, left : left + panel.shape[1]])
        return triangle
