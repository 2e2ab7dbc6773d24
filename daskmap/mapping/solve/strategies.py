"""Maps a Program onto a machine by the strategy that was asked for: two-level, flat or greedy."""

import math
from dataclasses import replace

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
from daskmap.mapping.solve.optimise import Optimum, optimise
from daskmap.mapping.solve.pipelining import add_overlap
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.mapping.solve.ranking import Space, build_spaces, leanest_mappings, least_seconds
from daskmap.mapping.solve.search import make_solution
from daskmap.mapping.space.candidates import one_device_mapping
from daskmap.mapping.space.orders import index_orders
from daskmap.program.program import Program

_SHORT_LISTING_EFFORT = 1 / 128
_SURE_FRACTION = 0.95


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


def surely_fits(program: Program, request: Request) -> bool:
    """Return whether the leanest mappings of a short listing fit with some room, so that a search will find a plan."""
    model = cost_model(program, request.topology, request.to_client)
    if model.least_peak_bytes() > request.memory:
        return False
    effort = Effort(_SHORT_LISTING_EFFORT, len(program.steps), model.pair_count, is_rough=True)
    spaces = build_spaces(model, True, request.memory, _pinned_steps(model, request), effort)
    return fits(model.evaluate(leanest_mappings(spaces)), _SURE_FRACTION * request.memory)


def may_stay_on_one_device(program: Program, request: Request) -> bool:
    """Return whether no search could beat the plan that keeps everything on the first device, if that fits."""
    topology = request.topology
    if topology.devices == 1 or not program.steps:
        return True
    if request.spread or request.pins or not is_small(program, topology):
        return False
    # If resident tiles would have to move, staying where they are may be faster.
    layouts = (variable.layout for variable, uses in zip(program.tensors, program.uses, strict=True) if uses)
    return all(0 in holders for layout in layouts if layout for holders in layout.holders)


def _run_strategy(program: Program, request: Request, rough: bool) -> Schedule:
    model = cost_model(program, request.topology, request.to_client, request.host_cap)
    pinned = _pinned_steps(model, request)
    if schedule := _try_one_device(model, request):
        return add_overlap(model, schedule, pinned)
    if request.strategy == "two-level" or (request.strategy == "flat" and request.pins):
        local_search = LocalSearch(model, request.memory, _effort(model, request), request.spread, pinned)
        return add_overlap(model, _map_two_level(model, request, rough), pinned, None if rough else local_search)
    return add_overlap(model, _map_baseline(model, request, rough), pinned)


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
    if any(step.boxes for step in program.steps) or not may_stay_on_one_device(program, request):
        return None
    steps = zip(program.steps, index_orders(program), strict=True)
    mappings = tuple(one_device_mapping(step.op, order) for step, order in steps)
    costs = model.evaluate(mappings)
    if any(cost.peak_bytes > request.memory for cost in costs):
        return None
    return _assemble_schedule(model, request, mappings, costs, bound=math.inf, decided_by="one device")


def _map_two_level(model: CostModel, request: Request, rough: bool) -> Schedule:
    """Return the best plan without overlap."""
    solution, bound, is_proved_by_z3, is_short_of_memory = _optimise(model, request, rough)
    schedule = _assemble_schedule(model, request, solution.mappings, solution.costs, bound, solution.decided_by)
    return replace(schedule, is_proved_by_z3=is_proved_by_z3, is_short_of_memory=is_short_of_memory)


def _optimise(model: CostModel, request: Request, rough: bool) -> Optimum:
    effort = _effort(model, request)
    return optimise(model, request, _pinned_steps(model, request), effort.roughly() if rough else effort)


def _map_greedily(model: CostModel, request: Request) -> tuple[StepMapping, ...]:
    for memory in (math.inf, request.memory):
        spaces = _build_spaces(model, request, memory)
        solution = make_solution(model, spaces, choose_greedily(model, spaces, memory), memory, "greedy")
        if fits(solution.costs, request.memory):
            return solution.mappings
    leanest = leanest_mappings(spaces)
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


def _effort(model: CostModel, request: Request) -> Effort:
    return Effort(request.effort, len(model.program.steps), model.pair_count)


def _build_spaces(model: CostModel, request: Request, memory: float) -> list[Space]:
    return build_spaces(model, request.spread, memory, _pinned_steps(model, request), _effort(model, request))


def _pinned_steps(model: CostModel, request: Request) -> dict[int, StepMapping]:
    """Return the mappings that were asked for, and those of the steps that follow tiles and have nothing to lay out."""
    program = model.program
    pinned = {program.layout_steps[tensor][0]: mapping for tensor, mapping in request.pins}
    for number, step in enumerate(program.steps):
        if step.boxes and not model.shardings(number):
            pinned[number] = one_device_mapping(step.op, tuple(range(len(step.op.indices))))
    return pinned
