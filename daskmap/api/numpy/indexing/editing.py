"""NumPy's functions that make an axis shorter or longer: `delete`, `insert` and `pad`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.creation import full
from daskmap.api.dispatch import implements, unsupported
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import broadcast_to, moveaxis, prepend_axes
from daskmap.api.numpy.indexing.gathering import along, as_integers, with_axis
from daskmap.api.numpy.joining import concatenate
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.indexing.reading import checked_positions

_FEW_DELETED = 16
"""Up to so many positions are left out by slicing around them, which takes no array as long as the axis."""
_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_PAD_OPTIONS = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), ("", 0)),
}
"""The one keyword that each mode of `pad` takes, and its default."""


@implements(np.delete)
def delete(arr: TensorLike, obj: Any, axis: int | None = None) -> Tensor:
    """Leave out the positions along an axis that a slice, integers or a mask select."""
    tensor, axis = with_axis(arr, axis)
    extent = tensor.shape[axis]
    if isinstance(obj, Tensor):
        kept = full(extent, True)
        kept[obj] = False
        return tensor[along(axis, kept)]
    if isinstance(obj, slice):
        deleted = range(extent)[obj]
        if deleted and abs(deleted.step) == 1:
            first, last = sorted([deleted[0], deleted[-1]])
            return concatenate([tensor[along(axis, slice(first))], tensor[along(axis, slice(last + 1, None))]], axis)
        obj = np.arange(deleted.start, deleted.stop, deleted.step)
    elif np.asarray(obj).dtype.kind == "b":
        if np.shape(obj) != (extent,):
            raise ValueError(f"delete: a mask for axis {axis} needs shape ({extent},), and has {np.shape(obj)}")
        obj = np.flatnonzero(obj)
    positions = np.unique(checked_positions(as_integers(obj, "delete: indices").reshape(-1), extent, axis))
    if len(positions) > _FEW_DELETED:
        return tensor[along(axis, _all_but(positions, extent))]
    parts = map(slice, [0, *(positions + 1).tolist()], [*positions.tolist(), extent])
    return concatenate([tensor[along(axis, part)] for part in parts], axis)


def _all_but(positions: Any, extent: int) -> Any:
    """Return the mask of an axis that leaves out these positions."""
    kept = np.ones(extent, bool)
    kept[positions] = False
    return kept


@implements(np.insert)
def insert(arr: TensorLike, obj: Any, values: TensorLike, axis: int | None = None) -> Tensor:
    """Put values before the positions along an axis that a slice, integers or a mask select."""
    if isinstance(obj, Tensor):
        raise unsupported("numpy.insert with a Tensor of indices")
    tensor, axis = with_axis(arr, axis)
    extent = tensor.shape[axis]
    given = np.arange(*obj.indices(extent)) if isinstance(obj, slice) else np.asarray(obj)
    if given.ndim > 1:
        raise ValueError(f"insert: the indices must be a number or a vector, and have shape {given.shape}")
    positions = np.flatnonzero(given) if given.dtype.kind == "b" else as_integers(given, "insert: indices").reshape(-1)
    if outside := positions[(positions < -extent) | (positions > extent)].tolist():
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {extent}")
    positions = positions.astype(np.int64) + (positions < 0) * extent

    (inserted,) = prepend_axes(tensor.ndim, [values])
    if not given.ndim:
        inserted = moveaxis(inserted, 0, axis)
    count = inserted.shape[axis] if len(positions) == 1 else len(positions)
    inserted = broadcast_to(inserted.astype(tensor.dtype), _with_extent(tensor, axis, count))
    if len(positions) == 1:
        cut = int(positions[0])
        return concatenate([tensor[along(axis, slice(cut))], inserted, tensor[along(axis, slice(cut, None))]], axis)
    order = np.insert(np.arange(extent), positions, extent + np.arange(count))
    return concatenate([tensor, inserted], axis)[along(axis, order)]


def _with_extent(tensor: Tensor, axis: int, extent: int) -> tuple[int, ...]:
    """Return the tensor's shape, with this extent along one axis."""
    return (*tensor.shape[:axis], extent, *tensor.shape[axis + 1 :])


