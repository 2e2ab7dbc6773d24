"""Finds the best mapping for every step together.

A step may have a hundred thousand candidates, and tables on two steps grow as the square. So tables are built
for a shortlist, and one stand-in for each step, costed at the least that anything left out could cost, tells
whether the lists are long enough. Bounds then prune the lists, and Z3 decides among the survivors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.cost.probes import samples_every_device
from daskmap.mapping.progress import track
from daskmap.mapping.schedule import Decider, StepCost, StepMapping, fits
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.bounds import Relaxation, relax
from daskmap.mapping.solve.coarse import node_level_bounds, stand_in_bounds
from daskmap.mapping.solve.effort import FIRST_WIDTH, Effort
from daskmap.mapping.solve.elimination import improve
from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms, unrestrict
from daskmap.mapping.solve.ranking import Space, cheapest_first, least_seconds
from daskmap.mapping.solve.windows import WINDOW_WIDTH, improve_in_windows
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.program.items import Ints

_MIN_SURVIVORS = 4
"""However low the effort, pruning leaves a step so many of its viable candidates."""


@dataclass(frozen=True, slots=True)
class Solution:
    """A candidate for each step, and their exact costs."""

    candidates: tuple[int, ...]
    """Each is a number in its step's Space."""
    mappings: tuple[StepMapping, ...]
    costs: tuple[StepCost, ...]
    seconds: float
    """The total time, which is infinite if the plan does not fit."""
    decided_by: Decider


@dataclass(frozen=True, slots=True)
class Shortlists:
    """The candidates of each step for which tables were built, and the bounds that those gave."""

    candidates: list[Ints]
    problem: Problem
    relaxation: Relaxation
    unlisted_bound: float
    """No plan that leaves the lists takes fewer seconds."""


class _Survivors(NamedTuple):
    """What is left of each step's list after pruning."""

    candidates: list[Ints]
    positions: list[Ints]
    """Where the candidates stood in the lists."""
    pruned_bound: float
    """No plan that takes a pruned candidate takes fewer seconds."""


def make_solution(
    model: CostModel, spaces: Sequence[Space], candidates: Sequence[int], memory: float, decided_by: Decider
) -> Solution:
    """Cost these candidates exactly."""
    mappings = tuple(space.grids.mapping(each) for space, each in zip(spaces, candidates, strict=True))
    chosen = enumerate(zip(spaces, candidates, strict=True))
    overlapped = {step for step, (space, each) in chosen if space.overlaps is not None and space.overlaps[each]}
    costs = model.evaluate(mappings, overlapped)
    seconds = math.fsum(cost.seconds for cost in costs) if fits(costs, memory) else math.inf
    return Solution(tuple(candidates), mappings, costs, seconds, decided_by)


def make_problem(
    model: CostModel, grids: Sequence[Grids], memory: float, exact: bool, overlaps: Sequence[Bools] = ()
) -> Problem:
    """Return the Problem of choosing one of the `grids` for each step. `overlaps` may say which of them overlap."""
    has_budget = math.isfinite(memory)
    terms = []
    for step in track("costing the candidates of each step", range(len(grids))):
        of_step = model.cost_terms(step, grids, exact, with_memory=has_budget)
        terms += model.with_overlap(step, grids[step], of_step, overlaps[step]) if overlaps else of_step
    costs = merge_terms([Term(term.scope, term.table.seconds) for term in terms])
    loads = [load for term in terms if has_budget for load in loads_of(term)]
    capacity = max(memory - model.base_bytes, 1e-9)  # Loads are divided by it.
    return Problem(tuple(map(len, grids)), costs, loads, capacity)


def loads_of(term: CostTerm) -> list[Term]:
    """Return a term's memory as loads.

    The part of a kept copy that the later step reads is a load of that step alone. It then counts in the bounds that
    know nothing of the earlier step.
    """
    if term.reused_bytes is None:
        return [Term(term.scope, term.table.memory, term.during, term.least_memory)]
    further_bytes = np.maximum(term.table.memory - term.reused_bytes, 0)
    return [Term(term.scope[1:], term.reused_bytes, term.during), Term(term.scope, further_bytes, term.during)]


