"""Arrays to test with, and their comparison."""

import numpy as np


def seq(*shape):
    return np.arange(1.0, np.prod(shape, dtype=int) + 1).reshape(shape)


def sample(shape, dtype="float64", seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "bu" else -3, 2 if dtype.kind == "b" else 4, (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def assert_same(actual, expected):
    """Type, dtype, shape and values."""
    expected = np.asarray(expected)
    assert isinstance(actual, np.ndarray if expected.ndim else np.generic)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        tolerance = 64 * float(np.finfo(expected.dtype).eps)
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)
