"""Raises the lower bound of a finished search that has left a wide gap. It finds no plans.

The search lists the candidates that are likely to be best. A bound needs those that are hardest to rule out, and many
more of them. Two relaxations make that affordable:

- With ample memory no step needs rounds, which only add time. That leaves far fewer candidates.
- Where memory barely fits, few candidates of some steps do. Their tables stay small however long the other lists are,
  and the tables of two long lists are left out.
"""

import math
from collections.abc import Sequence

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.progress import track
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.coarse import node_level_bounds, stand_in_bounds
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.problem import Problem, Term, merge_terms
from daskmap.mapping.solve.ranking import Space, cheapest_first
from daskmap.mapping.solve.search import loads_of, make_problem
from daskmap.mapping.space.grids import Floats
from daskmap.program.items import Ints

_SUBGRADIENT_STEPS = 8


def bound_with_ample_memory(model: CostModel, spaces: Sequence[Space], effort: Effort, known_seconds: float) -> float:
    """Return a lower bound that ignores the budget. The `spaces` have no rounds."""
    bounds, _ = node_level_bounds(model, spaces, effort.for_node_grids().widest, known_seconds)
    lists = [_lowest(of_step, known_seconds, effort.bound_width) for of_step in bounds]
    grids = [space.grids.take(listed) for space, listed in zip(spaces, lists, strict=True)]
    return _bound(model, spaces, make_problem(model, grids, math.inf, exact=False), lists, bounds, known_seconds)


def bound_by_small_tables(
    model: CostModel, spaces: Sequence[Space], memory: float, effort: Effort, known_seconds: float
) -> float:
    """Return a lower bound from all the candidates of these spaces, and from those tables that are not too large.

    The program has no loops, whose carries would have tables on two other steps.
    """
    bounds, _ = node_level_bounds(model, spaces, effort.widest, known_seconds)
    lists = [_lowest(of_step, known_seconds, len(of_step)) for of_step in bounds]
    grids = [space.grids.take(listed) for space, listed in zip(spaces, lists, strict=True)]
    costs = []
    loads: list[Term] = []
    for step in track("costing long lists for a bound", range(len(grids))):
        is_kept = [len(earlier) * len(grids[step]) <= effort.bound_entries for earlier in grids[:step]] + [True]
        narrowed = [each if keeps else each.take([0]) for each, keeps in zip(grids, is_kept, strict=False)]
        for term in model.cost_terms(step, narrowed, exact=False):
            if is_kept[term.scope[0]]:
                costs.append(Term(term.scope, term.table.seconds))
            loads += (load for load in loads_of(term) if is_kept[load.scope[0]])
        gathers = model.least_gather_seconds(step, grids[step])
        costs += [Term((step,), seconds) for (holder, _), seconds in gathers if not is_kept[holder]]
    problem = Problem(tuple(map(len, grids)), merge_terms(costs), loads, memory - model.base_bytes)
    return _bound(model, spaces, problem, lists, bounds, known_seconds)


def _lowest(bounds: Floats, known_seconds: float, most: int) -> Ints:
    """Return one or more of a step's candidates with the lowest bounds. The last bound is that of omitted mappings."""
    viable = np.count_nonzero(bounds[:-1] <= known_seconds)
    return np.sort(cheapest_first(bounds[:-1])[: np.clip(viable, 1, most)])


def _bound(
    model: CostModel,
    spaces: Sequence[Space],
    problem: Problem,
    lists: Sequence[Ints],
    bounds: Sequence[Floats],
    known_seconds: float,
) -> float:
    """Return the least seconds of any plan, whether it keeps to the lists of the `problem` or leaves them."""
    relaxation = relax(problem, known_seconds, _SUBGRADIENT_STEPS)
    grids = [space.grids.take(listed) for space, listed in zip(spaces, lists, strict=True)]
    by_nodes = np.empty(len(lists))
    unlisted_seconds = np.empty(len(lists))
    for step, (space, listed) in enumerate(zip(spaces, lists, strict=True)):
        unlisted_bounds = np.delete(bounds[step], listed)
        by_nodes[step] = unlisted_bounds.min()
        least_seconds = np.delete(space.all_least_seconds, listed)
        unlisted_seconds[step] = least_seconds.min(where=unlisted_bounds <= known_seconds, initial=np.inf)
    by_stand_ins = stand_in_bounds(model, problem, grids, unlisted_seconds, known_seconds, relaxation.multipliers)
    by_lists = min(relaxation.bound, float(np.maximum(by_stand_ins, by_nodes).min()), known_seconds)
    return max(by_lists, *(float(of_step.min()) for of_step in bounds))
