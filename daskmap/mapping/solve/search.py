"""Finds the best Mapping for every step together.

A step may have a hundred thousand candidates, and tables on two steps grow as the square. So tables are built
for a shortlist, and one stand-in for each step, costed at the least that anything left out could cost, tells
whether the lists are long enough. Bounds then prune the lists, and Z3 decides among the survivors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import Decider, StepCost, StepMapping, fits
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.bounds import Relaxation, relax
from daskmap.mapping.solve.coarse import coarse_floors, stand_in_floors
from daskmap.mapping.solve.effort import NARROW, Effort
from daskmap.mapping.solve.elimination import improve
from daskmap.mapping.solve.greedy import greedy
from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms
from daskmap.mapping.solve.ranking import Space, cheapest_first
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.program.items import Ints


@dataclass(frozen=True, slots=True)
class Found:
    rows: tuple[int, ...]
    mappings: tuple[StepMapping, ...]
    costs: tuple[StepCost, ...]
    seconds: float
    """Infinite if it does not fit."""
    decided_by: Decider


def assess(model: CostModel, spaces: Sequence[Space], rows: Sequence[int], memory: float, decided_by: Decider) -> Found:
    mappings = tuple(space.grids.mapping(row) for space, row in zip(spaces, rows, strict=True))
    costs = model.evaluate(mappings)
    seconds = math.fsum(cost.seconds for cost in costs) if fits(costs, memory) else math.inf
    return Found(tuple(rows), mappings, costs, seconds, decided_by)


def tabulate(model: CostModel, grids: Sequence[Grids], memory: float, exact: bool) -> Problem:
    cost_terms = [
        each for step in range(len(grids)) for each in model.cost_terms(step, grids, exact, math.isfinite(memory))
    ]
    costs = merge_terms([Term(term.scope, term.table.seconds) for term in cost_terms])
    loads = [Term(c.scope, c.table.memory, c.during) for c in cost_terms] if math.isfinite(memory) else []
    return Problem(tuple(map(len, grids)), costs, loads, max(memory - model.base_bytes, 1e-9))


@dataclass(frozen=True, slots=True)
class Shortlists:
    rows: list[Ints]
    """For each step, of its Space."""
    relaxed: Relaxation
    unlisted: float
    """No plan that leaves the lists takes less."""


class Search:
    def __init__(self, model: CostModel, spaces: Sequence[Space], memory: float, effort: Effort) -> None:
        self._model, self._spaces, self._memory, self._effort = model, spaces, memory, effort
        self.best = assess(model, spaces, greedy(model, spaces, memory), memory, "bounds")
        self.bound = 0.0
        """No plan takes less."""
        self._seeds = [self.best.rows]
        if math.isfinite(memory):
            self._seeds.append(tuple(space.leanest for space in spaces))
            self._offer(self._seeds[-1], "bounds")

    def shortlist(self) -> Shortlists:
        """Lengthen the lists until nothing outside them could be better, or the effort is spent."""
        spaces = self._spaces
        floors = scores = [np.append(space.floors, space.beyond) for space in spaces]
        if max(map(len, floors)) > 2 * NARROW:
            floors, scores = coarse_floors(self._model, spaces, self._effort.widest // 2, self.best.seconds)
        for width in self._effort.widths(max(len(self._alive(each[:-1])) for each in floors)):
            alive = [self._alive(each[:-1]) for each in floors]
            lists = [self._list(step, alive[step], scores[step], width) for step in range(len(spaces))]
            grids = self._listed(lists)
            problem = tabulate(self._model, grids, self._memory, exact=False)
            relaxed = self._relax(problem, lists)

            left_out = [np.setdiff1d(rows, listed) for rows, listed in zip(alive, lists, strict=True)]
            least = [space.floors[rows].min(initial=space.beyond) for space, rows in zip(spaces, left_out, strict=True)]
            finely = stand_in_floors(self._model, problem, grids, np.array(least), self.best.seconds)
            coarsely = [np.delete(each, listed).min() for each, listed in zip(floors, lists, strict=True)]
            unlisted = float(np.maximum(finely, coarsely).min())
            self.bound = max(self.bound, min(relaxed.bound, unlisted))
            if unlisted >= self.best.seconds * (1 - TOLERANCE):
                break
        return Shortlists(lists, relaxed, unlisted)

    def decide(self, shortlists: Shortlists) -> None:
        """Cost the survivors on every device, prune again, and let Z3 choose."""
        devices = max(int(grids.device_count.max()) for grids in self._listed(shortlists.rows))
        lists, _, trimmed = self._survivors(shortlists.rows, shortlists.relaxed, self._effort.exact_width(devices))
        problem = tabulate(self._model, self._listed(lists), self._memory, exact=True)
        relaxed = self._relax(problem, lists)

        lists, values, dropped = self._survivors(lists, relaxed, self._effort.solver_width)
        shifted = [term.restricted(values) for term in relaxed.shifted]
        verdict = smt.cheapest(problem.restricted(values), shifted, self.best.seconds, self._effort.rlimit)
        if verdict.best is not None:
            self._offer(_picked(lists, verdict.best), "z3")
        solved = max(relaxed.bound, min(dropped, self.best.seconds if verdict.proven else 0.0))
        self.bound = max(self.bound, min(solved, trimmed, shortlists.unlisted))

    def _offer(self, rows: Sequence[int], decided_by: Decider) -> None:
        found = assess(self._model, self._spaces, rows, self._memory, decided_by)
        if found.seconds < self.best.seconds or (decided_by == "z3" and found.seconds <= self.best.seconds):
            self.best = found

    def _alive(self, floors: Floats) -> Ints:
        """A bound that equals the best plan's time is no reason to drop a candidate: Z3 chooses among equals."""
        return np.flatnonzero(floors <= self.best.seconds * (1 + TOLERANCE))

    def _list(self, step: int, alive: Ints, scores: Floats, width: int) -> Ints:
        if self._spaces[step].grids.reuses.any():
            width *= 2
        # The scores know of the neighbours but not of memory; the space's own order is the other way round.
        by_score = alive[cheapest_first(scores[alive])]
        by_order = alive[: width if math.isfinite(self._memory) else width // 4]
        known = [rows[step] for rows in (*self._seeds, self.best.rows)]
        return np.unique(np.concatenate([by_score[:width], by_order, known]))

    def _listed(self, lists: Sequence[Ints]) -> list[Grids]:
        return [space.grids.take(rows) for space, rows in zip(self._spaces, lists, strict=True)]

    def _relax(self, problem: Problem, lists: Sequence[Ints]) -> Relaxation:
        """Bound the problem, and take any better plan that turns up."""
        relaxed = relax(problem, self.best.seconds)
        choice = improve(problem, relaxed, self._effort.elimination_cells)
        if choice and problem.cost(choice) < self.best.seconds * (1 - TOLERANCE):
            self._offer(_picked(lists, choice), "bounds")
        return relaxed

    def _survivors(
        self, lists: Sequence[Ints], relaxed: Relaxation, width: float
    ) -> tuple[list[Ints], list[Ints], float]:
        """The most promising of those that the bounds leave, their places in the lists, and a floor for the rest."""
        places, floor = [], math.inf
        for rows, floors, incumbent in zip(lists, relaxed.floors, self.best.rows, strict=True):
            alive, kept = self._alive(floors), rows == incumbent
            kept[alive[np.argsort(floors[alive], kind="stable")[: max(int(width), 4)]]] = True
            places.append(np.flatnonzero(kept))
            floor = min(floor, float(floors[~kept].min(initial=np.inf)))
        return [rows[kept] for rows, kept in zip(lists, places, strict=True)], places, floor


def _picked(lists: Sequence[Ints], choice: Assignment) -> list[int]:
    return [int(rows[value]) for rows, value in zip(lists, choice, strict=True)]
