"""Finds the exact optimum of a small Problem, capacity aside, by eliminating one variable at a time.

Message passing can misjudge cycles, which programs have wherever a tensor is read twice. They are sparse enough
for this to mend.
"""

import heapq
import math
from collections.abc import Iterable

import numpy as np

from daskmap.mapping.solve.bounds import Relaxation
from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, unrestrict
from daskmap.mapping.space.grids import Floats
from daskmap.program.items import Ints

_MAX_VALUES = 48
"""At most so many of each variable's values are tried."""
_PROPOSALS_PER_PASS = 6


def improve(problem: Problem, relaxation: Relaxation, start: Assignment, most_entries: float) -> Assignment | None:
    """Return the cheapest assignment found that fits, given a `start` that need not.

    Each pass solves exactly among the best assignment's values and a few others. Those are the values with the lowest
    bounds, and then those of the relaxation's proposals, each of which is good in some part of the program.
    """
    fitting = [each for each in (relaxation.best, start) if each and problem.fits(each)]
    best = min(fitting, key=problem.cost, default=None)
    # These costs charge for memory, which elimination knows nothing of.
    priced = Problem(problem.sizes, relaxation.reparametrised, loads=[], capacity=math.inf)
    by_bound = [np.argsort(lower_bounds, kind="stable") for lower_bounds in relaxation.lower_bounds]
    proposals = np.array(sorted(dict.fromkeys(relaxation.proposals), key=priced.cost)).T
    width = _MAX_VALUES
    passes = [by_bound, *(list(proposals[:, first:]) for first in range(0, proposals.shape[-1], _PROPOSALS_PER_PASS))]
    for rankings in passes:
        while best and problem.cost(best) > relaxation.bound * (1 + TOLERANCE) and width > 1:
            kept = [_first_distinct(value, ranking, width) for value, ranking in zip(best, rankings, strict=True)]
            if found := eliminate(priced.restrict(kept), most_entries):
                found = problem.descend(unrestrict(found, kept))
                if problem.fits(found) and problem.cost(found) < problem.cost(best):
                    best = found
                break
            width = width * 2 // 3
    return best


def _first_distinct(value: int, others: Ints, count: int) -> Ints:
    return np.array(list(dict.fromkeys([value, *others[: 4 * count].tolist()]))[:count])


def eliminate(problem: Problem, most_entries: float) -> Assignment | None:
    """Return the cheapest assignment, or None if the tables would have more than `most_entries` in all."""
    order = _elimination_order(problem)
    if sum(_entries(problem, variable, neighbours) for variable, neighbours in order) > most_entries:
        return None
    position = {variable: n for n, (variable, _) in enumerate(order)}
    buckets: dict[int, list[tuple[tuple[int, ...], Floats]]] = {variable: [] for variable in position}

    def add_to_bucket(scope: tuple[int, ...], table: Floats) -> None:
        first_to_go = min(scope, key=position.__getitem__)
        buckets[first_to_go].append((scope, table))

    for term in problem.costs:
        add_to_bucket(term.scope, term.table)
    best_values = {}  # For each variable, its free neighbours, and a table over their values.
    for variable, neighbours in order:
        # An array has at most 64 axes, so the neighbours that have no choice get none.
        free = [each for each in neighbours if problem.sizes[each] > 1]
        axes = sorted((variable, *free))
        total = np.zeros(())
        for scope, table in buckets.pop(variable):
            total = total + table.reshape([problem.sizes[each] if each in scope else 1 for each in axes])
        best_values[variable] = free, total.argmin(axis=axes.index(variable))
        if neighbours:
            add_to_bucket(neighbours, total.min(axis=axes.index(variable)))

    assignment = [0] * len(order)
    for variable, (free, table) in reversed(best_values.items()):
        assignment[variable] = int(table[tuple(assignment[each] for each in free)])
    return tuple(assignment)


def _elimination_order(problem: Problem) -> list[tuple[int, tuple[int, ...]]]:
    """Return each variable with the neighbours that it has when its turn comes. The smallest table always goes next."""
    neighbours: dict[int, set[int]] = {variable: set() for variable in range(len(problem.sizes))}
    for term in problem.costs:
        for variable in term.scope:
            neighbours[variable].update(each for each in term.scope if each != variable)

    def entries(variable: int) -> int:
        return _entries(problem, variable, neighbours[variable])

    queue = sorted((entries(variable), variable) for variable in neighbours)
    order = []
    while queue:
        queued_entries, variable = heapq.heappop(queue)
        is_stale = variable not in neighbours or queued_entries != entries(variable)
        if is_stale:
            continue
        others = neighbours.pop(variable)
        order.append((variable, tuple(sorted(others))))
        for other in others:
            neighbours[other] = (neighbours[other] | others) - {other, variable}
            heapq.heappush(queue, (entries(other), other))
    return order


def _entries(problem: Problem, variable: int, neighbours: Iterable[int]) -> int:
    return math.prod(problem.sizes[each] for each in (variable, *neighbours))
