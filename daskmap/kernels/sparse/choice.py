"""Picks a sparse kernel, by a decision tree that `benchmarks/train_ttm.py` fits to timings."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from daskmap.program.groups import Groups
from daskmap.program.op import DType
from daskmap.program.pattern import Pattern

GENERATED = "fd"
"""The dtypes that have the hierarchical and the coordinate kernel."""
TREES = Path(__file__).with_name("trees")
"""One for each kind of device that has been measured: cpu.json, and perhaps gpu.json."""
_GPU_TEAMS = 1 << 16
"""About as many groups as a GPU works on at once."""


class Method(StrEnum):
    HIERARCHICAL = "hierarchical"
    UNFOLDED = "unfolded"
    COORDINATE = "coordinate"


def method_named(name: object) -> Method | None:
    if name is not None and name not in list(Method):
        raise ValueError(f"method must be None or one of {', '.join(repr(str(m)) for m in Method)}, not {name!r}")
    return None if name is None else Method(str(name))


def forced(named: Method | None, dtype: DType) -> Method | None:
    """None if there is a choice to make."""
    return named if dtype.char in GENERATED else Method.UNFOLDED


class Features(NamedTuple):
    nonzeros: float
    order: float
    density: float
    mean_fibre: float
    fibre_variation: float
    fibre_changes: float
    longest_share: float
    mode_length: float
    row_bytes: float
    factor_bytes: float
    result_bytes: float

    @classmethod
    def of(cls, pattern: Pattern, fibres: Groups, mode_length: int, row_bytes: int) -> "Features":
        _, mean, most, deviation, changes = fibres.lengths
        lengths = mean, deviation / (mean or 1), changes, most / (fibres.entries or 1)
        sizes = mode_length, row_bytes, mode_length * row_bytes, len(fibres) * row_bytes
        return cls(fibres.entries, len(pattern.extents), pattern.density, *lengths, *sizes)


@dataclass(frozen=True, slots=True)
class Split:
    feature: str
    threshold: float
    at_most: "Split | Method"
    above: "Split | Method"


@dataclass(frozen=True, slots=True)
class Tree:
    version: int
    measured_on: str
    root: Split | Method

    def __call__(self, features: Features) -> Method:
        node = self.root
        while isinstance(node, Split):
            node = node.at_most if getattr(features, node.feature) <= node.threshold else node.above
        return node


def path_for(gpu: bool) -> Path:
    return TREES / ("gpu.json" if gpu else "cpu.json")


@cache
def _tree(gpu: bool) -> Tree | None:
    return msgspec.json.decode(path_for(gpu).read_bytes(), type=Tree) if path_for(gpu).exists() else None


def chosen(features: Features, gpu: bool) -> Method:
    """Without a tree, by a rule: a team sums a fibre alone, so none may outlast the rest of the launch."""
    if tree := _tree(gpu):
        return tree(features)
    is_even = features.longest_share * features.nonzeros <= max(features.nonzeros / _GPU_TEAMS, 256)
    return Method.HIERARCHICAL if is_even else Method.COORDINATE
