"""Running sums and products, and differences."""

import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from daskmap.api.arguments import optional_dtype, refuse_out
from daskmap.api.creation import full
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import broadcast_to, ravel
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.reductions import replace_nan
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.operators import FILL
from daskmap.ops.scan import scan
from daskmap.program.expr import is_inexact

_ASSOCIATIVE_UFUNCS = (
    np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin,
    np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor,
)  # fmt: skip


def accumulate(ufunc: np.ufunc, array: TensorLike, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the running results of an associative ufunc along an axis, as its method `accumulate` does."""
    tensor = asarray(array)
    if not tensor.ndim:
        raise TypeError(f"{ufunc.__name__}.accumulate needs an axis, and the tensor has none")
    # A trial lets NumPy settle the dtype, or refuse.
    trial = ufunc.accumulate(np.ones(1, tensor.dtype), dtype=optional_dtype(dtype))
    scanned_axis = normalize_axis_index(axis, tensor.ndim)
    return Tensor(scan(ufunc.__name__, view_of(tensor), scanned_axis, trial.dtype))


for _ufunc in _ASSOCIATIVE_UFUNCS:
    implements((_ufunc, "accumulate"))(partial(accumulate, _ufunc))


@implements(np.cumsum)
def cumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Tensor:
    """Return the running sum along an axis, as `numpy.cumsum` does.

    A CPU keeps running sums of float32 in float64, and a GPU adds in pairs. Both drift less than NumPy does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to sum along. By default the tensor is flattened.
    dtype : dtype, optional
        The type of the result. By default that of `a`, but booleans and small integers widen to 64 bits.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.cumsum([[1, 2], [3, 4]], axis=0).compute()
    array([[1, 2],
           [4, 6]])
    """
    refuse_out(out, "cumsum")
    return _accumulate_or_flatten(np.add, asarray(a), axis, dtype)


@implements(np.cumprod)
def cumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Tensor:
    """Return the running product along an axis, as `numpy.cumprod` does.

    A long axis may be multiplied in blocks, and a block's product may overflow where the running product would not.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to multiply along. By default the tensor is flattened.
    dtype : dtype, optional
        The type of the result. By default that of `a`, but booleans and small integers widen to 64 bits.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.cumprod([1, 2, 3, 4]).compute()
    array([ 1,  2,  6, 24])
    """
    refuse_out(out, "cumprod")
    return _accumulate_or_flatten(np.multiply, asarray(a), axis, dtype)


def _accumulate_or_flatten(ufunc: np.ufunc, tensor: Tensor, axis: int | None, dtype: DTypeLike | None) -> Tensor:
    if axis is None or not tensor.ndim:
        tensor = ravel(tensor)
    return accumulate(ufunc, tensor, 0 if axis is None else axis, dtype)


@implements(np.nancumsum)
def nancumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Tensor:
    """Return the running sum of the elements that are not NaN."""
    return cumsum(replace_nan(a, 0), axis, dtype, out)


@implements(np.nancumprod)
def nancumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Tensor:
    """Return the running product of the elements that are not NaN."""
    return cumprod(replace_nan(a, 1), axis, dtype, out)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along an axis, as `numpy.cumulative_sum` does.

    Parameters
    ----------
    x : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to sum along. Only a vector may go without.
    dtype : dtype, optional
        The type of the result. By default that of `x`, but booleans and small integers widen to 64 bits.
    include_initial : bool, default False
        Whether the result starts with a further 0.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.cumulative_sum([1, 2, 3], include_initial=True).compute()
    array([0, 1, 3, 6])
    """
    return _cumulative(np.add, asarray(x), axis, dtype, include_initial)


@implements(np.cumulative_prod)
def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along an axis, as `numpy.cumulative_prod` does.

    Parameters
    ----------
    x : Tensor or array_like
        The tensor.
    axis : int, optional
        The axis to multiply along. Only a vector may go without.
    dtype : dtype, optional
        The type of the result. By default that of `x`, but booleans and small integers widen to 64 bits.
    include_initial : bool, default False
        Whether the result starts with a further 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.cumulative_prod([2, 3, 4], include_initial=True).compute()
    array([ 1,  2,  6, 24])
    """
    return _cumulative(np.multiply, asarray(x), axis, dtype, include_initial)


def _cumulative(ufunc: np.ufunc, x: Tensor, axis: int | None, dtype: DTypeLike | None, with_initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        raise ValueError(f"a cumulative function needs `axis` for a tensor of shape {x.shape}")
    running = _accumulate_or_flatten(ufunc, x, axis, dtype)
    if not with_initial:
        return running
    axis = normalize_axis_index(axis or 0, running.ndim)
    initial = full(_slab_shape(running, axis), ufunc.identity, running.dtype)
    return concatenate([initial, running], axis)


def forward_fill(x: TensorLike, axis: int = -1, limit: int | None = None) -> Tensor:
    """Replace each NaN by the last number before it along an axis, if that is at most `limit` places away."""
    tensor = asarray(x)
    axis = normalize_axis_index(axis, tensor.ndim)
    if not is_inexact(tensor.dtype):
        return tensor
    filled = Tensor(scan(FILL, view_of(tensor), axis, tensor.dtype))
    if limit is None or limit >= tensor.shape[axis] - 1:
        return filled
    is_number = tensor == tensor
    gaps_so_far = cumsum(~is_number, axis)
    gaps_before_last_number = accumulate(np.maximum, where(is_number, gaps_so_far, 0), axis)
    return where(gaps_so_far - gaps_before_last_number <= limit, filled, tensor)


@implements(np.diff)
def diff(
    a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """Return the differences of neighbours along an axis, as `numpy.diff` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    n : int, default 1
        How many times differences are taken.
    axis : int, default -1
        The axis, which becomes shorter by `n`.
    prepend, append : Tensor or array_like, optional
        What to put before and after `a` first. A number fills a slab of extent 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.diff([1, 4, 9, 16], prepend=0).compute()
    array([1, 3, 5, 7])
    """
    tensor = asarray(a)
    if operator.index(n) < 0:
        raise ValueError(f"diff: the order must not be negative, and is {n}")
    if not n:
        return tensor
    if not tensor.ndim:
        raise ValueError("diff needs an axis, and the tensor has none")
    axis = normalize_axis_index(axis, tensor.ndim)
    parts = [asarray(each) for each in (prepend, tensor, append) if each is not None]
    if len(parts) > 1:
        slab = _slab_shape(tensor, axis)
        tensor = concatenate([each if each.ndim else broadcast_to(each, slab) for each in parts], axis)
    for _ in range(min(n, tensor.shape[axis])):
        later = _along(tensor, axis, 1, None)
        earlier = _along(tensor, axis, None, -1)
        tensor = later != earlier if tensor.dtype == bool else later - earlier
    return tensor


@implements(np.trapezoid)
def trapezoid(y: TensorLike, x: TensorLike | None = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """Integrate along an axis by the trapezoidal rule."""
    y = asarray(y)
    axis = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = asarray(x)
        dx = _lying_along(diff(x), axis, y.ndim) if x.ndim == 1 else diff(x, axis=axis - y.ndim)
    return (dx * (_along(y, axis, 1, None) + _along(y, axis, None, -1)) / 2.0).sum(axis)


@implements(np.gradient)
def gradient(f: TensorLike, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Tensor | tuple[Tensor, ...]:
    """Estimate the derivative along each axis by central differences. A spacing is a number, or the coordinates."""
    f = asarray(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: {len(spacings)} spacings were given for {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, and is {edge_order}")
    if not is_inexact(f.dtype):
        f = f.astype(np.float64)
    derivatives = tuple(_derivative(f, *each, edge_order) for each in zip(axes, spacings, strict=True))
    return derivatives[0] if len(axes) == 1 else derivatives


def _derivative(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """Return the slopes of the parabolas through each three neighbours. Order 1 takes a chord's at the two ends."""
    extent = f.shape[axis]
    if extent <= edge_order:
        raise ValueError(f"gradient: axis {axis} of shape {f.shape} needs at least {edge_order + 1} elements")
    if np.ndim(spacing):
        coordinates = asarray(spacing)
        if coordinates.shape != (extent,):
            raise ValueError(
                f"gradient: axis {axis} has {extent} elements, but coordinates of shape {coordinates.shape}"
            )
        dtype = np.result_type(coordinates.dtype, 1.0)
        is_known = isinstance(spacing, np.ndarray | list)
        if is_known and len(steps := np.unique(np.diff(np.asarray(spacing, dtype)))) == 1:
            spacing = steps[0]  # With even steps NumPy leaves out the middle neighbour, and so a NaN there.
        else:
            spacing = _lying_along(diff(coordinates.astype(dtype)), axis, f.ndim)

    def step(start: int, stop: int) -> Any:
        return _along(spacing, axis, start, stop) if np.ndim(spacing) else spacing

    def chord(start: int, stop: int) -> Tensor:
        return (_along(f, axis, start + 1, stop + 1) - _along(f, axis, start, stop)) / step(start, stop)

    def bend(start: int, stop: int) -> Tensor:
        return (chord(start + 1, stop + 1) - chord(start, stop)) / (step(start, stop) + step(start + 1, stop + 1))

    inner = extent - 2
    if np.ndim(spacing):
        weighted = chord(0, inner) * step(1, inner + 1) + chord(1, inner + 1) * step(0, inner)
        middle = weighted / (step(0, inner) + step(1, inner + 1))
    else:
        middle = (_along(f, axis, 2, None) - _along(f, axis, 0, inner)) / (2.0 * spacing)
    first = chord(0, 1)
    last = chord(inner, inner + 1)
    if edge_order == 2:
        first = first - bend(0, 1) * step(0, 1)
        last = last + bend(inner - 1, inner) * step(inner, inner + 1)
    return concatenate([first, middle, last], axis, dtype=f.dtype, casting="unsafe")


def _along(tensor: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return tensor[(*[slice(None)] * axis, slice(start, stop))]


def _lying_along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape([vector.size if each == axis else 1 for each in range(rank)])


def _slab_shape(tensor: Tensor, axis: int) -> tuple[int, ...]:
    return *tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]
