"""Maps a Program onto a machine by the strategy that was asked for: two-level, flat or greedy."""

import math
from dataclasses import replace
from typing import NamedTuple

from daskmap.mapping.cost.launch import is_small
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.out_of_memory import out_of_memory_error
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Decider, Schedule, StepCost, StepMapping, fits
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.flat import flatten_topology, map_onto_nodes
from daskmap.mapping.solve.greedy import choose_greedily
from daskmap.mapping.solve.host_memory import search_within_host_memory
from daskmap.mapping.solve.local_search import LocalSearch
from daskmap.mapping.solve.pipelining import add_overlap
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.mapping.solve.ranking import Space, build_spaces, least_seconds
from daskmap.mapping.solve.search import Search, Solution, make_solution
from daskmap.mapping.space.candidates import one_device_mapping
from daskmap.mapping.space.orders import index_orders
from daskmap.program.program import Program

_LOOSE_GAP = 0.03
"""A two-level plan with a larger gap is compared with the flat one."""
_ROUGH_EFFORT_DIVISOR = 8
_UNLIMITED_MEMORY = 1 << 62


class _Optimum(NamedTuple):
    """What a search found."""

    solution: Solution
    bound: float
    """No plan takes fewer seconds."""
    spaces: list[Space]


def make_schedule(program: Program, request: Request, rough: bool) -> Schedule:
    """Map a program whose stored tensors are settled, or raise `DoesNotFit`.

    A `rough` search takes less effort, and stops before Z3. It serves to compare programs.
    """
    return search_within_host_memory(program, request, lambda capped: _run_strategy(program, capped, rough))


def gap_of(seconds: float, bound: float) -> float:
    """Return by what fraction a plan's seconds exceed a lower bound on those of any plan."""
    if seconds <= bound * (1 + 2 * TOLERANCE):
        return 0.0
    return seconds / max(bound, 1e-9 * seconds) - 1


def quick_lower_bound(model: CostModel, request: Request) -> float:
    """Return a lower bound on the seconds of any two-level plan, found without a search."""
    return least_seconds(_build_spaces(model, request, math.inf))


def sufficient_memory(program: Program, request: Request) -> int:
    """Return a budget that is enough, found without a search."""
    model = cost_model(program, request.topology, request.to_client)
    leanest = _leanest_mappings(_build_spaces(model, request, request.memory))
    return max(cost.peak_bytes for cost in model.evaluate(leanest))


def _run_strategy(program: Program, request: Request, rough: bool) -> Schedule:
    model = cost_model(program, request.topology, request.to_client, request.host_cap)
    pinned = _pinned_steps(model, request)
    if schedule := _try_one_device(model, request):
        return add_overlap(model, schedule, pinned, spaces=())
    if request.strategy == "two-level" or (request.strategy == "flat" and request.pins):
        schedule, spaces = _map_two_level(model, request, rough)
        return add_overlap(model, schedule, pinned, spaces=() if rough else spaces)
    return add_overlap(model, _map_baseline(model, request, rough), pinned, spaces=())


def _map_baseline(model: CostModel, request: Request, rough: bool) -> Schedule:
    decided_by: Decider = "greedy"
    if request.strategy == "greedy":
        mappings = _map_greedily(model, request)
    else:
        mappings, decided_by = _map_flat(model, request, rough)
    costs = model.evaluate(mappings)
    # A baseline's gap, like any plan's, is to the least that a two-level plan could take.
    bound = 0.0 if rough else quick_lower_bound(model, request)
    return _assemble_schedule(model, request, mappings, costs, bound, decided_by)


def _assemble_schedule(
    model: CostModel,
    request: Request,
    mappings: tuple[StepMapping, ...],
    costs: tuple[StepCost, ...],
    bound: float,
    decided_by: Decider,
) -> Schedule:
    return Schedule(
        topology=request.topology,
        memory=request.memory,
        strategy=request.strategy,
        mappings=mappings,
        costs=costs,
        resident_bytes=round(model.resident_bytes),
        prefetch_bytes=model.prefetch_bytes,
        fetched_bytes=model.fetched_bytes,
        gap=gap_of(math.fsum(cost.seconds for cost in costs), bound),
        decided_by=decided_by,
        fetched_share=model.fetched_share,
    )


def _try_one_device(model: CostModel, request: Request) -> Schedule | None:
    """Return the plan that keeps everything on one device, if that fits and no search could beat it."""
    program = model.program
    has_choice = request.topology.devices > 1 and len(program.steps) > 0
    if has_choice and (request.spread or request.pins or not is_small(program, request.topology)):
        return None
    steps = zip(program.steps, index_orders(program), strict=True)
    mappings = tuple(one_device_mapping(step.op, order) for step, order in steps)
    costs = model.evaluate(mappings)
    if any(cost.peak_bytes > request.memory for cost in costs):
        return None
    # If resident tiles would have to move, staying where they are may be faster.
    if any(cost.inter_node_bytes or cost.intra_node_bytes for cost in costs):
        return None
    return _assemble_schedule(model, request, mappings, costs, bound=math.inf, decided_by="one device")


