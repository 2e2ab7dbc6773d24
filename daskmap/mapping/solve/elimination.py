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

_MAX_VALUES = 48
"""At most so many of each variable's values are tried."""


def improve(problem: Problem, relaxation: Relaxation, most_entries: float) -> Assignment | None:
    """Return the relaxation's best assignment, or a better one among as many promising values as the entries allow."""
    best = relaxation.best
    width = _MAX_VALUES
    while best and problem.cost(best) > relaxation.bound * (1 + TOLERANCE) and width > 2:
        kept = []
        for lower_bounds, value in zip(relaxation.lower_bounds, best, strict=True):
            promising = np.argsort(lower_bounds, kind="stable")[:width]
            kept.append(np.union1d(promising, [value]))
        if found := eliminate(problem.restrict(kept), most_entries):
            found = unrestrict(found, kept)
            return found if problem.fits(found) else best
        width = width * 2 // 3
    return best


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
    best_values = {}  # For each variable, a table over the values of its neighbours.
    for variable, neighbours in order:
        axes = sorted((variable, *neighbours))
        total = np.zeros(())
        for scope, table in buckets.pop(variable):
            total = total + table.reshape([problem.sizes[each] if each in scope else 1 for each in axes])
        best_values[variable] = total.argmin(axis=axes.index(variable))
        if neighbours:
            add_to_bucket(neighbours, total.min(axis=axes.index(variable)))

    assignment = [0] * len(order)
    for variable, neighbours in reversed(order):
        assignment[variable] = int(best_values[variable][tuple(assignment[each] for each in neighbours)])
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
