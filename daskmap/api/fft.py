"""The functions of `numpy.fft`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from daskmap.api.arguments import refuse_out
from daskmap.api.creation import arange, zeros
from daskmap.api.device import check_device
from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import roll
from daskmap.api.numpy.ufuncs import where
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.fft.transform import Kind, Transform
from daskmap.ops.fft import fourier_transform
from daskmap.program.expr import is_half

Ints = Sequence[int] | None

_OPPOSITE_NORMS = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@implements(np.fft.fft)
def fft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the discrete Fourier transform along one axis, as `numpy.fft.fft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points. The axis is cut short or padded with zeros to have so many.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, in single precision if `a` is in single or half precision.

    Examples
    --------
    >>> dm.fft.fft([1.0, 2.0, 3.0, 4.0]).real.compute()
    array([10., -2., -2., -2.])
    """
    refuse_out(out, "fft")
    return _transform(Kind.FORWARD, a, [_optional_points(n)], [axis], norm)


@implements(np.fft.ifft)
def ifft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the inverse of `fft`, as `numpy.fft.ifft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points. The axis is cut short or padded with zeros to have so many.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, in single precision if `a` is in single or half precision.

    Examples
    --------
    >>> dm.fft.ifft([4.0, 0.0, 0.0, 0.0]).real.compute()
    array([1., 1., 1., 1.])
    """
    refuse_out(out, "ifft")
    return _transform(Kind.INVERSE, a, [_optional_points(n)], [axis], norm)


@implements(np.fft.rfft)
def rfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute half the spectrum of real numbers along one axis, as `numpy.fft.rfft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points. The axis is cut short or padded with zeros to have so many.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, and has the `n // 2 + 1` frequencies that are not negative.

    Examples
    --------
    >>> dm.fft.rfft([1.0, 2.0, 3.0, 4.0]).real.compute()
    array([10., -2., -2.])
    """
    refuse_out(out, "rfft")
    return _transform(Kind.FROM_REAL, a, [_optional_points(n)], [axis], norm)


@implements(np.fft.irfft)
def irfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the inverse of `rfft`, as `numpy.fft.irfft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points of the result. By default it is `2 * (m - 1)`, for an axis of extent `m`.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is real.

    Examples
    --------
    >>> dm.fft.irfft([10, -2 + 2j, -2]).compute()
    array([1., 2., 3., 4.])
    """
    refuse_out(out, "irfft")
    return _transform(Kind.TO_REAL, a, [_optional_points(n)], [axis], norm)


@implements(np.fft.hfft)
def hfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the spectrum of a Hermitian signal from its first half, as `numpy.fft.hfft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points of the result. By default it is `2 * (m - 1)`, for an axis of extent `m`.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is real.

    Examples
    --------
    >>> dm.fft.hfft([1.0, 2.0, 3.0]).compute()
    array([ 8., -2.,  0., -2.])
    """
    refuse_out(out, "hfft")
    return irfft(asarray(a).conj(), n, axis, _OPPOSITE_NORMS[_check_norm(norm)])


@implements(np.fft.ihfft)
def ihfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the inverse of `hfft`, as `numpy.fft.ihfft` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor. The axis may be longer than a device can hold.
    n : int, optional
        The number of points. The axis is cut short or padded with zeros to have so many.
    axis : int, default -1
        The axis to transform.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, and has the first `n // 2 + 1` points of the signal.

    Examples
    --------
    >>> dm.fft.ihfft([8.0, -2.0, 0.0, -2.0]).real.compute()
    array([1., 2., 3.])
    """
    refuse_out(out, "ihfft")
    return rfft(a, n, axis, _OPPOSITE_NORMS[_check_norm(norm)]).conj()


@implements(np.fft.fftn)
def fftn(a: TensorLike, s: Ints = None, axes: Ints = None, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the Fourier transform along several axes, as `numpy.fft.fftn` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    s : sequence of int, optional
        The number of points along each axis, as `n` is for `fft`. -1 stands for the extent of `a`.
    axes : sequence of int, optional
        The axes to transform. By default they are the last `len(s)`, or all.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, in single precision if `a` is in single or half precision.

    Examples
    --------
    >>> dm.fft.fftn(dm.ones((2, 3, 4))).real.max().compute()
    np.float64(24.0)
    """
    refuse_out(out, "fftn")
    return _transform(Kind.FORWARD, a, s, axes, norm)


@implements(np.fft.fft2)
def fft2(a: TensorLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None, out: None = None) -> Tensor:
    """Compute `fftn` along the last two axes. `a`, `s`, `axes`, `norm` and `out` are as for `fftn`.

    Examples
    --------
    >>> dm.fft.fft2(dm.ones((2, 3, 4))).real.max().compute()
    np.float64(12.0)
    """
    return fftn(a, s, axes, norm, out)


