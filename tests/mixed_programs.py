"""Seeded programs that mix indexing, scans, windows, sorts and transforms. Each runs on NumPy arrays and on Tensors.

A step takes a random generator, an array, and `wrap`, which may turn a further operand into a Tensor.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

DTYPES = ["float64", "float32", "float64", "int64", "int8", "uint8", "uint64", "bool", "complex128", "float16"]
LARGEST = 20_000


def pick(rng, *options):
    return options[rng.integers(len(options))]


def numbers(rng, shape, dtype):
    """Small whole numbers with many ties. Floats have some NaNs, infinities and negative zeros."""
    dtype = np.dtype(dtype)
    x = np.asarray(rng.integers(0 if dtype.kind in "bu" else -3, 2 if dtype.kind == "b" else 4, shape)).astype(dtype)
    if dtype.kind == "c":
        x += 1j * rng.integers(-1, 2, shape)
    if dtype.kind == "f":
        x[rng.random(shape) < pick(rng, 0, 0.01, 0.2)] = pick(rng, np.nan, np.nan, -0.0, np.inf)
    return x


def _axis(rng, x):
    return int(rng.integers(x.ndim))


def _slice(rng, extent):
    start, stop = sorted(rng.integers(0, extent + 1, 2).tolist())
    return pick(rng, slice(None), slice(start, None), slice(start, stop + 1, 2), slice(stop, None, -pick(rng, 1, 3)))


def _positions(rng, extent, shape):
    return rng.integers(-extent, extent, shape).astype(pick(rng, "int64", "int32"))


def _key(rng, x, wrap):
    key = [_slice(rng, extent) for extent in x.shape]
    count = pick(rng, 1, 3, 9, x.shape[0], 0)
    for axis in {_axis(rng, x) for _ in range(pick(rng, 1, 1, 2))}:
        key[axis] = wrap(_positions(rng, x.shape[axis], pick(rng, count, count, (2, 1), ())))
    return tuple(key)


def slice_it(rng, x, wrap):
    return x[tuple(pick(rng, *[_slice(rng, n)] * 4, n // 2) for n in x.shape)]


def move(rng, x, wrap):
    axis = _axis(rng, x)
    return pick(
        rng,
        lambda: x.transpose(rng.permutation(x.ndim).tolist()),
        lambda: x.T,
        lambda: np.expand_dims(x, axis),
        lambda: x.reshape(x.shape[-1], -1),
        lambda: np.roll(x, 2, axis),
        lambda: np.concatenate([x, np.flip(x, axis)], axis),
        lambda: np.pad(x, [(2, 1) if each == axis else (0, 0) for each in range(x.ndim)], "reflect"),
        lambda: np.repeat(x, 2, axis),
    )()


def calculate(rng, x, wrap):
    other = wrap(numbers(rng, x.shape[_axis(rng, x) :], pick(rng, x.dtype, "int8")))
    return pick(rng, np.add, np.multiply, np.maximum, np.greater)(x, other)


def reduce(rng, x, wrap):
    reduced = pick(rng, np.sum, np.max, np.nansum)(x, axis=_axis(rng, x), keepdims=True)
    return pick(rng, lambda: reduced, lambda: x + reduced)()


def gather(rng, x, wrap):
    return x[_key(rng, x, wrap)]


def gather_along(rng, x, wrap):
    axis = _axis(rng, x)
    own = pick(rng, lambda: np.argsort(x, axis, stable=True), lambda: np.argmax(x, axis, keepdims=True))()
    return np.take_along_axis(x, own, axis)


def assign(rng, x, wrap):
    x = x.copy()
    for _ in range(pick(rng, 1, 1, 3)):
        key = pick(rng, _key(rng, x, wrap), tuple(_slice(rng, n) for n in x.shape))
        shape = x[key].shape
        x[key] = pick(rng, 1, wrap(numbers(rng, shape[pick(rng, 0, 1) :], x.dtype)), np.flip(x[key].copy()))
    return x


def scatter(rng, x, wrap):
    x = x.copy()
    key = _key(rng, x, wrap)
    pick(rng, np.add, np.add, np.maximum, np.fmin).at(x, key, np.flip(x[key].copy()))
    return x


def select(rng, x, wrap):
    axis = _axis(rng, x)
    mask = pick(rng, x, x[(0,) * axis], x[(..., *[0] * axis)]).real > 0
    key = (..., mask) if mask.shape == x.shape[axis:] else mask
    if pick(rng, True, False):
        return x[key]
    changed = x.copy()
    changed[key] = pick(rng, 0, np.flip(x[key]))
    return changed


def find_distinct(rng, x, wrap):
    return pick(rng, lambda: np.unique(x), lambda: np.unique_inverse(x > 0)[1], lambda: np.argwhere(x))()


def scan(rng, x, wrap):
    function = pick(rng, np.cumsum, np.cumsum, np.nancumsum, np.maximum.accumulate, np.fmin.accumulate)
    return function(x, axis=_axis(rng, x))


def find_extreme(rng, x, wrap):
    return pick(rng, np.argmin, np.argmax)(x, axis=pick(rng, None, *range(x.ndim)), keepdims=pick(rng, True, False))


def slide(rng, x, wrap):
    axes = sorted({_axis(rng, x) for _ in range(pick(rng, 1, 1, 2))})
    widths = [min(pick(rng, 1, 2, 3, 4, 11), x.shape[axis]) for axis in axes]
    if pick(rng, True, False):
        before = {axis: int(rng.integers(width)) for axis, width in zip(axes, widths, strict=True)}
        after = {axis: width - 1 - before[axis] for axis, width in zip(axes, widths, strict=True)}
        x = np.pad(x, [(before.get(axis, 0), after.get(axis, 0)) for axis in range(x.ndim)], constant_values=1)
    windows = sliding_window_view(x, widths, axes)
    own = tuple(range(-len(axes), 0))
    return pick(
        rng,
        lambda: windows.sum(own),
        lambda: np.nansum(windows * 2, own),
        lambda: windows.min(own),
        lambda: windows.argmax(-1),
        lambda: (windows * np.arange(widths[-1])).sum(own),
        lambda: windows,
    )()


def sort(rng, x, wrap):
    return pick(rng, np.sort, np.argsort)(x, axis=pick(rng, None, *range(x.ndim)), stable=True)


def search(rng, x, wrap):
    return np.searchsorted(np.sort(x[(0,) * (x.ndim - 1)]), x, pick(rng, "left", "right"))


def find_quantiles(rng, x, wrap):
    x = np.clip(x.real.astype(float), -99, 99)
    axis = pick(rng, None, *range(x.ndim), (0, -1)[: x.ndim])
    if pick(rng, True, False):
        return pick(rng, np.median, np.nanmedian)(x, axis, keepdims=pick(rng, True, False))
    return pick(rng, np.quantile, np.nanquantile)(x, pick(rng, 0.25, [0.5, 1, 0]), axis)


def transform(rng, x, wrap):
    x = np.clip(np.nan_to_num(x.real.astype(float)), -99, 99)
    axes = rng.permutation(x.ndim)[: pick(rng, 1, 2, 3)].tolist()
    lengths = [x.shape[axis] + pick(rng, 0, 0, 1, -1) for axis in axes]
    spectrum = pick(rng, np.fft.fftn, np.fft.rfftn, np.fft.ifftn, np.fft.irfftn)(x, lengths, axes, "ortho")
    return np.floor(spectrum.real + 2 * spectrum.imag + 0.123456789)  # So that later ties do not rest on rounding.


STEPS = [
    *[slice_it, move, calculate, gather, assign, scan, slide] * 2,
    reduce, gather_along, scatter, find_extreme, sort, search, find_quantiles, transform,
]  # fmt: skip
SHAPING_STEPS = [select, select, find_distinct]
"""Their shapes depend on the data."""


def _is_exact(array):
    if array.dtype.kind not in "fc":
        return array.dtype.itemsize < 8 or np.abs(array.astype(float)).max(initial=0) < 1e9
    finite = array[np.isfinite(array)]
    if array.dtype.kind == "c" and finite.size < array.size:
        return False
    return np.abs(finite).max(initial=0) < 2 ** np.finfo(array.dtype).nmant / 16


class MixedProgram:
    """An input, and steps that NumPy takes on it."""

    def __init__(self, seed, steps=STEPS + SHAPING_STEPS):
        rng = np.random.default_rng(seed)
        shape = [pick(rng, 1, 2, 3, 5, 6, 8, 12, 17) for _ in range(pick(rng, 1, 2, 2, 3))]
        shape[rng.integers(len(shape))] = pick(rng, 7, 24, 40, 300, 613) if len(shape) < 3 else 16
        self.input = x = numbers(rng, shape, pick(rng, *DTYPES))
        self.steps = []
        for number in range(pick(rng, 2, 3, 4, 6)):
            step = pick(rng, *steps)
            try:
                y = np.asarray(step(np.random.default_rng([seed, number]), x, np.asarray))
            except (ValueError, IndexError, ZeroDivisionError):
                continue
            if y.size <= LARGEST and y.ndim <= 5 and _is_exact(y):
                self.steps.append((step, [seed, number]))
                x = y

    def __repr__(self):
        return f"{self.input.dtype}{self.input.shape}: " + ", ".join(step.__name__ for step, _ in self.steps)

    def __call__(self, x, wrap=np.asarray):
        """Return the input, and the result of each step."""
        values = [x]
        for step, seed in self.steps:
            values.append(step(np.random.default_rng(seed), values[-1], wrap))
        return values
