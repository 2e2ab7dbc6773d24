"""Many steps of a stencil, as one Op whose last index is time. The mapper cuts that into rounds between exchanges.

Before each round, a device gathers a halo deep enough for all its steps, from as many tiles as that takes. Coefficients
are gathered once. If links are the bottleneck, the mapper minimises the surface between nodes; if messages are, it cuts
strips, which have fewer neighbours. On a small tile, each thread's buffers can take a MiB or two beyond the plan's
peak.
"""

import math
from collections.abc import Sequence

from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.task import Round
from daskmap.program.access import Access
from daskmap.program.op import Index, Op, Primitive, Role, Write, make_indices
from daskmap.program.spans import Affine
from daskmap.program.values import View, result

_FLOPS_PER_BYTE = 0.4
"""One operation or load takes as long as this many flops of GEMM, for each byte of a cell."""


def stencil(domain: Domain, grid: View, coefficients: Sequence[View], steps: int) -> View:
    """Return the grid after so many time steps.

    The coefficients have the grid's dtype and rank, and an extent of 1 where they are broadcast.
    """
    if not steps or not all(axis.updated for axis in domain.axes):
        return grid
    # Later rounds read what the Op writes, so both must have the same axes: those of the value behind the grid's view.
    written = grid.value_indices(range(len(grid.shape)))
    views = (grid, *coefficients)
    kernel = Round(domain, steps, tuple(view.axes for view in views))

    def access(view: View) -> Access:
        along = view.value_indices([n if extent > 1 else None for n, extent in enumerate(view.shape)])
        return Access(tuple(Affine(None) if n is None else kernel.halo(n) for n in along))

    itemsize = grid.dtype.itemsize
    # Ghost cells add little to a grid, unless it is thin.
    axes = zip(domain.update.radius, grid.shape, strict=True)
    padded = itemsize * math.prod(1 + 2 * radius / extent for radius, extent in axes)
    op = Op(
        label=f"stencil({steps})",
        indices=(*make_indices(grid.shape), Index("t", steps, Role.TIME)),
        reads=tuple(map(access, views)),
        writes=(Write(written, grid.dtype),),
        kernel=kernel,
        primitive=Primitive.STENCIL,
        flops=_FLOPS_PER_BYTE * itemsize * domain.update.work,
        counted_flops=domain.update.operations,
        workspace=(round(3 * padded - itemsize), *(round(padded) for _ in coefficients)),
    )
    return View(result(op, *(view.value for view in views)).value, grid.axes)