@implements(np.pad)
def pad(array: TensorLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Tensor:
    """Add elements before and after a tensor along each axis, as `numpy.pad` does.

    Parameters
    ----------
    array : Tensor or array_like
        The tensor.
    pad_width : int, sequence or dict
        How many elements to add: on all sides, as one `(before, after)` for all axes, or as such a pair for each axis.
        A dict has widths for just the axes that are its keys. A width may be larger than its axis.
    mode : str, default "constant"
        "constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "minimum", "mean", "median" or
        "empty".
    **kwargs
        The mode's `constant_values`, `end_values` or `stat_length`, in the forms that `pad_width` takes.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.pad([3, 8, 4], (0, 5), mode="wrap").compute()
    array([3, 8, 4, 3, 8, 4, 3, 8])
    """
    tensor = asarray(array)
    if callable(mode) or kwargs.get("reflect_type", "even") != "even":
        raise unsupported("numpy.pad with a function as its mode, or with reflect_type='odd',")
    if mode not in _PAD_OPTIONS:
        raise ValueError(f"pad: the mode must be one of {', '.join(_PAD_OPTIONS)}, not {mode!r}")
    keyword, default = _PAD_OPTIONS[mode]
    if unknown := sorted(kwargs.keys() - {keyword}):
        raise ValueError(f"pad: mode {mode!r} takes no {unknown[0]}=")
    widths = _widths(pad_width, tensor.ndim)
    given = kwargs.get(keyword, default)
    options = [[given] * 2] * tensor.ndim if isinstance(given, Tensor) else _pairs(given, tensor.ndim, keyword)

    for axis, (pair, (first_option, last_option)) in enumerate(zip(widths.tolist(), options, strict=True)):
        if any(pair):
            before = _border(tensor, axis, range(-pair[0], 0), mode, first_option)
            after = _border(tensor, axis, range(tensor.shape[axis], tensor.shape[axis] + pair[1]), mode, last_option)
            tensor = concatenate([before, tensor, after], axis)
    return tensor


def _pairs(given: Any, ndim: int, what: str) -> Any:
    """Return an argument of `pad` as an array with a row for each axis, and a column for each side."""
    try:
        return np.broadcast_to(given, (ndim, 2))
    except ValueError:
        raise ValueError(f"pad: {what} must be one value, a pair, or a pair for each of {ndim} axes") from None


def _widths(pad_width: Any, ndim: int) -> Any:
    if isinstance(pad_width, Mapping):
        by_axis = {normalize_axis_index(axis, ndim): each for axis, each in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    widths = as_integers(_pairs(pad_width, ndim, "pad_width"), "pad: the widths")
    if (widths < 0).any():
        raise ValueError(f"pad: the widths must not be negative, and are {widths.tolist()}")
    return widths


def _border(tensor: Tensor, axis: int, places: range, mode: str, option: Any) -> Tensor:
    """Return the slab for these places, which lie before the start of an axis or past its end."""
    extent = tensor.shape[axis]
    shape = _with_extent(tensor, axis, len(places))
    if mode == "constant" and isinstance(option, Tensor):
        return broadcast_to(option.astype(tensor.dtype), shape)
    if mode in ("constant", "empty") or not places:
        return full(shape, option if mode == "constant" else 0, tensor.dtype)
    if not extent:
        raise ValueError(f"pad: axis {axis} is empty, so only a constant can extend it")
    if mode in ("wrap", "reflect", "symmetric"):
        return tensor[along(axis, _folded(np.arange(places.start, places.stop), extent, mode))]

    is_before = places.start < 0
    length = 1 if mode not in _STATISTICS else extent if option is None else int(option)
    if length < 1:
        raise ValueError(f"pad: stat_length must be positive, not {length}")
    border = tensor[along(axis, slice(length) if is_before else slice(-length, None))]
    if mode in _STATISTICS:
        border = _STATISTICS[mode](border, axis=axis, keepdims=True)
        border = np.rint(border) if tensor.dtype.kind in "iu" and border.dtype.kind == "f" else border
    elif mode == "linear_ramp":
        counts = np.arange(len(places))[:: 1 if is_before else -1].reshape(-1, *[1] * (tensor.ndim - axis - 1))
        step = (border.astype(np.result_type(tensor.dtype, np.float64)) - option) / len(places)
        border = step * counts + option
        border = np.floor(border) if tensor.dtype.kind in "iu" else border
    return broadcast_to(border.astype(tensor.dtype), shape)


def _folded(places: Any, extent: int, mode: str) -> Any:
    """Return the positions within an axis that stand for some outside it, if it repeats or is mirrored at its ends."""
    if mode == "wrap":
        return places % extent
    repeats_the_edge = mode == "symmetric"
    period = 2 * extent if repeats_the_edge else max(2 * extent - 2, 1)
    within_period = places % period
    return np.where(within_period < extent, within_period, period - repeats_the_edge - within_period)
