"""NumPy's functions that find the interval in which each element lies: histograms and interpolation."""

import operator
from typing import Any

import numpy as np

from daskmap.api.dispatch import implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import ravel
from daskmap.api.numpy.grids import linspace
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.sorting import argsort, searchsorted
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.ops.indexing.scatter import count_by_group, reduce_by_group
from daskmap.program.expr import is_inexact, working_dtype


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: TensorLike, bins: Any = 10, range: Any = None, weights: TensorLike = None) -> Tensor:
    """Return the edges that `histogram` uses. `bins` is their number of intervals, or the edges themselves."""
    tensor = asarray(a)
    if isinstance(bins, str):
        raise unsupported(f"a histogram with bins={bins!r}")
    if isinstance(bins, Tensor) and bins.ndim:
        if bins.ndim != 1 or not bins.size:
            raise ValueError(f"bins must be a number or a vector of edges, not a tensor of shape {bins.shape}")
        return bins
    dtype = working_dtype(tensor.dtype) if is_inexact(tensor.dtype) else np.dtype(np.float64)
    # NumPy checks the arguments. If the edges do not depend on the data, they are these.
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, range)
    if np.ndim(bins) or range is not None or not tensor.size:
        return asarray(edges)
    low = tensor.min().astype(dtype)
    high = tensor.max().astype(dtype)
    widening = (low == high).astype(dtype) / 2
    return linspace(low - widening, high + widening, operator.index(bins) + 1)


@implements(np.histogram)
def histogram(
    a: TensorLike, bins: Any = 10, range: Any = None, density: bool | None = None, weights: TensorLike = None
) -> tuple[Tensor, Tensor]:
    """Return the number or the weight of the elements in each bin, and the edges. The last bin has both its edges."""
    tensor = asarray(a)
    if weights is not None and asarray(weights).shape != tensor.shape:
        raise ValueError(f"weights has shape {asarray(weights).shape}, but the tensor has shape {tensor.shape}")
    edges = histogram_bin_edges(tensor, bins, range)
    elements = ravel(tensor)
    # The first group has what lies below all the bins, and the last what lies above them or is NaN.
    groups = view_of(searchsorted(edges, elements, "right") - (elements == edges[-1]))
    if weights is None:
        totals = Tensor(count_by_group(groups, len(edges) + 1))
    else:
        totals = Tensor(reduce_by_group("add", view_of(ravel(weights)), groups, len(edges) + 1))
    inside = totals[1:-1]
    if not density:
        return inside, edges
    widths = (edges[1:] - edges[:-1]).astype(np.float64)
    return inside / widths / inside.sum(), edges


@implements(np.interp)
def interp(
    x: TensorLike, xp: TensorLike, fp: TensorLike, left: Any = None, right: Any = None, period: float | None = None
) -> Tensor:
    """Interpolate linearly at `x` between the points (`xp`, `fp`), where `xp` ascends."""
    places, knots, values = map(asarray, (x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError(
            f"xp and fp must be vectors of one length above 0, not of shapes {knots.shape} and {values.shape}"
        )
    if "c" in (places.dtype.kind, knots.dtype.kind):
        raise TypeError("x and xp must be real")
    places = places.astype(np.float64)
    knots = knots.astype(np.float64)
    values = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if period is not None:
        if not period:
            raise ValueError("period must not be 0")
        return interp(places % abs(period), *_around_one_period(knots, values, abs(period)))

    knots_passed = searchsorted(knots, places, "right")
    before = where(knots_passed > 0, knots_passed - 1, 0)
    after = where(knots_passed < len(knots), knots_passed, len(knots) - 1)
    inside = _on_line(places, knots[before], values[before], knots[after], values[after])
    below = values[0] if left is None else left
    above = values[-1] if right is None else right
    return where(places < knots[0], below, where(places > knots[-1], above, inside))


def _on_line(x: Tensor, x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor) -> Tensor:
    """Return the line through two points. Where one of them is infinite, it is measured from the other end too."""
    slope = (y1 - y0) / (x1 - x0)
    from_start = slope * (x - x0) + y0
    from_end = slope * (x - x1) + y1
    line = where(from_start == from_start, from_start, from_end)
    is_level = (y0 == y1) & (x == x)
    return where((x == x0) | is_level, y0, line)


def _around_one_period(knots: Tensor, values: Tensor, period: float) -> tuple[Tensor, Tensor]:
    """Return the points in order within one period, with their nearest neighbours from the two periods around it."""
    reduced = knots % period
    order = argsort(reduced)
    knots = reduced[order]
    values = values[order]
    return concatenate([knots[-1:] - period, knots, knots[:1] + period]), concatenate([values[-1:], values, values[:1]])
