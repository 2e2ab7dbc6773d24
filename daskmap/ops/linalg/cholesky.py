"""The Cholesky factorisation by panels of columns, each of which is computed from those to its left.

Panels get shorter, so cutting their rows evenly would move rows between devices at each panel. They are *folded*
instead: one axis counts square blocks, and another the places within a block. Cutting the places gives each device the
same rows of every panel, as ScaLAPACK's cyclic layout does.
"""

import math
from collections.abc import Sequence

from daskmap.kernels.linalg.cholesky import FoldRows, JoinPanels, UpdatePanel, divide_panel, pack_panels
from daskmap.kernels.linalg.whole import Lapack, OnMatrices
from daskmap.ops.linalg.steps import StepBuilder, as_matrix, conjugate_copies
from daskmap.program.op import Role
from daskmap.program.row_spans import Rows, Unfolded
from daskmap.program.spans import Affine, Clipped
from daskmap.program.values import View

_FEW_PANELS = 16
_PANELS_PER_PACK = 4


def cholesky(matrix: View, width: int) -> View:
    """Return the lower factor, by panels of this width."""
    side = matrix.shape[0]
    count = -(-side // width)
    folded = fold_rows(matrix, count, width)
    panels = []
    earlier: list[View] = []
    for number, start in enumerate(range(0, side, width)):
        # The mapper's work grows with the operands of a step, so earlier panels are packed together. A few panels
        # are copied once each, and many are all kept in one tensor.
        if count > _FEW_PANELS and earlier:
            earlier = [_pack(earlier, blocks=count - number)]
        elif number % _PANELS_PER_PACK == 0 and earlier:
            earlier[-_PANELS_PER_PACK:] = [_pack(earlier[-_PANELS_PER_PACK:], blocks=count - number)]
        panel = _update(folded, number, earlier, columns=min(width, side - start))
        triangle = _factor_first_block(panel)
        panels.append(_divide(panel, triangle) if start + width < side else triangle.select([None, 0, 1]))
        earlier.append(panels[-1])
    return _join(panels, side, width)


def fold_rows(matrix: View, count: int, height: int) -> View:
    """Return the rows in so many blocks of this height, which zeros fill up."""
    matrix = as_matrix(matrix)
    rows, columns = matrix.shape
    step = StepBuilder("fold", matrix.dtype)
    block = step.index(count, Role.PARALLEL)
    place = step.index(height)
    column = step.index(columns, Role.PARALLEL)
    step.read_as_stored(matrix, Rows(block, height, rows), column)
    step.write(block, place, column)
    (folded,) = step.finish(FoldRows(matrix.axes))
    return folded


def _pack(parts: Sequence[View], blocks: int) -> View:
    """Return the last so many blocks of some panels or packs in one *pack*, whose third axis counts its panels."""
    width = parts[0].shape[1]
    step = StepBuilder("pack panels", parts[0].dtype)
    block = step.index(blocks)
    place = step.index(width, Role.PARALLEL)
    column = step.index(width, Role.PARALLEL)
    for part in parts:
        step.read(part, Affine(block, part.shape[0] - blocks), place, *map(step.index, part.shape[2:-1]), column)
    step.write(block, place, step.index(sum(math.prod(part.shape[2:-1]) for part in parts)), column)
    (pack,) = step.finish(pack_panels)
    return pack


def _update(folded: View, number: int, earlier: Sequence[View], columns: int) -> View:
    """Return the matrix's panel of this number, less the products of the factor's earlier panels and packs."""
    count, width, _ = folded.shape
    blocks = count - number
    step = StepBuilder("update panel", folded.dtype)
    block = step.index(blocks)
    place = step.index(columns, Role.PARALLEL)
    column = step.index(columns, Role.PARALLEL)
    term = step.index(width if number else 1, Role.REDUCED)
    step.read(folded, Affine(block, number), place, Affine(column, number * width))
    for part in earlier:
        terms = [*map(step.index, part.shape[2:-1]), term]
        first_block = part.shape[0] - blocks
        step.read(part, Affine(block, first_block), place, *terms)
        step.read(part, Affine(None, first_block), column, *terms, copies=conjugate_copies(folded.dtype))
    step.write(block, place, column)
    (panel,) = step.finish(UpdatePanel(), multiply_adds=blocks * columns**2 * number * width)
    return panel


def _factor_first_block(panel: View) -> View:
    width = panel.shape[2]
    step = StepBuilder("cholesky", panel.dtype)
    row = step.index(width)
    column = step.index(width)
    # NumPy works in double precision.
    step.read(panel, Affine(None), row, column, copies=1 if panel.dtype.char in "dD" else 6)
    step.write(row, column)
    (triangle,) = step.finish(OnMatrices(Lapack("cholesky"), ((1, 2),)), multiply_adds=width**3 / 6, slowdown=3)
    return triangle


def _divide(panel: View, triangle: View) -> View:
    count, width, _ = panel.shape
    step = StepBuilder("divide panel", panel.dtype)
    block = step.index(count)
    place = step.index(width, Role.PARALLEL)
    column = step.index(width)
    step.read(panel, block, place, column)
    step.read(triangle, step.index(width), column, copies=conjugate_copies(panel.dtype))
    step.write(block, place, column)
    (divided,) = step.finish(divide_panel, multiply_adds=(count - 1) * width**3 / 2, slowdown=1.5)
    return divided


def _join(panels: Sequence[View], side: int, width: int) -> View:
    step = StepBuilder("join panels", panels[0].dtype)
    row = step.index(side, Role.PARALLEL)
    column = step.index(side, Role.PARALLEL)
    for number, panel in enumerate(panels):
        start = number * width
        step.read(panel, Unfolded(row, start, panel.shape[:2]), Clipped(column, start, panel.shape[2]))
    step.write(row, column)
    (triangle,) = step.finish(JoinPanels(width))
    return triangle