def _map_two_level(model: CostModel, request: Request, rough: bool) -> tuple[Schedule, list[Space]]:
    """Return the best plan without overlap, and the candidates that were searched for it."""
    solution, bound, spaces = _optimise(model, request, rough)
    best = _assemble_schedule(model, request, solution.mappings, solution.costs, bound, solution.decided_by)
    return best, spaces


def _optimise(model: CostModel, request: Request, rough: bool) -> _Optimum:
    """Return the best plan that the search finds.

    Rounds cost time, so they and the budget come in only if the fastest plan does not fit.
    """
    effort = Effort(request.effort, len(model.program.steps), model.pair_count)
    if rough:
        effort = effort.roughly()
    pinned = _pinned_steps(model, request)

    def improve(search: Search, memory: float, bound: float) -> Solution:
        return LocalSearch(model, memory, effort, request.spread, pinned).improve(search.best, bound)

    spaces = _build_spaces(model, request, math.inf)
    search = Search(model, spaces, math.inf, effort, _greedy_start(model, spaces, math.inf, effort))
    if fits(search.best.costs, request.memory) or not (effort.is_long or rough):
        shortlists = search.shortlist()
        if not (rough or effort.is_very_long) and fits(search.best.costs, request.memory):
            search.decide(shortlists)
    fast = search.best
    bound = search.bound
    if fits(fast.costs, request.memory):
        improved = improve(search, math.inf, bound)
        if not fits(improved.costs, request.memory):
            improved = LocalSearch(model, request.memory, effort, request.spread, pinned).shrink(improved, fast)
        return _Optimum(improved, bound, spaces)

    spaces = _build_spaces(model, request, request.memory)
    search = Search(model, spaces, request.memory, effort, _greedy_start(model, spaces, request.memory, effort))
    if not (effort.is_long or rough) or math.isinf(search.best.seconds):
        shortlists = search.shortlist()
        if not rough:
            search.decide(shortlists)
    if math.isinf(search.best.seconds):
        # Steps that each take least memory can take more together than steps that suit each other.
        raise out_of_memory_error(model, request.topology, request.memory, _leanest_mappings(spaces), fast.mappings)
    bound = max(bound, search.bound)
    local_search = LocalSearch(model, request.memory, effort, request.spread, pinned)
    best = search.best
    if gap_of(best.seconds, bound):
        best = local_search.shrink(fast, best)
    return _Optimum(local_search.improve(best, bound), bound, spaces)


def _greedy_start(model: CostModel, spaces: list[Space], memory: float, effort: Effort) -> Solution:
    if effort.is_very_long:
        return make_solution(model, spaces, [space.leanest for space in spaces], memory, "bounds")
    return make_solution(model, spaces, choose_greedily(model, spaces, memory), memory, "bounds")


def _map_greedily(model: CostModel, request: Request) -> tuple[StepMapping, ...]:
    for memory in (math.inf, request.memory):
        spaces = _build_spaces(model, request, memory)
        solution = make_solution(model, spaces, choose_greedily(model, spaces, memory), memory, "greedy")
        if fits(solution.costs, request.memory):
            return solution.mappings
    leanest = _leanest_mappings(spaces)
    if not fits(model.evaluate(leanest), request.memory):
        raise out_of_memory_error(model, request.topology, request.memory, leanest)
    return leanest


def _map_flat(model: CostModel, request: Request, rough: bool) -> tuple[tuple[StepMapping, ...], Decider]:
    flat_topology = flatten_topology(request.topology)
    flat_model = cost_model(model.program, flat_topology, request.to_client, request.host_cap)
    budget = request.memory
    while True:
        solution = _optimise(flat_model, replace(request, memory=budget), rough).solution
        mappings = map_onto_nodes(solution.mappings, request.topology)
        if fits(model.evaluate(mappings), request.memory):
            return mappings, solution.decided_by
        # Tiles scatter differently on the real machine. Ask for less, until it fits or is refused.
        budget = max(cost.peak_bytes for cost in solution.costs) * 15 // 16


def _build_spaces(model: CostModel, request: Request, memory: float) -> list[Space]:
    effort = Effort(request.effort, len(model.program.steps), model.pair_count)
    return build_spaces(model, request.spread, memory, _pinned_steps(model, request), effort)


def _pinned_steps(model: CostModel, request: Request) -> dict[int, StepMapping]:
    return {model.program.layout_steps[tensor][0]: mapping for tensor, mapping in request.pins}


def _leanest_mappings(spaces: list[Space]) -> tuple[StepMapping, ...]:
    return tuple(space.grids.mapping(space.leanest) for space in spaces)