@implements(np.fft.ifftn)
def ifftn(a: TensorLike, s: Ints = None, axes: Ints = None, norm: str | None = None, out: None = None) -> Tensor:
    """Compute the inverse transform along several axes, as `numpy.fft.ifftn` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    s : sequence of int, optional
        The number of points along each axis, as `n` is for `ifft`. -1 stands for the extent of `a`.
    axes : sequence of int, optional
        The axes to transform. By default they are the last `len(s)`, or all.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex, in single precision if `a` is in single or half precision.

    Examples
    --------
    >>> dm.fft.ifftn(dm.ones((2, 3, 4))).real.sum().compute()
    np.float64(1.0)
    """
    refuse_out(out, "ifftn")
    return _transform(Kind.INVERSE, a, s, axes, norm)


@implements(np.fft.ifft2)
def ifft2(a: TensorLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None, out: None = None) -> Tensor:
    """Compute `ifftn` along the last two axes. `a`, `s`, `axes`, `norm` and `out` are as for `ifftn`.

    Examples
    --------
    >>> dm.fft.ifft2(dm.ones((2, 3, 4))).real.sum().compute()
    np.float64(2.0)
    """
    return ifftn(a, s, axes, norm, out)


@implements(np.fft.rfftn)
def rfftn(a: TensorLike, s: Ints = None, axes: Ints = None, norm: str | None = None, out: None = None) -> Tensor:
    """Compute half the spectrum of real numbers along several axes, as `numpy.fft.rfftn` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    s : sequence of int, optional
        The number of points along each axis, as `n` is for `rfft`. -1 stands for the extent of `a`.
    axes : sequence of int, optional
        The axes to transform. By default they are the last `len(s)`, or all.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is complex. Along the last of the axes, it has only the frequencies that are not negative.

    Examples
    --------
    >>> dm.fft.rfftn(dm.ones((2, 3, 4))).shape
    (2, 3, 3)
    """
    refuse_out(out, "rfftn")
    return _transform(Kind.FROM_REAL, a, s, axes, norm)


@implements(np.fft.rfft2)
def rfft2(a: TensorLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None, out: None = None) -> Tensor:
    """Compute `rfftn` along the last two axes. `a`, `s`, `axes`, `norm` and `out` are as for `rfftn`.

    Examples
    --------
    >>> dm.fft.rfft2(dm.ones((2, 3, 4))).shape
    (2, 3, 3)
    """
    return rfftn(a, s, axes, norm, out)


@implements(np.fft.irfftn)
def irfftn(a: TensorLike, s: Ints = None, axes: Ints = None, norm: str | None = None, out: None = None) -> Tensor:
    """Compute real numbers from half their spectrum along several axes, as `numpy.fft.irfftn` does.

    Parameters
    ----------
    a : Tensor or array_like
        The tensor.
    s : sequence of int, optional
        The number of points along each axis, as `n` is for `irfft`. -1 stands for the extent of `a`.
    axes : sequence of int, optional
        The axes to transform. By default they are the last `len(s)`, or all.
    norm : {"backward", "ortho", "forward"}, optional
        Which direction divides by the number of points. With "ortho", both divide by its square root.
    out : None
        Only None is taken, since the result is lazy.

    Returns
    -------
    Tensor
        It is real.

    Examples
    --------
    >>> dm.fft.irfftn(dm.ones((2, 3, 4))).shape
    (2, 3, 6)
    """
    refuse_out(out, "irfftn")
    return _transform(Kind.TO_REAL, a, s, axes, norm)


@implements(np.fft.irfft2)
def irfft2(a: TensorLike, s: Ints = None, axes: Ints = (-2, -1), norm: str | None = None, out: None = None) -> Tensor:
    """Compute `irfftn` along the last two axes. `a`, `s`, `axes`, `norm` and `out` are as for `irfftn`.

    Examples
    --------
    >>> dm.fft.irfft2(dm.ones((2, 3, 4))).shape
    (2, 3, 6)
    """
    return irfftn(a, s, axes, norm, out)


