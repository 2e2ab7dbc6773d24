"""A stencil, as a step of a program."""

from collections.abc import Sequence

from daskmap.api.inputs import asarray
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
    """Return a grid after so many steps, in each of which every cell takes the value of `update` on the old cells.

    Results can differ from NumPy's in the last bits, since sums are reordered and fused with products.
    `daskmap.prepared.StencilSweep` is the eager form.

    Division by a constant becomes multiplication, but parentheses around a later term of a sum, as in `a + (b + c)`,
    are respected. Denormals are not flushed to zero, and are very slow on some CPUs. A comparison counts as 0 or 1, and
    comparisons combine with `&`, `|` and `~`. A slice of cells can be reduced, as in `u[-1:2, -1:2].max()`.

    Coefficients are converted to the grid's dtype. Beyond the edge they wrap around if the boundary is "periodic", and
    are mirrored if it is "constant" or "reflect".

    Parameters
    ----------
    update : callable or Stencil
        A function of relative indices, such as `lambda u: (u[-1, 0] + u[1, 0]) / 2`, or a `Stencil` that was read from
        C. The function is called once, on stand-ins. It may use arithmetic, comparisons, slices of cells, `where`,
        `abs`, `sign`, `sqrt`, `exp`, `log`, `tanh`, `maximum`, `minimum` and `numpy.clip`.
    x : Tensor or array_like
        The grid. It has one to three axes, and is float32 or float64.
    steps : int
        The number of steps.
    boundary : str or sequence of str, default "fixed"
        For all axes or for each: "fixed" (the outer cells keep their values), "periodic", "constant" (`value` lies
        beyond the edge) or "reflect" (b a | a b).
    value : float, default 0
        The number beyond a "constant" boundary.
    coefficients : tuple or dict, optional
        Read-only arrays, Tensors or numbers that broadcast against `x`. The update takes them after the grid, in order
        or by name, as in `lambda u, k: k[1] * u[1]`. A `Stencil` takes those that its `coefficients` names.

    Returns
    -------
    Tensor
        It has the shape and dtype of `x`.

    Examples
    --------
    >>> def jacobi(u):
    ...     return (u[-1] + u[1]) / 2
    >>> dm.stencil(jacobi, [0.0, 0.0, 0.0, 0.0, 8.0], steps=3).compute()
    array([0., 1., 2., 5., 8.])
    >>> dm.stencil(lambda u, k: k * u[-1], [1.0, 2.0, 3.0], 1, "periodic", coefficients=(10,)).compute()
    array([30., 10., 20.])
    """
    grid = view_of(x)
    steps = step_count(steps)
    domain, fields = bind_update(update, grid.shape, grid.dtype, boundary, value, coefficients, asarray)
    field_views = [view_of(field.astype(grid.dtype)) for field in fields]
    return Tensor(ops.stencil(domain, grid, field_views, steps))
