"""The kernels of LU and QR by panels. Each takes whole columns, so a pivot may lie in any row."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.assembly import OverwritingKernel
from daskmap.kernels.linalg import tiles
from daskmap.kernels.loops import empty_like
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous_copy, copy
from daskmap.program.access import Axes
from daskmap.program.box import Box
from daskmap.program.op import Array

ROW_NUMBER = np.dtype(np.int64)


@dataclass(frozen=True, slots=True)
class FactorLu:
    """Factors a panel with partial pivoting.

    It gives L and U in one array, the new order of the rows, the top square of that array, and the pivots. A pivot
    that came from another row is negated, so that their product is the determinant.
    """

    axes: Axes

    def __call__(self, box: Box, tile: Array) -> tuple[Array, ...]:
        packed, swaps = tiles.factor_lu(permute(tile, self.axes))
        order = np.arange(len(packed), dtype=ROW_NUMBER)
        for row, other in enumerate(swaps.tolist()):
            order[row], order[other] = order[other], order[row]
        square = packed[: len(swaps)]
        pivots = to_device(square.diagonal(), gpu=False)
        signed_pivots = np.where(swaps == np.arange(len(swaps)), pivots, -pivots)
        gpu = on_gpu(tile)
        return packed, to_device(order, gpu), square, to_device(signed_pivots, gpu)


@dataclass(frozen=True, slots=True)
class FactorQr:
    """Factors a panel by Householder reflections. It gives their vectors V, their coupling T, and the triangle R."""

    axes: Axes

    def __call__(self, box: Box, tile: Array) -> tuple[Array, ...]:
        vectors = tiles.column_major_copy(permute(tile, self.axes))
        return vectors, *tiles.factor_reflectors(vectors)


@dataclass(frozen=True, slots=True)
class _Update(OverwritingKernel):
    """Applies a factored panel to other columns. It takes their lower rows and their top rows, and gives both."""

    axes: Axes

    def __call__(self, box: Box, rest: Array, *others: Array) -> tuple[Array, Array]:
        own = empty_like([rest], rest.shape, rest.dtype)
        copy(rest, own)
        return self.overwrite(box, own, *others)

    def overwrite(self, box: Box, tile: Array, *others: Array) -> tuple[Array, Array]:
        top, *panel = others
        rest = permute(tile, self.axes)
        return rest, self._apply(rest, permute(top, self.axes), *panel)

    def _apply(self, rest: Array, top: Array, first: Array, second: Array) -> Array:
        """Change the lower rows in place, and return the new top rows."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Eliminate(_Update):
    """Swaps rows as a panel of LU did, and subtracts multiples of the top rows from the others."""

    def _apply(self, rest: Array, top: Array, packed: Array, order: Array) -> Array:
        width = len(top)
        pivot_rows = _swap_rows(rest, top, to_device(order, gpu=False))
        tiles.solve_in_place(packed[:width], pivot_rows, is_lower=True, has_unit_diagonal=True)
        tiles.subtract_product(rest, packed[width:], pivot_rows)
        return pivot_rows


def _swap_rows(rest: Array, top: Array, order: Array) -> Array:
    """Return the top rows in the new order, and put the rows that they displace into the rest."""

    def move(source: Array, sources: Array, target: Array, targets: Array) -> None:
        if len(targets):
            gpu = on_gpu(source)
            target[to_device(targets, gpu)] = source[to_device(sources, gpu)]

    width = len(top)
    chosen = order[:width]
    staying = np.flatnonzero(chosen < width)
    rising = np.flatnonzero(chosen >= width)
    # A row leaves the rest only by a swap with a top row.
    vacated = chosen[rising]
    pivot_rows = tiles.empty(top.shape, top)
    move(top, chosen[staying], pivot_rows, staying)
    move(rest, vacated - width, pivot_rows, rising)
    move(top, order[vacated], rest, vacated - width)
    return pivot_rows


@dataclass(frozen=True, slots=True)
class Reflect(_Update):
    """Multiplies by the adjoint of a panel's reflections."""

    def _apply(self, rest: Array, top: Array, vectors: Array, coupling: Array) -> Array:
        top = contiguous_copy(top)
        tiles.reflect(vectors, tiles.adjoint(coupling), top, rest)
        return top


def _stacked(*parts: Array) -> Array:
    """Return a new matrix with the rows of each part in turn."""
    matrix = tiles.empty((sum(map(len, parts)), parts[0].shape[1]), parts[0])
    start = 0
    for part in parts:
        copy(part, matrix[start : start + len(part)])
        start += len(part)
    return matrix


def reflect_back(box: Box, vectors: Array, coupling: Array, *parts: Array) -> Array:
    """Multiply by a panel's reflections the matrix that has the rows of these parts."""
    matrix = _stacked(*parts)
    width = len(coupling)
    tiles.reflect(vectors, coupling, matrix[:width], matrix[width:])
    return matrix


@dataclass(frozen=True, slots=True)
class Substitute:
    """Solves for one block of unknowns, and joins those to the ones that are known already, if there are any."""

    is_lower: bool

    def __call__(self, box: Box, sides: Array, triangle: Array, *known: Array) -> Array:
        tiles.check_not_singular(triangle)
        solution = _stacked(*known, sides) if self.is_lower else _stacked(sides, *known)
        unknown = solution[-len(sides) :] if self.is_lower else solution[: len(sides)]
        tiles.solve_in_place(triangle, unknown, self.is_lower)
        return solution
