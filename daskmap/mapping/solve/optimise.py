"""The stages of the search for one program on one machine: a first plan, bounds, and then better plans.

Rounds cost time, so they and the budget come in only if the fastest plan does not fit.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from daskmap.errors import DoesNotFit
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.out_of_memory import out_of_memory_error
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import StepMapping, fits
from daskmap.mapping.solve.effort import WIDE_GAP, Effort
from daskmap.mapping.solve.greedy import choose_greedily
from daskmap.mapping.solve.local_search import LocalSearch
from daskmap.mapping.solve.ranking import Space, build_spaces, leanest_mappings
from daskmap.mapping.solve.search import Search, Solution, make_solution
from daskmap.mapping.solve.tightening import bound_by_small_tables, bound_with_ample_memory

_LEAST_BOUND_GAIN = 0.05


class Optimum(NamedTuple):
    """What the search found."""

    solution: Solution
    bound: float
    """No plan takes fewer seconds."""
    is_proved_by_z3: bool
    is_short_of_memory: bool
    """Whether a faster plan was found that does not fit."""


def optimise(model: CostModel, request: Request, pins: Mapping[int, StepMapping], effort: Effort) -> Optimum:
    """Return the best plan that the search finds, or raise `DoesNotFit`."""
    optimiser = _Optimiser(model, request, pins, effort)
    fast = optimiser.ignoring_memory()
    return fast if fits(fast.solution.costs, request.memory) else optimiser.within_memory(fast)


class _Optimiser:
    """Runs those stages that the effort allows."""

    def __init__(self, model: CostModel, request: Request, pins: Mapping[int, StepMapping], effort: Effort) -> None:
        self._model = model
        self._request = request
        self._pins = pins
        self._effort = effort
        self._could_fit = model.least_peak_bytes() <= request.memory
        self._fallback: Solution | None = None
        """A plan that was made without regard to memory, and fits."""

    def ignoring_memory(self) -> Optimum:
        """Return a fast plan without rounds. If it does not fit, it has had less work."""
        effort = self._effort
        memory = self._request.memory
        spaces = build_spaces(self._model, self._request.spread, math.inf, self._pins, effort)
        first = self._first_plan(spaces, math.inf)
        if first.costs and fits(first.costs, memory):
            self._fallback = first
        search = Search(self._model, spaces, math.inf, effort, first)
        if (effort.seeks_proof and self._could_fit) or effort.is_very_long or fits(search.best.costs, memory):
            shortlists = search.shortlist()
            if fits(search.best.costs, memory) and not (effort.is_rough or effort.is_very_long):
                search.decide(shortlists)
        best = search.best
        if not best.costs:  # Nothing on the shortlists beat a first plan that was not costed.
            best = make_solution(self._model, spaces, best.candidates, math.inf, "bounds")
        is_short_of_memory = False
        if fits(best.costs, memory) and not effort.is_rough:
            faster = self._local_search(math.inf).improve(best, search.bound)
            is_short_of_memory = not fits(faster.costs, memory)
            best = self._local_search(memory).shrink(faster, best) if is_short_of_memory else faster
        return Optimum(best, search.bound, search.is_proved_by_z3, is_short_of_memory)

    def within_memory(self, fast: Optimum) -> Optimum:
        """Return a plan that fits, given one that does not."""
        effort = self._effort
        request = self._request
        spaces = build_spaces(self._model, request.spread, request.memory, self._pins, effort)
        if not self._could_fit:
            raise self._refusal(spaces, fast)
        search = Search(self._model, spaces, request.memory, effort, self._first_plan(spaces, request.memory))
        if effort.seeks_proof or math.isinf(search.best.seconds):
            shortlists = search.shortlist()
            if not effort.is_rough:
                search.decide(shortlists)
        best = search.best
        if self._fallback and self._fallback.seconds < best.seconds:
            best = self._fallback
        if math.isinf(best.seconds):
            raise self._refusal(spaces, fast)
        bound = max(fast.bound, search.bound)
        best = self._local_search(request.memory).improve(best, bound, fast.solution)
        if effort.seeks_proof:
            if best.seconds > (1 + WIDE_GAP) * bound:
                best = self._restart(best, bound)
            bound = self._tighten(bound, best.seconds, spaces, fast)
        return Optimum(best, bound, search.is_proved_by_z3, is_short_of_memory=True)

    def _restart(self, best: Solution, bound: float) -> Solution:
        """Return the faster of this plan and what moves make of a rough one, which may lie at another optimum."""
        try:
            rough = optimise(self._model, self._request, self._pins, self._effort.roughly()).solution
        except DoesNotFit:
            return best
        other = self._local_search(self._request.memory).improve(rough, bound)
        return other if other.seconds < best.seconds else best

    def _tighten(self, bound: float, known_seconds: float, spaces: list[Space], fast: Optimum) -> float:
        """Return a bound that is no lower. While the gap is wide, this tries each relaxation that could narrow it."""
        model = self._model
        effort = self._effort
        request = self._request
        enough_seconds = known_seconds / (1 + WIDE_GAP)
        barely_fits = min(len(space.grids) for space in spaces) <= effort.widest
        if bound < enough_seconds and barely_fits and not model.program.loops:
            bound = max(bound, bound_by_small_tables(model, spaces, request.memory, effort, known_seconds))
        # A bound that ignores the budget cannot pass the time of the plan that does.
        could_gain = fast.solution.seconds > bound * (1 + _LEAST_BOUND_GAIN)
        if bound < enough_seconds and could_gain:
            ample_spaces = build_spaces(model, request.spread, math.inf, self._pins, effort.for_node_grids())
            bound = max(bound, bound_with_ample_memory(model, ample_spaces, effort, known_seconds))
        return bound

    def _refusal(self, spaces: list[Space], fast: Optimum) -> DoesNotFit:
        # Steps that each take least memory can take more together than steps that suit each other.
        nearest = (leanest_mappings(spaces), fast.solution.mappings)
        return out_of_memory_error(self._model, self._request.topology, self._request.memory, *nearest)

    def _first_plan(self, spaces: list[Space], memory: float) -> Solution:
        if not self._effort.is_very_long:
            return make_solution(self._model, spaces, choose_greedily(self._model, spaces, memory), memory, "bounds")
        # Costing a plan takes a quarter of such a program's time, so this one only seeds the shortlists.
        candidates = tuple(space.leanest for space in spaces)
        return Solution(candidates, leanest_mappings(spaces), costs=(), seconds=math.inf, decided_by="bounds")

    def _local_search(self, memory: float) -> LocalSearch:
        return LocalSearch(self._model, memory, self._effort, self._request.spread, self._pins)
