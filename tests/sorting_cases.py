"""Arrays that are hard to sort."""

import numpy as np


def awkward(shape, dtype="float64", seed=0):
    """Numbers with many ties, and the extremes of their dtype."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        x = np.empty(shape, dtype)
        x.real, x.imag = awkward(shape, x.real.dtype, seed), awkward(shape, x.real.dtype, seed + 1)
        return x
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    extremes = (
        [np.nan, -np.nan, np.inf, -np.inf, -0.0] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    pool = np.concatenate([np.array(extremes, dtype), np.arange(-9, 9).astype(dtype)])
    return np.asarray(rng.choice(pool, shape))
