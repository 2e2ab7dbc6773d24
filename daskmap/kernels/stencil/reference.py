"""Steps of a stencil in NumPy, one pass over the grid for each. It is the contract of the generated kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.loops import reference
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.taps import taps_of
from daskmap.kernels.stencil.update import Update
from daskmap.program.box import Box, shape_of, slices_of
from daskmap.program.expr import Expr, number_of, operand, scalar, substitute, topological_order
from daskmap.program.op import Array


def sweep(domain: Domain, grid: Array, coefficients: Sequence[Array], steps: int, box: Box) -> Array:
    """That box of the grid after so many steps. The coefficients broadcast against the grid."""
    radii, (expr, numbers) = domain.update.radius, _numbered(domain.update)
    updated = tuple(axis.updated for axis in domain.axes)

    def shifted(array: Array, cells: Box, offset: Sequence[int]) -> Array:
        ranges = zip(cells, radii, offset, array.shape, strict=True)
        return array[tuple(slice(c.start + r + d, c.stop + r + d) if n > 1 else slice(None) for c, r, d, n in ranges)]

    def padded(array: Array) -> Array:
        axes = zip(domain.axes, radii, array.shape, strict=True)
        return array[np.ix_(*(axis.folded(np.arange(-r, n + r)) if n > 1 else [0] for axis, r, n in axes))]

    old, fields = np.pad(grid, [(r, r) for r in radii], constant_values=domain.value), list(map(padded, coefficients))
    new, here = old.copy(), (0,) * grid.ndim
    for _ in range(steps * all(updated)):
        _fill_ghosts(domain, old)
        arrays = [shifted((old, *fields)[each.array], updated, each.offset) for each in domain.update.taps]
        target = shifted(new, updated, here)
        target[...] = reference.evaluate(expr, shape_of(updated), arrays or [target], numbers, target)
        old, new = new, old
    del new
    return old[tuple(slice(r, None) for r in radii)][slices_of(box)].copy()


def _fill_ghosts(domain: Domain, padded: Array) -> None:
    for number, (axis, radius) in enumerate(zip(domain.axes, domain.update.radius, strict=True)):
        if axis.boundary in (Boundary.PERIODIC, Boundary.REFLECT):
            ghosts, lines = np.r_[-radius:0, axis.extent : axis.extent + radius], padded.swapaxes(0, number)
            lines[ghosts + radius] = lines[axis.folded(ghosts) + radius]


@lru_cache(maxsize=256)
def _numbered(update: Update) -> tuple[Expr, list[Any]]:
    """As a formula of an array for each tap, and of scalars."""
    constants = [node for node in topological_order([update.expr]) if node.op == "constant"]
    leaves = {node: operand(n, node.dtype) for n, node in enumerate(taps_of(update.expr))}
    leaves |= {node: scalar(n, node.dtype) for n, node in enumerate(constants)}
    return substitute([update.expr], leaves)[0], list(map(number_of, constants))
