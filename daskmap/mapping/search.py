"""Finds the best Mapping for every step together.

A step may have a hundred thousand candidates, and tables on two steps grow as the square. So tables are built
for a shortlist, and one stand-in for each step, costed at the least that anything left out could cost, tells
whether the lists are long enough. Bounds then prune the lists, and Z3 decides among the survivors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping import smt
from daskmap.mapping.bounds import Relaxation, relax
from daskmap.mapping.coarse import coarse_floors
from daskmap.mapping.cost import CostModel
from daskmap.mapping.elimination import eliminate
from daskmap.mapping.greedy import greedy
from daskmap.mapping.grids import Floats, Grids, Ints
from daskmap.mapping.problem import TOLERANCE, Problem, Term, merged
from daskmap.mapping.schedule import Decider, Mapping, StepCost
from daskmap.mapping.spaces import Space

# What one unit of effort buys. All are counts, so the same question always gets the same answer.
_FIRST_WIDTH = 32
_WIDEST = 4096
_MANY_STEPS = 30
"""In longer programs the gaps of all steps add up, so a narrow first pass prunes nothing."""
_TABLE_CELLS = 1_500_000
_TABLE_CELLS_PER_PAIR = 130_000
_EXACT_CELLS = 10_000_000
_SOLVER_CELLS = 12_000
_ELIMINATION_WIDTH = 48
_ELIMINATION_CELLS = 500_000
_RLIMIT = 1_000_000


@dataclass(frozen=True, slots=True)
class Found:
    rows: tuple[int, ...]
    mappings: tuple[Mapping, ...]
    costs: tuple[StepCost, ...]
    seconds: float
    """Infinite if it does not fit."""
    decided_by: Decider


def assess(model: CostModel, spaces: Sequence[Space], rows: Sequence[int], memory: float, decided_by: Decider) -> Found:
    mappings = tuple(space.grids.mapping(row) for space, row in zip(spaces, rows, strict=True))
    costs = model.evaluate(mappings)
    fits = all(cost.peak_bytes <= memory for cost in costs)
    seconds = math.fsum(cost.seconds for cost in costs) if fits else math.inf
    return Found(tuple(rows), mappings, costs, seconds, decided_by)


def tabulate(model: CostModel, grids: Sequence[Grids], memory: float, exact: bool) -> Problem:
    charges = [each for step in range(len(grids)) for each in model.charges(step, grids, exact, math.isfinite(memory))]
    costs = merged([Term(charge.scope, charge.price.seconds) for charge in charges])
    loads = [Term(c.scope, c.price.memory, c.during) for c in charges] if math.isfinite(memory) else []
    return Problem(tuple(map(len, grids)), costs, loads, max(memory - model.resident_bytes, 1e-9))


class Search:
    def __init__(self, model: CostModel, spaces: Sequence[Space], memory: float, effort: float) -> None:
        self._model, self._spaces, self._memory, self._effort = model, spaces, memory, effort
        self.best = assess(model, spaces, greedy(model, spaces, memory), memory, "bounds")
        self._pairs = model.pair_count
        self.bound = 0.0
        """No plan takes less."""
        self._seeds = [self.best.rows]
        if math.isfinite(memory):
            self._seeds.append(tuple(space.leanest for space in spaces))
            self._offer(self._seeds[-1], "bounds")

    def _offer(self, rows: Sequence[int], decided_by: Decider) -> None:
        found = assess(self._model, self._spaces, rows, self._memory, decided_by)
        if found.seconds < self.best.seconds or (decided_by == "z3" and found.seconds <= self.best.seconds):
            self.best = found

    def _listed(self, lists: Sequence[Ints]) -> list[Grids]:
        return [space.grids.take(rows) for space, rows in zip(self._spaces, lists, strict=True)]

    def _relax(self, problem: Problem, lists: Sequence[Ints]) -> Relaxation:
        """Bound the problem, and take any better plan that turns up."""
        relaxed = relax(problem, self.best.seconds)
        choice, width = relaxed.best, _ELIMINATION_WIDTH
        while choice and problem.cost(choice) > relaxed.bound * (1 + TOLERANCE) and width > 2:
            kept = [
                np.union1d(np.argsort(floors, kind="stable")[:width], [value])
                for floors, value in zip(relaxed.floors, choice, strict=True)
            ]
            if found := eliminate(problem.restricted(kept), self._effort * _ELIMINATION_CELLS * len(kept)):
                found = tuple(int(values[position]) for values, position in zip(kept, found, strict=True))
                choice = found if problem.fits(found) else choice
                break
            width = width * 2 // 3
        if choice and problem.cost(choice) < self.best.seconds * (1 - TOLERANCE):
            self._offer([int(rows[value]) for rows, value in zip(lists, choice, strict=True)], "bounds")
        return relaxed

    def shortlist(self) -> None:
        """Lengthen the lists until nothing outside them could be better, or the effort is spent."""
        spaces, cells = self._spaces, max(_TABLE_CELLS / max(self._pairs, 1e-9), _TABLE_CELLS_PER_PAIR)
        widest = max(int(min(math.sqrt(self._effort * cells), _WIDEST * self._effort)), _FIRST_WIDTH)
        floors = scores = [np.append(space.floors, space.beyond) for space in spaces]
        if max(map(len, floors)) > 2 * _FIRST_WIDTH:
            floors, scores = coarse_floors(self._model, spaces, widest // 2, self.best.seconds)
        for width in (_FIRST_WIDTH, widest):
            # Equal bounds are no reason to drop a candidate here: Z3 is the one to choose among equals.
            alive = [np.flatnonzero(each[:-1] <= self.best.seconds * (1 + TOLERANCE)) for each in floors]
            longest = max(map(len, alive))
            if width < widest and (longest <= 2 * width or (longest <= 2 * widest and len(spaces) > _MANY_STEPS)):
                continue
            if longest > 8 * widest and len(spaces) > _MANY_STEPS:
                width = max(width // 3, _FIRST_WIDTH)
            lists = [self._list(step, alive[step], scores[step], width) for step in range(len(spaces))]
            grids = self._listed(lists)
            problem = tabulate(self._model, grids, self._memory, exact=False)
            self._lists, self._relaxed = lists, self._relax(problem, lists)

            left_out = [np.setdiff1d(rows, listed) for rows, listed in zip(alive, lists, strict=True)]
            least = [space.floors[rows].min(initial=space.beyond) for space, rows in zip(spaces, left_out, strict=True)]
            coarsely = [np.delete(each, listed).min() for each, listed in zip(floors, lists, strict=True)]
            self._unlisted = float(np.maximum(self._stand_in_floors(problem, grids, np.array(least)), coarsely).min())
            self.bound = max(self.bound, min(self._relaxed.bound, self._unlisted))
            if self._unlisted >= self.best.seconds * (1 - TOLERANCE):
                return

    def _list(self, step: int, alive: Ints, scores: Floats, width: int) -> Ints:
        grids = self._spaces[step].grids
        width <<= int(grids.reuses.any(axis=1).any())
        # The scores know of the neighbours but not of memory; the space's own order is the other way round.
        by_score = alive[np.argsort(scores[alive].astype(np.float32), kind="stable")]
        by_order = alive[: width if math.isfinite(self._memory) else width // 4]
        return np.unique([*by_score[:width], *by_order, *(rows[step] for rows in (*self._seeds, self.best.rows))])

    def _stand_in_floors(self, problem: Problem, grids: Sequence[Grids], floors: Floats) -> Floats:
        """For each step, the least cost of a plan in which it takes a Mapping off its list, of at least that floor."""
        if np.isinf(floors).all():
            return floors
        never = 1e3 * problem.most_cost
        terms = [
            Term(
                term.scope,
                np.pad(term.table, (0, 1), constant_values=min(floors[term.scope[0]], never) * (len(term.scope) == 1)),
            )
            for term in problem.costs
        ]
        tables = {term.scope: term.table for term in terms}
        # A stand-in's own floor includes its gathers; those from a stand-in still cost what any layout would.
        for step, own in enumerate(grids):
            for scope, least in self._model.pair_floors(step, own):
                tables[scope][-1, :-1] += least
        padded = Problem(tuple(size + 1 for size in problem.sizes), terms, [], math.inf)
        stand_ins = np.array([each[-1] for each in relax(padded, self.best.seconds).floors])
        return np.where(np.isinf(floors), np.inf, stand_ins)

    def decide(self) -> None:
        """Cost the survivors on every device, prune again, and let Z3 choose."""
        pairs = max(self._pairs, 1)
        devices = max(int(grids.device_count.max()) for grids in self._listed(self._lists))
        exact_cells = self._effort * max(_EXACT_CELLS / pairs, 30_000) / devices
        width = math.sqrt(exact_cells) if self._pairs else exact_cells / 16
        lists, _, trimmed = self._survivors(self._lists, self._relaxed, width)
        problem = tabulate(self._model, self._listed(lists), self._memory, exact=True)
        relaxed = self._relax(problem, lists)

        lists, values, dropped = self._survivors(lists, relaxed, math.sqrt(self._effort * _SOLVER_CELLS / pairs))
        shifted = [term.restricted(values) for term in relaxed.shifted]
        verdict = smt.cheapest(problem.restricted(values), shifted, self.best.seconds, int(self._effort * _RLIMIT))
        if verdict.best is not None:
            self._offer([int(rows[value]) for rows, value in zip(lists, verdict.best, strict=True)], "z3")
        solved = max(relaxed.bound, min(dropped, self.best.seconds if verdict.proven else 0.0))
        self.bound = max(self.bound, min(solved, trimmed, self._unlisted))

    def _survivors(
        self, lists: Sequence[Ints], relaxed: Relaxation, width: float
    ) -> tuple[list[Ints], list[Ints], float]:
        """The most promising of those that the bounds leave, their places in the lists, and a floor for the rest."""
        places, floor = [], math.inf
        for rows, floors, incumbent in zip(lists, relaxed.floors, self.best.rows, strict=True):
            ranked = np.argsort(floors, kind="stable")[: max(int(width), 4)]
            kept = rows == incumbent
            kept[ranked[floors[ranked] <= self.best.seconds * (1 + TOLERANCE)]] = True
            places.append(np.flatnonzero(kept))
            floor = min(floor, float(floors[~kept].min(initial=np.inf)))
        return [rows[kept] for rows, kept in zip(lists, places, strict=True)], places, floor
