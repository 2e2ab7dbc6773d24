"""Transforms along an axis that no device can hold, by transforms of about the square root of its length.

The four-step Cooley-Tukey algorithm folds the axis into a matrix, and a task holds 6 to 13 times its longer side. A
length without useful factors becomes a convolution, by Bluestein's algorithm: 13 steps, whose tasks hold about 9 √n
elements. The twiddle factors are computed in double precision, from phases that are reduced exactly. The tests hold the
relative error on one to three million points to 2e-15 in norm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from daskmap.kernels.fft.factors import Chirp, Multiplicities, Twiddles
from daskmap.kernels.fft.transform import Kind, Transform
from daskmap.ops.elementwise import elementwise
from daskmap.ops.fft.steps import fold, lane_bytes, transform_step, unfold, weigh, weights_like
from daskmap.ops.lanes import MAX_SHORT_LANE
from daskmap.program.op import DType
from daskmap.program.values import View

_LEAST_GAIN_BY_BLUESTEIN = 8
"""It does six times the work on twice the data, so its tasks must be this many times smaller."""

Factors = tuple[int, int]
"""The rows and the columns of the matrix into which an axis is folded."""


@dataclass(frozen=True, slots=True)
class Method:
    """One way to transform one axis."""

    apply: Callable[[View], View]
    least_bytes: int
    parts: int
    """Among how many devices it can share one lane."""


def methods_for(transform: Transform, dtype: DType) -> list[Method]:
    """Return the methods for a transform along one axis, with ever smaller tasks. The first keeps the axis whole."""

    def method(algorithm: Callable[..., View], factors: Factors) -> Method:
        least_bytes = max(lane_bytes(replace(transform, lengths=(each,)), dtype) for each in factors)
        apply = partial(_as_complex, partial(algorithm, factors=factors), transform)
        return Method(apply, least_bytes, min(factors))

    (length,) = transform.lengths
    methods = [Method(partial(transform_step, transform=transform), lane_bytes(transform, dtype), parts=1)]
    if length <= MAX_SHORT_LANE:
        return methods
    factors = _closest_factors(length)
    if min(factors) > 1:
        methods.append(method(_four_step, factors))
    convolution = method(_bluestein, _smooth_factors(2 * length - 1))
    if _LEAST_GAIN_BY_BLUESTEIN * convolution.least_bytes < methods[-1].least_bytes:
        methods.append(convolution)
    return methods


def _as_complex(algorithm: Callable[[View, Transform, int], View], transform: Transform, view: View) -> View:
    """Run an algorithm that gives the first so many points of a complex transform. A real one is a part of that."""
    (axis,), (length,) = transform.axes, transform.lengths
    if transform.kind is Kind.TO_REAL:
        # A frequency and its mirror image add up to twice the real part of either.
        view = weigh(view, axis, Multiplicities(length))
    count = transform.result_shape(view.shape)[axis]
    result = algorithm(view, replace(transform, kind=transform.kind.complex), count)
    return elementwise("real", result) if transform.kind is Kind.TO_REAL else result


def _four_step(view: View, transform: Transform, count: int, factors: Factors) -> View:
    """Cooley and Tukey's algorithm, in Bailey's form: fold, transform the columns, twiddle, and transform the rows."""
    (axis,) = transform.axes
    matrix = fold(view, axis, *factors)
    spectrum = _transform_matrix(matrix, transform.kind, transform.norm, axis, axis + 1, stores_transposed=True)
    # The frequency at row j and column k is j + rows * k.
    return unfold(spectrum.select(_swapped(len(matrix.shape), axis)), axis, count)


def _bluestein(view: View, transform: Transform, count: int, factors: Factors) -> View:
    """Bluestein's algorithm: the transform is a convolution with a chirp, which may be padded to any length.

    The convolution multiplies two spectra, so their frequencies can stay in the order in which they come.
    """
    (axis,), (length,) = transform.axes, transform.lengths
    period = math.prod(factors)
    chirp = Chirp(length, period, transform.kind.sign)
    signal = weigh(view, axis, chirp)
    response = weights_like(view, replace(chirp, sign=-chirp.sign), period)

    spectrum = _transform_matrix(fold(signal, axis, *factors), Kind.FORWARD, "backward", axis, axis + 1)
    gains = _transform_matrix(fold(response, 0, *factors), Kind.FORWARD, "backward", 0, 1)
    trailing_axes = [None] * (len(view.shape) - 1 - axis)
    product = elementwise("multiply", spectrum, gains.select([0, 1, *trailing_axes]))
    convolved = unfold(_transform_matrix(product, Kind.INVERSE, "backward", axis + 1, axis), axis, count)

    scaled_norm = "forward" if transform.kind is Kind.FORWARD else "backward"
    damping = {scaled_norm: 1.0, "ortho": 0.5}.get(transform.norm, 0.0)
    return weigh(convolved, axis, replace(chirp, damping=damping))


def _transform_matrix(
    view: View, kind: Kind, norm: str, first: int, second: int, stores_transposed: bool = False
) -> View:
    """Transform along one axis, multiply by the twiddle factors, and transform along the other."""

    def along(axis: int) -> Transform:
        return Transform(kind, (axis,), (view.shape[axis],), norm)

    twiddles = Twiddles((first, second), view.shape[first] * view.shape[second], kind.sign)
    twiddled = transform_step(view, along(first), twiddles=twiddles)
    order = _swapped(len(view.shape), first) if stores_transposed else None
    return transform_step(twiddled, along(second), order)


def _swapped(rank: int, axis: int) -> tuple[int, ...]:
    """Return the order of axes in which this one and the next have changed places."""
    return *range(axis), axis + 1, axis, *range(axis + 2, rank)


@lru_cache(maxsize=256)
def _closest_factors(length: int) -> Factors:
    """Return the two factors of the length that are nearest to its square root."""
    candidates = np.arange(1, math.isqrt(length) + 1)
    rows = int(candidates[length % candidates == 0][-1])
    return rows, length // rows


def _smooth_factors(least_product: int) -> Factors:
    """Return two lengths that are quick to transform, and whose product is not much more than this."""
    from scipy.fft import next_fast_len

    rows = next_fast_len(math.isqrt(least_product))
    return rows, next_fast_len(-(-least_product // rows))
