"""Picks how a batch is tiled and grouped, by a model that `benchmarks/train_selector.py` fits to timings."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from daskmap.kernels.gemm_batch.batching import Heuristic, by_threshold, in_pairs, singly
from daskmap.program.items import Ints

SELECTOR = Path(__file__).with_name("selector.json")


@dataclass(frozen=True, slots=True)
class Choices:
    """What is settled before the engines start. They decide the rest."""

    threads: int | None = None
    shape: int | None = None
    heuristic: Heuristic = singly
    largest_shape: int | None = None
    """To which the tiles may grow."""


POLICIES = {
    "singly": Choices(),
    "by threshold": Choices(heuristic=by_threshold),
    "in pairs": Choices(heuristic=in_pairs),
    "up to 32², singly": Choices(threads=128, largest_shape=1),
    "up to 32², by threshold": Choices(threads=128, largest_shape=1, heuristic=by_threshold),
    "up to 64², singly": Choices(threads=128, largest_shape=2),
}
"""The second and the third are the paper's."""


@dataclass(frozen=True, slots=True)
class Selector:
    """For each policy, a linear model of the logarithm of its time, less the mean of that over all policies."""

    version: int
    fitted_on: str | None
    weights: dict[str, tuple[float, ...]]

    @staticmethod
    def features(m: Ints, n: Ints, k: Ints) -> NDArray[np.float64]:
        count, side, depth = np.log1p([len(k), np.sqrt(m.mean() * n.mean()), k.mean()])
        elements = count + 2 * side
        return np.array([1, count, side, depth, side**2, elements**2, elements * side, k.std() / (1 + k.mean())])

    def __call__(self, m: Ints, n: Ints, k: Ints) -> Choices:
        features = self.features(m, n, k)
        return POLICIES[min(self.weights, key=lambda policy: features @ self.weights[policy])]


@cache
def selector() -> Selector:
    return msgspec.json.decode(SELECTOR.read_bytes(), type=Selector)
