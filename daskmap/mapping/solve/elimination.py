"""The exact optimum of a small Problem, capacity aside, by eliminating one variable at a time.

Message passing can misjudge cycles, which programs have wherever a tensor is read twice. They are sparse enough
for this to mend.
"""

import heapq
import math

import numpy as np

from daskmap.mapping.solve.bounds import Relaxation
from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem
from daskmap.mapping.space.grids import Floats

_WIDEST = 48


def _order(problem: Problem) -> list[tuple[int, tuple[int, ...]]]:
    """Each variable with the neighbours it has when its turn comes: always one with the smallest table."""
    neighbours: dict[int, set[int]] = {variable: set() for variable in range(len(problem.sizes))}
    for term in problem.costs:
        for variable in term.scope:
            neighbours[variable].update(each for each in term.scope if each != variable)

    def cells(variable: int) -> int:
        return math.prod(problem.sizes[each] for each in (variable, *neighbours[variable]))

    queue, order = sorted((cells(variable), variable) for variable in neighbours), []
    while queue:
        size, variable = heapq.heappop(queue)
        if variable in neighbours and size == cells(variable):
            others = neighbours.pop(variable)
            order.append((variable, tuple(sorted(others))))
            for other in others:
                neighbours[other] = (neighbours[other] | others) - {other, variable}
                heapq.heappush(queue, (cells(other), other))
    return order


def improve(problem: Problem, relaxed: Relaxation, most_cells: float) -> Assignment | None:
    """The relaxation's best choice, or a better one among as many promising values as `most_cells` allows."""
    choice, width = relaxed.best, _WIDEST
    while choice and problem.cost(choice) > relaxed.bound * (1 + TOLERANCE) and width > 2:
        kept = [
            np.union1d(np.argsort(floors, kind="stable")[:width], [value])
            for floors, value in zip(relaxed.floors, choice, strict=True)
        ]
        if found := eliminate(problem.restricted(kept), most_cells):
            found = tuple(int(values[position]) for values, position in zip(kept, found, strict=True))
            return found if problem.fits(found) else choice
        width = width * 2 // 3
    return choice


def eliminate(problem: Problem, most_cells: float) -> Assignment | None:
    """None if its tables would have more than `most_cells` entries in all."""
    order = _order(problem)
    if sum(math.prod(problem.sizes[each] for each in (variable, *rest)) for variable, rest in order) > most_cells:
        return None
    turn = {variable: n for n, (variable, _) in enumerate(order)}
    buckets: dict[int, list[tuple[tuple[int, ...], Floats]]] = {variable: [] for variable in turn}
    for term in problem.costs:
        buckets[min(term.scope, key=turn.__getitem__)].append((term.scope, term.table))
    replies = {}
    for variable, rest in order:
        axes = sorted((variable, *rest))
        tables = (
            table.reshape([problem.sizes[a] if a in scope else 1 for a in axes])
            for scope, table in buckets.pop(variable)
        )
        total = sum(tables, np.zeros(()))
        replies[variable] = total.argmin(axis=axes.index(variable))
        if rest:
            buckets[min(rest, key=turn.__getitem__)].append((rest, total.min(axis=axes.index(variable))))
    choice = [0] * len(order)
    for variable, rest in reversed(order):
        choice[variable] = int(replies[variable][tuple(choice[each] for each in rest)])
    return tuple(choice)
