"""Independent answers for stencils, from NumPy and from gcc."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

_PADDING = {"fixed": "edge", "periodic": "wrap", "constant": "constant", "reflect": "symmetric"}
_WIDE = 8


class _Shifts:
    def __init__(self, array, boundaries, value, offsets):
        self._shape, self._offsets = array.shape, offsets
        for axis, boundary in enumerate(boundaries):
            widths = [(_WIDE * (axis == each),) * 2 for each in range(array.ndim)]
            if boundary == "constant" and value is not None:
                array = np.pad(array, widths, constant_values=value)
            else:
                array = np.pad(array, widths, _PADDING["reflect" if boundary == "constant" else boundary])
        self._padded = array

    def __getitem__(self, offset):
        self._offsets.append(offset := np.atleast_1d(offset))
        return self._padded[tuple(slice(_WIDE + by, _WIDE + by + n) for by, n in zip(offset, self._shape, strict=True))]


def by_numpy(update, x, steps, boundary="fixed", *, value=0, coefficients=()):
    """The user's own function, on padded arrays."""
    boundaries, offsets = [boundary] * x.ndim if isinstance(boundary, str) else boundary, [[0] * x.ndim]
    fields = [
        _Shifts(np.broadcast_to(each, x.shape).astype(x.dtype), boundaries, None, offsets) for each in coefficients
    ]
    for _ in range(steps):
        new = np.broadcast_to(update(_Shifts(x, boundaries, value, offsets), *fields), x.shape)
        margins = np.abs(offsets).max(axis=0) * [each == "fixed" for each in boundaries]
        inner = tuple(slice(m, max(n - m, 0)) for m, n in zip(margins, x.shape, strict=True))
        x = x.copy()
        x[inner] = new[inner]
    return x


@cache
def compiled(source, *flags):
    with tempfile.TemporaryDirectory() as directory:
        command = ["gcc", "-x", "c", "-", "-shared", "-fPIC", *flags, "-lm", "-o", Path(directory) / "c.so"]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(command[-1])


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def by_gcc(source, x, steps, *arguments):
    """For C that defines `sweep(steps, extents, buffers, ...)`."""
    buffers, extents = np.stack([x, x]), np.array(x.shape, np.intc)
    library = compiled(source, f"-DREAL={'float' if x.dtype == np.float32 else 'double'}")
    library.sweep(steps, pointer(extents), pointer(buffers), *arguments)
    return buffers[steps % 2]


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=64 * np.finfo(expected.dtype).eps * scale)
