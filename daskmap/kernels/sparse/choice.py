"""Picks a sparse kernel, by a decision tree that `benchmarks/train_ttm.py` fits to timings.

That script uses scikit-learn, and writes the tree into the package as JSON. Only a tree for CPUs ships; until `make
gpu-check` has trained one for GPUs, `choose_method` follows a fixed rule there.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from daskmap.program.groups import Groups
from daskmap.program.op import DType
from daskmap.program.pattern import Pattern

GENERATED_DTYPES = "fd"
"""The characters of the dtypes that have the hierarchical and the coordinate kernel."""
TREES = Path(__file__).with_name("trees")
"""The directory with a tree for each kind of device that has been measured: cpu.json, and perhaps gpu.json."""
_GPU_TEAMS = 1 << 16
"""A GPU works on about this many groups at once."""
_SHORT_FIBRE = 256
"""A fibre with no more entries than this never holds up a launch."""


class Method(StrEnum):
    """The three kernels of a sparse product."""

    HIERARCHICAL = "hierarchical"
    """Walks the groups, and writes each row of the result once."""
    UNFOLDED = "unfolded"
    """Hands a CSR matrix to SciPy or cuSPARSE."""
    COORDINATE = "coordinate"
    """Walks the entries, each of which has the number of its group."""


def parse_method(name: object) -> Method | None:
    """Check a user's `method` argument, and return the Method that it names. None leaves the choice open."""
    if name is None:
        return None
    if name not in list(Method):
        known = ", ".join(repr(method.value) for method in Method)
        raise ValueError(f"method must be None or one of {known}, not {name!r}")
    return Method(str(name))


def forced_method(named: Method | None, dtype: DType) -> Method | None:
    """Return the method that the dtype or the user dictates, or None if there is a choice to make."""
    return named if dtype.char in GENERATED_DTYPES else Method.UNFOLDED


class Features(NamedTuple):
    """What a tree knows of a product. The stored trees name these fields."""

    nonzeros: float
    order: float
    """The number of the tensor's sparse axes."""
    density: float
    mean_fibre: float
    """The mean number of entries in a fibre."""
    fibre_variation: float
    """The standard deviation of the fibres' lengths, over their mean."""
    fibre_changes: float
    """The share of fibres that are not as long as the one before."""
    longest_share: float
    """The share of the entries that lie in the longest fibre."""
    mode_length: float
    """The number of the factor's rows."""
    row_bytes: float
    factor_bytes: float
    result_bytes: float

    @classmethod
    def of(cls, pattern: Pattern, fibres: Groups, mode_length: int, row_bytes: int) -> "Features":
        """Measure the product of a tensor with these fibres and a factor with `mode_length` rows."""
        lengths = fibres.lengths
        return cls(
            nonzeros=fibres.entries,
            order=len(pattern.extents),
            density=pattern.density,
            mean_fibre=lengths.mean,
            fibre_variation=lengths.deviation / (lengths.mean or 1),
            fibre_changes=lengths.changes,
            longest_share=lengths.most / (fibres.entries or 1),
            mode_length=mode_length,
            row_bytes=row_bytes,
            factor_bytes=mode_length * row_bytes,
            result_bytes=len(fibres) * row_bytes,
        )


@dataclass(frozen=True, slots=True)
class Split:
    """An inner node of a tree, which compares one of the Features with a threshold."""

    feature: str
    threshold: float
    at_most: "Split | Method"
    above: "Split | Method"


@dataclass(frozen=True, slots=True)
class Tree:
    """A decision tree, as it is stored in JSON. Calling it gives the method for a product."""

    version: int
    measured_on: str
    root: Split | Method

    def __call__(self, features: Features) -> Method:
        node = self.root
        while isinstance(node, Split):
            node = node.at_most if getattr(features, node.feature) <= node.threshold else node.above
        return node


def tree_path(gpu: bool) -> Path:
    """Return where the tree for that kind of device is stored, whether or not it exists."""
    return TREES / ("gpu.json" if gpu else "cpu.json")


@cache
def _load_tree(gpu: bool) -> Tree | None:
    path = tree_path(gpu)
    return msgspec.json.decode(path.read_bytes(), type=Tree) if path.exists() else None


def choose_method(features: Features, gpu: bool) -> Method:
    """Return the method that should be fastest, by the device's tree, or by a rule if it has none."""
    if tree := _load_tree(gpu):
        return tree(features)
    # In the hierarchical kernel one team sums a whole fibre, so none may outlast the rest of the launch.
    longest_fibre = features.longest_share * features.nonzeros
    entries_per_team = features.nonzeros / _GPU_TEAMS
    is_balanced = longest_fibre <= max(entries_per_team, _SHORT_FIBRE)
    return Method.HIERARCHICAL if is_balanced else Method.COORDINATE
