"""LU and QR by panels of columns, and the triangular solves that follow them.

One device factors each panel whole. So the pivots are LAPACK's own, wherever they lie, and so are the reflections. All
devices then apply the panel to their share of the columns that are left.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from daskmap.kernels.linalg.elimination import (
    ROW_NUMBER,
    Eliminate,
    FactorLu,
    FactorQr,
    Reflect,
    Substitute,
    reflect_back,
)
from daskmap.kernels.moves import Move
from daskmap.ops.linalg.steps import StepBuilder, as_matrix, conjugate_copies
from daskmap.program.op import Role
from daskmap.program.spans import Affine
from daskmap.program.values import View


class LuPanel(NamedTuple):
    """The results of `FactorLu`."""

    packed: View
    order: View
    triangle: View
    pivots: View

    def apply(self, matrix: View, first_column: int = 0) -> tuple[View, View]:
        """Return the lower rows and the top rows that elimination makes of these columns."""
        update = _Update("eliminate", matrix, first_column, width=self.triangle.shape[0])
        update.step.read(self.packed, update.row, update.top_row)
        update.step.read(self.order, update.row)
        rest, top = update.step.finish(Eliminate(update.matrix.axes), update.multiply_adds)
        return rest, top


class QrPanel(NamedTuple):
    """The results of `FactorQr`."""

    vectors: View
    coupling: View
    triangle: View

    def apply(self, matrix: View, first_column: int = 0) -> tuple[View, View]:
        """Return the lower rows and the top rows that the adjoint of the reflections makes of these columns."""
        update = _Update("reflect", matrix, first_column, width=self.triangle.shape[0])
        self._read(update.step, update.row, update.top_row)
        rest, top = update.step.finish(Reflect(update.matrix.axes), 2 * update.multiply_adds)
        return rest, top

    def undo(self, parts: Sequence[View]) -> View:
        """Return the reflections times the matrix that has the rows of these parts."""
        rows, width = self.vectors.shape
        columns = parts[0].shape[1]
        step = StepBuilder("reflect back", self.vectors.dtype)
        column = step.index(columns, Role.PARALLEL)
        row = step.index(rows)
        self._read(step, row, step.index(width))
        for position, part in enumerate(parts):
            step.read(part, step.index(part.shape[0]), column, copies=2 if position == 0 else 0)
        step.write(row, column)
        (matrix,) = step.finish(reflect_back, multiply_adds=2 * rows * width * columns)
        return matrix

    def _read(self, step: StepBuilder, row: int, top_row: int) -> None:
        copies = conjugate_copies(self.vectors.dtype)
        step.read(self.vectors, row, top_row, copies=copies)
        step.read(self.coupling, top_row, step.index(self.triangle.shape[0]), copies=copies)


class _Update:
    """The part of a step that applying either kind of panel has: it reads and writes whole columns, in two parts."""

    def __init__(self, label: str, matrix: View, first_column: int, width: int) -> None:
        self.matrix = as_matrix(matrix)
        rows = matrix.shape[0]
        columns = matrix.shape[1] - first_column
        self.multiply_adds = rows * width * columns
        self.step = step = StepBuilder(label, matrix.dtype)
        column = step.index(columns, Role.PARALLEL)
        self.row = step.index(rows)
        self.top_row = step.index(width)
        lower_row = step.index(rows - width)
        step.read_as_stored(self.matrix, Affine(lower_row, width), Affine(column, first_column))
        step.read_as_stored(self.matrix, self.top_row, Affine(column, first_column), copies=2)
        step.write(lower_row, column)
        step.write(self.top_row, column)


def lu_panels(matrix: View, width: int) -> Iterator[tuple[LuPanel, View | None]]:
    """Yield each panel of a square matrix, and the rows of U to its right. The last has none."""
    while matrix.shape[1] > width:
        panel = _factor_lu(matrix, width)
        matrix, right = panel.apply(matrix, first_column=width)
        yield panel, right
    yield _factor_lu(matrix, matrix.shape[1]), None


def qr_panels(matrix: View, width: int) -> Iterator[tuple[QrPanel, View | None]]:
    """Yield each panel of a matrix, and the rows of R to its right, if there are any."""
    while True:
        rows, columns = matrix.shape
        width = min(width, rows, columns)
        panel = _factor_qr(matrix, width)
        right = None
        if columns > width:
            matrix, right = panel.apply(matrix, first_column=width)
        yield panel, right
        if width in (rows, columns):
            return


def _factor_lu(matrix: View, width: int) -> LuPanel:
    matrix = as_matrix(matrix)
    rows = matrix.shape[0]
    step = StepBuilder("lu of panel", matrix.dtype)
    row = step.index(rows)
    column = step.index(width)
    step.read_as_stored(matrix, row, column)
    step.write(row, column)
    step.write(row, dtype=ROW_NUMBER)
    step.write(step.index(width), column)
    step.write(column)
    return LuPanel(*step.finish(FactorLu(matrix.axes), multiply_adds=rows * width**2 / 2, slowdown=1.7))


def _factor_qr(matrix: View, width: int) -> QrPanel:
    matrix = as_matrix(matrix)
    rows = matrix.shape[0]
    step = StepBuilder("qr of panel", matrix.dtype)
    row = step.index(rows)
    column = step.index(width)
    top_row = step.index(width)
    step.read_as_stored(matrix, row, column)
    step.write(row, column)
    step.write(top_row, column, copies=2)
    step.write(top_row, column)
    vectors, coupling, triangle = step.finish(FactorQr(matrix.axes), multiply_adds=1.5 * rows * width**2, slowdown=1.5)
    return QrPanel(_laid_out_anew(vectors), coupling, triangle)


def _laid_out_anew(matrix: View) -> View:
    """Return a copy. What must be kept of each panel would otherwise pile up on the device that made it."""
    step = StepBuilder("share out", matrix.dtype)
    axes = [step.index(extent, Role.PARALLEL) for extent in matrix.shape]
    step.read(matrix, *axes)
    step.write(*axes)
    (copy,) = step.finish(Move())
    return copy


def substitute(sides: View, triangle: View, known: View | None, is_lower: bool) -> View:
    """Return the solution of one diagonal block, joined to the unknowns that are `known` already."""
    width, columns = sides.shape
    known_rows = known.shape[0] if known else 0
    step = StepBuilder("substitute", sides.dtype)
    column = step.index(columns, Role.PARALLEL)
    row = step.index(width)
    step.read(sides, row, column, copies=1)
    step.read(triangle, row, step.index(width), copies=1)
    if known:
        step.read(known, step.index(known_rows), column)
    step.write(step.index(width + known_rows), column)
    (solution,) = step.finish(Substitute(is_lower), multiply_adds=width**2 * columns / 2, slowdown=1.5)
    return solution
