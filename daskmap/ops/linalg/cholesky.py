"""The Cholesky factorisation by panels of columns, each of which is computed from those to its left.

Panels get shorter, so cutting their rows evenly would move rows between devices at each panel. They are *folded*
instead: one axis counts square blocks, and another the places within a block. Cutting the places gives each device the
same rows of every panel, as ScaLAPACK's cyclic layout does.
"""

from collections.abc import Sequence

from daskmap.kernels.linalg.cholesky import FoldRows, JoinPanels, divide_panel, update_panel
from daskmap.kernels.linalg.whole import Lapack, OnMatrices
from daskmap.ops.linalg.steps import StepBuilder, as_matrix, conjugate_copies
from daskmap.program.op import Role
from daskmap.program.row_spans import Rows, Unfolded
from daskmap.program.spans import Affine, Clipped
from daskmap.program.values import View


def cholesky(matrix: View, width: int) -> View:
    """Return the lower factor, by panels of this width."""
    side = matrix.shape[0]
    folded = fold_rows(matrix, -(-side // width), width)
    panels: list[View] = []
    for start in range(0, side, width):
        panel = _update(folded, panels, min(width, side - start))
        triangle = _factor_first_block(panel)
        panels.append(_divide(panel, triangle) if start + width < side else triangle.select([None, 0, 1]))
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


def _update(folded: View, earlier: Sequence[View], columns: int) -> View:
    """Return the next panel of the matrix, less the products of the earlier panels of the factor."""
    count, width, _ = folded.shape
    number = len(earlier)
    step = StepBuilder("update panel", folded.dtype)
    block = step.index(count - number, Role.PARALLEL)
    place = step.index(columns, Role.PARALLEL)
    column = step.index(columns, Role.PARALLEL)
    term = step.index(width if earlier else 1, Role.REDUCED)
    step.read(folded, Affine(block, number), place, Affine(column, number * width))
    for position, panel in enumerate(earlier):
        # The kernel takes one panel at a time, and copies it if its tile is a view with gaps.
        copies = int(position == 0)
        step.read(panel, Affine(block, number - position), place, term, copies=copies)
        step.read(panel, Affine(None, number - position), column, term, copies=copies * conjugate_copies(folded.dtype))
    step.write(block, place, column)
    (panel,) = step.finish(update_panel, multiply_adds=(count - number) * columns**2 * number * width)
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
    block = step.index(count, Role.PARALLEL)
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
