"""A stencil, as a step of a program."""

from collections.abc import Sequence

from daskmap.api.creation import asarray
from daskmap.api.stencils.arguments import Coefficients, Updater, bind_update, step_count
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops import stencil as ops


def stencil(
    update: Updater,
    x: TensorLike,
    steps: int,
    boundary: str | Sequence[str] = "fixed",
    *,
    value: float = 0,
    coefficients: Coefficients = (),
) -> Tensor:
    """The grid `x` after so many steps, in each of which every cell takes the value of `update` on the old cells.

    `update` is a `Stencil`, or a function of relative indices such as `lambda u: (u[-1, 0] + u[1, 0]) / 2`, which takes
    each of the read-only `coefficients` after the grid. `boundary`, for all axes or for each, is "fixed" (the outer
    cells keep their values), "periodic", "constant" (`value` lies beyond the edge) or "reflect" (b a | a b).
    """
    grid, steps = view_of(x), step_count(steps)
    domain, fields = bind_update(update, grid.shape, grid.dtype, boundary, value, coefficients, asarray)
    return Tensor(ops.stencil(domain, grid, [view_of(field.astype(grid.dtype)) for field in fields], steps))
