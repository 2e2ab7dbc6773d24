"""Sliding windows."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from daskmap.api.constants import constant_of
from daskmap.api.creation import zeros
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.indexing.editing import pad
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.moves import Join
from daskmap.ops.movement import materialise
from daskmap.ops.windows import Sliding
from daskmap.program.spans import Window
from daskmap.program.values import OpResult, View


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: TensorLike,
    window_shape: int | Sequence[int],
    axis: int | Sequence[int] | None = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Tensor:
    """Return the windows that slide along axes, as `numpy.lib.stride_tricks.sliding_window_view` does.

    A reduction or a contraction over the windows does not build them.

    Parameters
    ----------
    x : Tensor or array_like
        The tensor.
    window_shape : int or sequence of int
        The width of the window along each axis. The result ends with a further axis for each.
    axis : int or sequence of int, optional
        The axes that the window slides along. By default, all.
    subok : bool, default False
        It makes no difference.
    writeable : bool, default False
        Only False is taken.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> np.lib.stride_tricks.sliding_window_view(dm.asarray([1, 2, 3, 4]), 3).sum(-1).compute()
    array([6, 9])
    """
    if writeable:
        raise ValueError("sliding_window_view: the windows of a Tensor cannot be written to")
    tensor = asarray(x)
    widths = list(map(operator.index, np.atleast_1d(window_shape)))
    axes = tuple(range(tensor.ndim)) if axis is None else normalize_axis_tuple(axis, tensor.ndim, allow_duplicate=True)
    if len(widths) != len(axes):
        raise ValueError(f"sliding_window_view: window_shape {tuple(widths)} needs a width for each of axes {axes}")
    shape = list(tensor.shape)
    for each, width in zip(axes, widths, strict=True):
        if not 0 <= width <= shape[each]:
            raise ValueError(
                f"sliding_window_view: a window of {width} does not fit axis {each} of shape {tensor.shape}"
            )
        shape[each] -= width - 1
    if not all(shape + widths):
        return zeros(shape + widths, tensor.dtype)
    view = view_of(tensor)
    if len(set(axes)) == len(axes):
        return Tensor(_slide(view, axes, widths))
    for each, width in zip(axes, widths, strict=True):
        view = _slide(view, [each], [width])
    return Tensor(view)


def _slide(view: View, axes: Sequence[int], widths: Sequence[int]) -> View:
    """Return the windows along distinct axes. Padding with a constant becomes part of them, and is never built."""
    width_along = {view.axes[axis]: width for axis, width in zip(axes, widths, strict=True) if width > 1}
    if not width_along:
        return View(view.value, view.axes + (None,) * len(axes))
    value = view.value
    before: dict[int | None, int] = {}
    fill: np.generic = value.dtype.type(0)
    inner = View.of(value)
    while padding := _padding_of(inner):
        is_same_fill = not before or padding.fill.tobytes() == fill.tobytes()
        is_within_reach = max(padding.before, padding.after) < width_along.get(padding.axis, 0)
        if padding.axis in before or not (is_same_fill and is_within_reach):
            break
        before[padding.axis] = padding.before
        fill = padding.fill
        inner = padding.operand
    if None in inner.axes:
        inner = materialise(inner)

    # `inner` shows the operand with the axes of the padded value.
    windows = []
    positions = list(inner.value.shape)
    for axis, width in width_along.items():
        assert axis is not None
        stored = inner.axes[axis]
        assert stored is not None
        windows.append(Window(stored, width, before.get(axis, 0), inner.shape[axis]))
        positions[stored] = value.shape[axis] - width + 1
    windowed = Sliding(inner.value, tuple(windows), tuple(positions), fill).windowed()
    further = iter(range(len(positions), len(windowed.axes)))
    window_axes = (next(further) if width > 1 else None for width in widths)
    return windowed.select([*inner.select(view.axes).axes, *window_axes])


class _Padding(NamedTuple):
    """A constant on both sides of an operand, along one axis."""

    operand: View
    axis: int
    before: int
    after: int
    fill: np.generic


def _padding_of(view: View) -> _Padding | None:
    """Return how a view was padded, if it was. The operand has the view's axes."""
    value = view.value
    if not (isinstance(value, OpResult) and isinstance(join := value.op.kernel, Join)) or value.op.items:
        return None
    parts = [View(*each) for each in zip(value.inputs, join.operands, strict=True)]
    parts = [part for part in parts if all(part.shape)]
    constants = [constant_of(part.value) for part in parts]
    fills = {each.tobytes(): each for each in constants if each is not None}
    middles = [number for number, each in enumerate(constants) if each is None]
    if len(fills) != 1 or len(middles) != 1 or any(part.dtype != value.dtype for part in parts):
        return None
    if join.axis not in view.axes:
        return None
    (middle,) = middles
    before, after = (sum(part.shape[join.axis] for part in side) for side in (parts[:middle], parts[middle + 1 :]))
    return _Padding(parts[middle].select(view.axes), view.axes.index(join.axis), before, after, *fills.values())


@implements(np.convolve)
def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """Return the discrete convolution of two vectors, as a contraction over windows."""
    signal, weights = sorted(_vectors("convolve", a, v), key=len, reverse=True)
    return _weigh_windows(signal, weights[::-1], mode, len(weights) // 2)


@implements(np.correlate)
def correlate(a: TensorLike, v: TensorLike, mode: str = "valid") -> Tensor:
    """Return the cross-correlation of two vectors, as a contraction over windows."""
    first, second = _vectors("correlate", a, v)
    second = second.conj() if second.dtype.kind == "c" else second
    if len(first) >= len(second):
        return _weigh_windows(first, second, mode, len(second) // 2)
    return _weigh_windows(second[::-1], first[::-1], mode, (len(first) - 1) // 2)


def _vectors(function: str, *operands: TensorLike) -> list[Tensor]:
    tensors = list(map(asarray, operands))
    for tensor in tensors:
        if tensor.ndim > 1 or not tensor.size:
            raise ValueError(f"{function} takes vectors that are not empty, and not shape {tensor.shape}")
    return [tensor.reshape(-1) for tensor in tensors]


def _weigh_windows(signal: Tensor, weights: Tensor, mode: str, centre: int) -> Tensor:
    """Return the product of each window with the weights. In mode "same", `centre` zeros come before the signal."""
    reach = len(weights) - 1
    paddings = {"full": (reach, reach), "same": (centre, reach - centre), "valid": (0, 0)}
    if mode not in paddings:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', and is {mode!r}")
    return sliding_window_view(pad(signal, paddings[mode]), len(weights)) @ weights
