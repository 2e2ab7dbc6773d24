"""Random sparse tensors whose fibres along the last mode have chosen lengths."""

import math

import numpy as np

import daskmap as dm
from daskmap.program.pattern import Pattern

SPREADS = ("equal", "Poisson", "geometric", "power law")


def lengths_of(rng, nonzeros, mean, spread):
    count = max(int(nonzeros / mean), 1)
    if spread == "equal":
        return np.full(count, round(mean))
    if spread == "power law":
        weights = np.arange(1, count + 1) ** -rng.uniform(0.6, 1.3)
        return 1 + rng.multinomial(max(nonzeros - count, 0), rng.permutation(weights / weights.sum()))
    return 1 + rng.poisson(mean - 1, count) if spread == "Poisson" else rng.geometric(1 / mean, count)


def random_entries(rng, nonzeros, mean, spread, order, mode_length, dtype="float64"):
    """Coordinates in a random order, values and a shape. A few coordinates may repeat."""
    lengths = lengths_of(rng, nonzeros, mean, spread)
    others = (math.ceil((len(lengths) * rng.uniform(1.1, 20)) ** (1 / (order - 1))),) * (order - 1)
    fibres = np.repeat(rng.choice(math.prod(others), len(lengths), replace=False), lengths)
    coords = np.array([*np.unravel_index(rng.permutation(fibres), others), rng.integers(mode_length, size=len(fibres))])
    return coords, rng.random(len(fibres), dtype), (*others, mode_length)


def as_array(coords, values, shape):
    return dm.SparseArray(*Pattern.of(list(coords), values, shape), tuple(range(len(shape))))
