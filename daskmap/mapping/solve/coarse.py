"""Bounds for candidates that are in no table, from two coarser problems.

One is to choose node factors alone. Traffic between nodes does not depend on how a node's share is cut among its
devices, so that problem is small even where a step has thousands of candidates. The other has one stand-in for
all that a step's shortlist leaves out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.problem import Problem, Term, merge_terms
from daskmap.mapping.solve.ranking import Space
from daskmap.mapping.space.grids import Floats, Grids, distinct_columns
from daskmap.program.items import Ints


def coarse_floors(
    model: CostModel, spaces: Sequence[Space], width: int, upper: float
) -> tuple[list[Floats], list[Floats]]:
    """For each candidate of each step, and last for those beyond: the least cost of a plan that takes it.

    Each step's node grids past the first `width` are taken to suit any neighbour. That keeps the floors true but
    flatters those grids, so the second list, for ranking, has the floors if they were not there.
    """
    known = {id(space): space for space in spaces}
    classified = {key: _classify(space, width) for key, space in known.items()}
    grids, classes, least = zip(*(classified[id(space)] for space in spaces), strict=True)
    never = 1e3 * sum(float(space.floors.max()) for space in spaces)
    pairs = [
        Term(scope, np.pad(table, (0, 1)))
        for step in range(len(spaces))
        for scope, table in model.node_extra_costs(step, grids)
    ]

    def floors(own: list[Floats]) -> list[Floats]:
        terms = merge_terms([Term((step,), table) for step, table in enumerate(own)] + pairs)
        by_class = relax(Problem(tuple(map(len, own)), terms, [], math.inf), upper).floors
        return [
            (floors - np.minimum(base, never))[which] + np.append(space.floors, space.beyond)
            for floors, base, which, space in zip(by_class, least, classes, spaces, strict=True)
        ]

    true = floors([np.minimum(each, never) for each in least])
    if all(math.isinf(each[-1]) for each in least):
        return true, true
    return true, floors([np.append(each[:-1], never) for each in least])


def _classify(space: Space, width: int) -> tuple[Grids, Ints, Floats]:
    """The first `width` distinct node grids; each candidate's; and their floors. One more class has the rest."""
    grids = space.grids
    first, which = distinct_columns(np.vstack([grids.nodes, grids.reuses, grids.even]))
    count = min(len(first), width)
    which = np.append(np.minimum(which, count), count)
    least = np.full(count + 1, np.inf)
    np.minimum.at(least, which, np.append(space.floors, space.beyond))
    chosen = grids.take(first[:count])
    return replace(chosen, devices=np.ones_like(chosen.nodes), rounds=np.ones_like(chosen.nodes)), which, least


def stand_in_floors(model: CostModel, problem: Problem, grids: Sequence[Grids], floors: Floats, upper: float) -> Floats:
    """For each step, the least cost of a plan in which it takes a Mapping off its list, of at least its floor."""
    if np.isinf(floors).all():
        return floors
    tables = {term.scope: np.pad(term.table, (0, 1)) for term in problem.costs}
    for step, own in enumerate(grids):
        tables[step,][-1] = min(floors[step], 1e3 * problem.most_cost)
        # A stand-in's own floor includes its gathers; those from a stand-in still cost what any layout would.
        for scope, least in model.pair_floors(step, own):
            tables[scope][-1, :-1] += least
    padded = Problem(tuple(size + 1 for size in problem.sizes), [Term(*each) for each in tables.items()], [], math.inf)
    return np.where(np.isinf(floors), np.inf, [each[-1] for each in relax(padded, upper).floors])
