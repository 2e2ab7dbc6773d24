"""Picks how a batch is tiled and grouped, by a model that `benchmarks/train_selector.py` fits to timings.

`make gpu-check` times the policies on random batches, and rewrites `selector.json`. As shipped, the model has not been
fitted, and always picks "singly".
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from daskmap.kernels.gemm_batch.batching import Heuristic, group_by_threshold, group_in_pairs, group_singly
from daskmap.program.items import Ints

SELECTOR_PATH = Path(__file__).with_name("selector.json")


@dataclass(frozen=True, slots=True)
class Policy:
    """A policy: the choices that are made before the tiling and batching engines start. They settle any None."""

    threads: int | None = None
    """The threads of each block."""
    shape: int | None = None
    """The number of the shape that all tiles take."""
    heuristic: Heuristic = group_singly
    largest_shape: int | None = None
    """The number of the largest shape to which the tiles may grow."""


POLICIES = {
    "singly": Policy(),
    "by threshold": Policy(heuristic=group_by_threshold),
    "in pairs": Policy(heuristic=group_in_pairs),
    "up to 32², singly": Policy(threads=128, largest_shape=1),
    "up to 32², by threshold": Policy(threads=128, largest_shape=1, heuristic=group_by_threshold),
    "up to 64², singly": Policy(threads=128, largest_shape=2),
}
"""The policies, by their names in `selector.json`. "by threshold" and "in pairs" are the paper's."""


@dataclass(frozen=True, slots=True)
class Selector:
    """For each policy, a linear model of the logarithm of its time, less the mean of that over all policies."""

    version: int
    fitted_on: str | None
    """The name of the GPU that was timed, or None if the model has not been fitted."""
    weights: dict[str, tuple[float, ...]]

    @staticmethod
    def features(m: Ints, n: Ints, k: Ints) -> NDArray[np.float64]:
        """Return the model's inputs for products of these extents. Counts and sizes enter as logarithms."""
        mean_side = np.sqrt(m.mean() * n.mean())
        count, side, depth = np.log1p([len(k), mean_side, k.mean()])
        elements = count + 2 * side
        depth_spread = k.std() / (1 + k.mean())
        return np.array([1, count, side, depth, side**2, elements**2, elements * side, depth_spread])

    def __call__(self, m: Ints, n: Ints, k: Ints) -> Policy:
        """Return the policy that the model expects to be the fastest for products of these extents."""
        features = self.features(m, n, k)
        fastest = min(self.weights, key=lambda name: features @ self.weights[name])
        return POLICIES[fastest]


@cache
def load_selector() -> Selector:
    """Return the model that comes with the package."""
    return msgspec.json.decode(SELECTOR_PATH.read_bytes(), type=Selector)