def fftfreq(n: int, d: Any = 1.0, device: object = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return the frequency of each element of a spectrum, as `numpy.fft.fftfreq` does. The workers make them.

    Parameters
    ----------
    n : int
        The number of points.
    d : float, default 1.0
        The distance between neighbouring points.
    device : None or "auto"
        The plan decides where tiles lie.
    dtype : dtype, default float64
        A real floating-point type.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> dm.fft.fftfreq(4, d=0.25).compute()
    array([ 0.,  1., -2., -1.])
    """
    check_device(device)
    positions = arange(_check_points(n))
    cycles = where(positions < (n + 1) // 2, positions, positions - n)
    return _as_frequencies(cycles, n * d, dtype)


def rfftfreq(n: int, d: Any = 1.0, device: object = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return the frequencies of half a spectrum. `n`, `d`, `device` and `dtype` are as for `fftfreq`.

    Examples
    --------
    >>> dm.fft.rfftfreq(4, d=0.25).compute()
    array([0., 1., 2.])
    """
    check_device(device)
    return _as_frequencies(arange(_check_points(n) // 2 + 1), n * d, dtype)


@implements(np.fft.fftshift)
def fftshift(x: TensorLike, axes: int | Ints = None) -> Tensor:
    """Roll a spectrum `x` so that frequency 0 is in the middle of these `axes`, by default of all.

    Examples
    --------
    >>> dm.fft.fftshift([0, 1, 2, -2, -1]).compute()
    array([-2, -1,  0,  1,  2])
    """
    return _roll_by_half(asarray(x), axes, direction=1)


@implements(np.fft.ifftshift)
def ifftshift(x: TensorLike, axes: int | Ints = None) -> Tensor:
    """Undo `fftshift` of `x` along these `axes`, by default along all.

    Examples
    --------
    >>> dm.fft.ifftshift([-2, -1, 0, 1, 2]).compute()
    array([ 0,  1,  2, -2, -1])
    """
    return _roll_by_half(asarray(x), axes, direction=-1)


def _transform(kind: Kind, a: TensorLike, s: Sequence[int | None] | None, axes: Ints, norm: str | None) -> Tensor:
    """Check the arguments of any transform, and return its result."""
    tensor = Tensor(view_of(a))
    if kind is Kind.FROM_REAL and tensor.dtype.kind == "c":
        raise TypeError(f"a real transform takes real numbers, not {tensor.dtype}. Use fft, or pass the real part.")
    if axes is None:
        axes = range(-(tensor.ndim if s is None else len(s)), 0)
    checked_axes = tuple(normalize_axis_index(axis, tensor.ndim) for axis in axes)
    given = [None] * len(checked_axes) if s is None else list(s)
    if len(given) != len(checked_axes):
        raise ValueError(f"s has {len(given)} entries, but axes has {len(checked_axes)}")
    if not checked_axes:
        if kind is not kind.complex:
            raise ValueError("a real transform needs at least one axis")
        return tensor

    lengths = []
    for number, (axis, length) in enumerate(zip(checked_axes, given, strict=True), 1):
        extent = tensor.shape[axis]
        if length is None:
            length = 2 * (extent - 1) if kind is Kind.TO_REAL and number == len(given) else extent
        lengths.append(_check_points(extent if length == -1 else length))
    transform = Transform(kind, checked_axes, tuple(lengths), _check_norm(norm))
    result = tensor
    for part in _without_repeated_axes(transform):
        result = _apply(part, result)
    keeps_half = kind is Kind.TO_REAL and len(checked_axes) == 1 and is_half(tensor.dtype)
    return result.astype(tensor.dtype) if keeps_half else result


def _without_repeated_axes(transform: Transform) -> list[Transform]:
    """Return the transform, or its axes one by one in NumPy's order if it takes one of them twice."""
    if len(set(transform.axes)) == len(transform.axes):
        return [transform]
    kinds = [*[transform.kind.complex] * (len(transform.axes) - 1), transform.kind]
    fields = zip(kinds, transform.axes, transform.lengths, strict=True)
    parts = [Transform(kind, (axis,), (length,), transform.norm) for kind, axis, length in fields]
    return parts if transform.kind is Kind.TO_REAL else parts[::-1]


def _apply(transform: Transform, tensor: Tensor) -> Tensor:
    """Return a transform along distinct axes. It reads only the points that it takes."""
    if not tensor.size:
        return zeros(transform.result_shape(tensor.shape), transform.result_dtype(tensor.dtype))
    key = [slice(None)] * tensor.ndim
    for axis, length in zip(transform.axes, transform.lengths, strict=True):
        is_half_spectrum = transform.kind is Kind.TO_REAL and axis == transform.real_axis
        key[axis] = slice(length // 2 + 1 if is_half_spectrum else length)
    return Tensor(fourier_transform(view_of(tensor[tuple(key)]), transform))


def _check_points(n: int) -> int:
    if operator.index(n) < 1:
        raise ValueError(f"a Fourier transform needs at least one point, not {n}")
    return operator.index(n)


def _optional_points(n: int | None) -> int | None:
    return None if n is None else _check_points(n)


def _check_norm(norm: str | None) -> str:
    if norm is not None and norm not in _OPPOSITE_NORMS:
        raise ValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm or "backward"


def _as_frequencies(cycles: Tensor, duration: Any, dtype: DTypeLike | None) -> Tensor:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise ValueError(f"frequencies need a real floating-point dtype, not {np.dtype(dtype)}")
    frequencies = cycles * (1.0 / duration)
    return frequencies if dtype is None else frequencies.astype(dtype)


def _roll_by_half(tensor: Tensor, axes: int | Ints, direction: int) -> Tensor:
    rolled = normalize_axis_tuple(range(tensor.ndim) if axes is None else axes, tensor.ndim, allow_duplicate=True)
    if not rolled:
        return tensor
    return roll(tensor, [direction * (tensor.shape[axis] // 2) for axis in rolled], rolled)
