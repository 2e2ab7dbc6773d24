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
from daskmap.program.expr import Expr, constant_value, operand, scalar, substitute, topological_order
from daskmap.program.op import Array


def sweep(domain: Domain, grid: Array, coefficients: Sequence[Array], steps: int, box: Box) -> Array:
    """Return that box of the grid after so many steps. The coefficients broadcast against the grid."""
    update = domain.update
    expr, scalars = _as_elementwise(update)
    updated = tuple(axis.updated for axis in domain.axes)
    centre = (0,) * grid.ndim

    old = np.pad(grid, [(radius, radius) for radius in update.radius], constant_values=domain.value)
    fields = [_pad_coefficient(domain, each) for each in coefficients]
    new = old.copy()
    for _ in range(steps if all(updated) else 0):
        _fill_ghosts(domain, old)
        arrays = (old, *fields)
        operands = [_shifted_view(domain, arrays[tap.array], tap.offset) for tap in update.taps]
        target = _shifted_view(domain, new, centre)
        target[...] = reference.evaluate(expr, shape_of(updated), operands or [target], scalars, target)
        old, new = new, old
    del new
    unpadded = old[tuple(slice(radius, None) for radius in update.radius)]
    return unpadded[slices_of(box)].copy()


def _shifted_view(domain: Domain, padded: Array, offset: Sequence[int]) -> Array:
    """Return the cells of a padded array that lie at that offset from the updated ones."""
    key = []
    for axis, radius, by, extent in zip(domain.axes, domain.update.radius, offset, padded.shape, strict=True):
        if extent > 1:
            key.append(slice(axis.updated.start + radius + by, axis.updated.stop + radius + by))
        else:
            key.append(slice(None))
    return padded[tuple(key)]


def _pad_coefficient(domain: Domain, coefficient: Array) -> Array:
    """Return a copy with ghost cells as deep as the radius, except along the axes on which it is broadcast."""
    indices: list[Any] = []
    for axis, radius, extent in zip(domain.axes, domain.update.radius, coefficient.shape, strict=True):
        indices.append(axis.fold(np.arange(-radius, extent + radius)) if extent > 1 else [0])
    return coefficient[np.ix_(*indices)]


def _fill_ghosts(domain: Domain, padded: Array) -> None:
    """Copy into each ghost cell of a periodic or reflecting axis the cell of which it is an image."""
    for number, (axis, radius) in enumerate(zip(domain.axes, domain.update.radius, strict=True)):
        if axis.boundary in (Boundary.PERIODIC, Boundary.REFLECT):
            ghosts = np.r_[-radius:0, axis.extent : axis.extent + radius]
            planes = padded.swapaxes(0, number)
            planes[ghosts + radius] = planes[axis.fold(ghosts) + radius]


@lru_cache(maxsize=256)
def _as_elementwise(update: Update) -> tuple[Expr, list[Any]]:
    """Return a formula with an operand for each tap and a scalar for each constant, and the scalars' values."""
    constants = [node for node in topological_order([update.expr]) if node.op == "constant"]
    leaves = {node: operand(n, node.dtype) for n, node in enumerate(taps_of(update.expr))}
    leaves |= {node: scalar(n, node.dtype) for n, node in enumerate(constants)}
    (expr,) = substitute([update.expr], leaves)
    return expr, [constant_value(node) for node in constants]
