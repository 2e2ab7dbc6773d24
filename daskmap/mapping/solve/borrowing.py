"""Lists the grids that give a step's indices the factors that other steps have.

A plan in which all steps are cut alike moves little between them. But no step may gain by such a grid unless its
neighbours take it too, at both levels at once.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskmap.mapping.schedule import StepCost, StepMapping
from daskmap.mapping.space.candidates import can_cut
from daskmap.mapping.space.grids import Grids, distinct_columns
from daskmap.program.items import Ints

_MAX_PATTERNS = 6
_FEW_PATTERNS = 2
_MAX_PLACEMENTS = 120

Pattern = tuple[tuple[int, int], ...]
"""The node factor and the device factor of each index that a grid cuts, whichever indices those are."""


def common_patterns(mappings: Sequence[StepMapping], costs: Sequence[StepCost]) -> tuple[Pattern, ...]:
    """Return the patterns of the steps that do most work, and those of the same steps if they cut only one index."""
    work_seconds: dict[Pattern, float] = defaultdict(float)
    for mapping, cost in zip(mappings, costs, strict=True):
        pairs = zip(mapping.nodes, mapping.devices, strict=True)
        pattern = tuple(sorted(pair for pair in pairs if pair != (1, 1)))
        on_one_index = ((math.prod(mapping.nodes), math.prod(mapping.devices)),)
        if pattern and not mapping.packed:
            for each in dict.fromkeys([pattern, on_one_index]):
                work_seconds[each] += cost.compute_seconds
    patterns = sorted(work_seconds, key=lambda pattern: -work_seconds[pattern])[:_MAX_PATTERNS]
    if len(patterns) > _FEW_PATTERNS:
        return tuple(patterns)  # More would crowd out the grids that could first bring the steps into line.
    return tuple(dict.fromkeys([*patterns, *_slightly_smaller(patterns)]))


def _slightly_smaller(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Return the first pattern of one index, with a node or two fewer, or a device fewer in each node.

    Such a count may divide the extent better, but only if all steps change to it at once.
    """
    for pattern in patterns:
        if len(pattern) == 1:
            ((nodes, devices),) = pattern
            counts = [(nodes - 1, devices), (nodes - 2, devices), (nodes, devices - 1)]
            return [(pair,) for pair in counts if min(pair) >= 1]
    return []


def with_patterns(chosen: Grids, patterns: Sequence[Pattern]) -> Grids:
    """Return one grid, and each other that places one of these patterns on the Op's indices."""
    op = chosen.op
    cuttable = [index for index in range(len(op.indices)) if op.most_parts(index) > 1]
    columns = [tuple(zip(chosen.nodes[:, 0].tolist(), chosen.devices[:, 0].tolist(), strict=True))]
    for pattern in patterns:
        for indices in itertools.islice(itertools.permutations(cuttable, len(pattern)), _MAX_PLACEMENTS):
            placed = dict(zip(indices, pattern, strict=True))
            columns.append(tuple(placed.get(index, (1, 1)) for index in range(len(op.indices))))
    distinct = list(dict.fromkeys(columns))
    factors = np.array(distinct, np.int64).reshape(len(distinct), len(op.indices), 2).T
    grids = replace(chosen.take(np.zeros(len(distinct), int)), nodes=factors[0], devices=factors[1])
    return grids.take(can_cut(op, grids.parts))


def by_grid(grids: Grids) -> list[Ints]:
    """Group the numbers of the mappings by their node and device factors."""
    firsts, which = distinct_columns(np.vstack([grids.nodes, grids.devices]))
    return [np.flatnonzero(which == group) for group in range(len(firsts))]