class Search:
    """The state of one search. It starts from a plan, which `shortlist` and then `decide` improve."""

    def __init__(
        self, model: CostModel, spaces: Sequence[Space], memory: float, effort: Effort, start: Solution
    ) -> None:
        self._model = model
        self._spaces = spaces
        self._memory = memory
        self._effort = effort
        self.best = start
        self.bound = least_seconds(spaces)
        """No plan takes fewer seconds."""
        self.is_proved_by_z3 = False
        """Whether it took Z3 to raise the bound to the best plan's time."""
        self.multipliers: Floats | None = None
        """The prices of memory that the last relaxation found."""
        self._surcharge = 0.0
        """By how much the tables overstate the best plan's time. They do so only with overlap."""
        self._seeds = [start.candidates]
        """Plans whose candidates are on every shortlist."""
        if math.isfinite(memory) and not effort.is_move:
            leanest = tuple(space.leanest for space in spaces)
            self._seeds.append(leanest)
            self._offer(leanest, "bounds")

    def shortlist(self) -> Shortlists:
        """Lengthen the lists until nothing outside them could be better, or the effort is spent."""
        bounds = scores = [space.all_least_seconds for space in self._spaces]
        if max(map(len, bounds)) > 2 * FIRST_WIDTH and not self._effort.is_move:
            width = self._effort.widest // 2
            bounds, scores = node_level_bounds(self._model, self._spaces, width, self.best.seconds)
        for width in self._effort.widths(self._complete_width(bounds)):
            shortlists = self._try_width(width, bounds, scores)
            if shortlists.unlisted_bound >= self.best.seconds * (1 - TOLERANCE):
                break
        complete_width = self._complete_width(bounds)
        if self._effort.completes_lists(complete_width, self.best.seconds, self.bound):
            shortlists = self._try_width(int(complete_width), bounds, scores)
        return shortlists

    def _complete_width(self, bounds: list[Floats]) -> float:
        """Return the width at which the lists have all that could be best, or infinity if an omitted mapping could."""
        if any(len(self._viable(of_step[-1:])) for of_step in bounds if math.isfinite(of_step[-1])):
            return math.inf
        return max(len(self._viable(of_step[:-1])) for of_step in bounds)

    def _try_width(self, width: int, bounds: list[Floats], scores: list[Floats]) -> Shortlists:
        """Build and relax lists of this width. The `bounds` and `scores` end with those of the omitted mappings."""
        viable = [self._viable(of_step[:-1]) for of_step in bounds]
        lists = [self._choose_list(step, viable[step], scores[step], width) for step in range(len(viable))]
        grids = self._grids_of(lists)
        problem = self._make_problem(lists, grids, exact=False)
        relaxation = self._relax(problem, lists)

        # For each step, there are two bounds on the plans in which it leaves its list. The higher one holds.
        unlisted_seconds = np.empty(len(lists))
        by_nodes = np.empty(len(lists))
        for step, space in enumerate(self._spaces):
            unlisted = np.setdiff1d(viable[step], lists[step])
            unlisted_seconds[step] = space.least_seconds[unlisted].min(initial=space.omitted_seconds)
            by_nodes[step] = np.delete(bounds[step], lists[step]).min()
        by_stand_ins = stand_in_bounds(
            self._model, problem, grids, unlisted_seconds, self.best.seconds, relaxation.multipliers
        )
        unlisted_bound = float(np.maximum(by_stand_ins, by_nodes).min())
        self.bound = max(self.bound, min(relaxation.bound, unlisted_bound))
        return Shortlists(lists, problem, relaxation, unlisted_bound)

    def decide(self, shortlists: Shortlists) -> None:
        """Cost the survivors on every device, and let Z3 choose if the bounds leave a choice."""
        devices = max(int(grids.device_count.max()) for grids in self._grids_of(shortlists.candidates))
        width = self._effort.exact_width(devices)
        survivors = self._prune(shortlists.candidates, shortlists.relaxation, width)
        if samples_every_device(self._model.topology):
            problem = shortlists.problem.restrict(survivors.positions)
        else:
            problem = self._make_problem(survivors.candidates, self._grids_of(survivors.candidates), exact=True)
        relaxation = self._relax(problem, survivors.candidates)

        outer_bound = min(survivors.pruned_bound, shortlists.unlisted_bound)
        self.bound = max(self.bound, min(relaxation.bound, outer_bound))
        if relaxation.bound >= self.cost_to_beat * (1 - TOLERANCE):
            return
        if not (self._effort.is_move or self._effort.is_long):
            bound = min(self._solve_whole(problem, relaxation, survivors.candidates), outer_bound)
            self.is_proved_by_z3 = self.bound < self.best.seconds * (1 - TOLERANCE) <= bound
            self.bound = max(self.bound, bound)
        if not self.is_proved_by_z3 and problem.tight_moments and math.isfinite(self.best.seconds):
            self._solve_windows(problem, relaxation, survivors.candidates)

    def _make_problem(self, lists: Sequence[Ints], grids: Sequence[Grids], exact: bool) -> Problem:
        pairs = zip(self._spaces, lists, strict=True)
        overlaps = [space.overlaps[listed] for space, listed in pairs if space.overlaps is not None]
        problem = make_problem(self._model, grids, self._memory, exact, overlaps)
        if overlaps:
            self._surcharge = max(problem.cost(self._positions_of_best(lists)) - self.best.seconds, 0.0)
        return problem

    def _positions_of_best(self, lists: Sequence[Ints]) -> Assignment:
        steps = zip(lists, self.best.candidates, strict=True)
        return tuple(listed.tolist().index(candidate) for listed, candidate in steps)

    @property
    def cost_to_beat(self) -> float:
        """The best plan's cost in the tables."""
        return self.best.seconds + self._surcharge

    def _solve_whole(self, problem: Problem, relaxation: Relaxation, lists: Sequence[Ints]) -> float:
        """Let Z3 choose among the most promising candidates of all steps. Return a bound on the plans of the lists."""
        finalists = self._prune(lists, relaxation, self._effort.solver_width)
        verdict = smt.minimise(
            problem.restrict(finalists.positions),
            [term.restrict(finalists.positions) for term in relaxation.reparametrised],
            limit=self.best.seconds * (1 - TOLERANCE),
            rlimit=self._effort.rlimit,
        )
        if verdict.best is not None:
            self._offer(unrestrict(verdict.best, finalists.candidates), "z3")
        return min(finalists.pruned_bound, self.best.seconds) if verdict.is_proven else 0.0

    def _solve_windows(self, problem: Problem, relaxation: Relaxation, lists: Sequence[Ints]) -> None:
        """Let Z3 choose again for a few steps at a time, around the best plan."""
        finalists = self._prune(lists, relaxation, WINDOW_WIDTH)
        narrow = problem.restrict(finalists.positions)
        start = self._positions_of_best(finalists.candidates)
        found = improve_in_windows(narrow, start, self._effort.windows)
        if found != start:
            self._offer(unrestrict(found, finalists.candidates), "z3")

    def _offer(self, candidates: Sequence[int], decided_by: Decider) -> None:
        """Make this the best plan if it is faster."""
        solution = make_solution(self._model, self._spaces, candidates, self._memory, decided_by)
        if solution.seconds < self.best.seconds:
            self.best = solution

    def _viable(self, lower_bounds: Floats) -> Ints:
        """Return the candidates that could be in a best plan."""
        return np.flatnonzero(lower_bounds <= self.cost_to_beat * (1 + TOLERANCE))

    def _choose_list(self, step: int, viable: Ints, scores: Floats, width: int) -> Ints:
        if self._effort.is_move:
            return np.arange(len(self._spaces[step].grids))
        if self._spaces[step].grids.reuses.any():
            width *= 2
        # The scores know of the neighbours but not of memory; the space's own order is the other way round.
        by_score = viable[cheapest_first(scores[viable])][:width]
        by_order = viable[: width if math.isfinite(self._memory) else width // 4]
        in_known_plans = [plan[step] for plan in (*self._seeds, self.best.candidates)]
        return np.unique(np.concatenate([by_score, by_order, in_known_plans]))

    def _grids_of(self, lists: Sequence[Ints]) -> list[Grids]:
        return [space.grids.take(listed) for space, listed in zip(self._spaces, lists, strict=True)]

    def _relax(self, problem: Problem, lists: Sequence[Ints]) -> Relaxation:
        """Bound the problem, and take any better plan that turns up."""
        relaxation = relax(problem, self.cost_to_beat, self._effort.subgradient_steps, self.multipliers)
        self.multipliers = relaxation.multipliers
        assignment = improve(problem, relaxation, self._positions_of_best(lists), self._effort.elimination_entries)
        if assignment and problem.cost(assignment) < self.cost_to_beat * (1 - TOLERANCE):
            self._offer(unrestrict(assignment, lists), "local search" if self._effort.is_move else "bounds")
        return relaxation

    def _prune(self, lists: Sequence[Ints], relaxation: Relaxation, width: float) -> _Survivors:
        """Keep each step's `width` viable candidates with the lowest bounds, and the one in the best plan."""
        most = max(int(width), _MIN_SURVIVORS)
        candidates = []
        positions = []
        pruned_bound = math.inf
        steps = zip(lists, relaxation.lower_bounds, self.best.candidates, strict=True)
        for listed, bounds, incumbent in steps:
            viable = self._viable(bounds)
            promising = viable[np.argsort(bounds[viable], kind="stable")[:most]]
            is_kept = listed == incumbent
            is_kept[promising] = True
            candidates.append(listed[is_kept])
            positions.append(np.flatnonzero(is_kept))
            pruned_bound = min(pruned_bound, float(bounds[~is_kept].min(initial=np.inf)))
        return _Survivors(candidates, positions, pruned_bound)
