"""Independent answers for stencils, and random stencils to ask about."""

import ctypes
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

BOUNDARIES = ("fixed", "periodic", "constant", "reflect")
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


def grid(shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).random(shape).astype(dtype)


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=64 * np.finfo(expected.dtype).eps * scale)


@dataclass(frozen=True)
class Case:
    x: np.ndarray
    steps: int
    boundary: tuple
    offsets: tuple
    kind: str
    coefficients: tuple

    def update(self, u, *fields):
        cells = [u[offset] for offset in self.offsets]
        if fields:
            cells[0] = cells[0] * fields[0][self.offsets[-1]]
        if self.kind == "maximum":  # Neither a sum nor a star, in any order of planes.
            return np.maximum(0.5 * cells[-1], 0.75 * np.abs(cells[len(cells) // 2] - cells[0])) + 0.125
        if self.kind == "symmetric":
            cells += [u[-first, *others] for first, *others in self.offsets]
            return sum(cells) / len(cells)
        total = sum((n + 1) * cell * (-1) ** (n // 2) for n, cell in enumerate(cells)) / len(cells) ** 2
        return np.sqrt(total * total + 1) - 0.5 if self.kind == "root" else total

    @property
    def arguments(self):
        return self.update, self.x, self.steps, self.boundary

    @property
    def keywords(self):
        return {"value": 0.625, "coefficients": self.coefficients}

    @property
    def expected(self):
        return by_numpy(*self.arguments, **self.keywords)


@st.composite
def cases(draw, most_steps=9):
    rank, dtype = draw(st.integers(1, 3)), draw(st.sampled_from(["float32", "float64"]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = tuple(int(rng.integers(1, 5 if rng.random() < 0.15 else (300, 70, 26)[rank - 1])) for _ in range(rank))
    radii = rng.integers(0, (5, 4, 3)[rank - 1], rank)
    offsets = rng.integers(-radii, radii + 1, (rng.integers(1, 7), rank))
    if draw(st.booleans()):  # A star.
        offsets *= np.eye(rank, dtype=int)[rng.integers(rank, size=len(offsets))]
    field = grid([n if rng.random() < 0.7 else 1 for n in shape], dtype, seed=1)
    return Case(
        grid(shape, dtype),
        int(rng.integers(1, most_steps + 1)),
        tuple(rng.choice(BOUNDARIES, rank).tolist()),
        tuple(map(tuple, offsets.tolist())),
        str(rng.choice(["linear", "root", "maximum", "symmetric"])),
        (field,) * draw(st.booleans()),
    )
