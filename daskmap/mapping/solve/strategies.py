"""From a Program and a machine to a Schedule."""

import contextlib
import math
from dataclasses import replace

from daskmap.errors import DoesNotFit
from daskmap.mapping.cost.local import flop_rate_of, loading_bandwidth
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.out_of_memory import out_of_memory_error
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Decider, Schedule, StepCost, StepMapping, fits
from daskmap.mapping.solve.effort import LONG, Effort
from daskmap.mapping.solve.flat import flatten_topology, map_onto_nodes
from daskmap.mapping.solve.greedy import greedy
from daskmap.mapping.solve.host_memory import within_host_memory
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.mapping.solve.ranking import Space, build_spaces
from daskmap.mapping.solve.search import Found, Search, assess
from daskmap.mapping.space.candidates import one_device
from daskmap.mapping.space.orders import index_orders
from daskmap.program.program import Program
from daskmap.topology import Topology

_LOOSE_GAP = 0.03


def make_schedule(program: Program, request: Request, rough: bool) -> Schedule:
    """A `rough` search stops before the solver; it serves to compare programs."""
    return within_host_memory(program, request, lambda capped: _schedule(program, capped, rough))


def _schedule(program: Program, request: Request, rough: bool) -> Schedule:
    model = CostModel(program, request.topology, request.to_client, request.host_cap)

    def schedule(mappings: tuple[StepMapping, ...], costs: tuple[StepCost, ...], bound: float, by: Decider) -> Schedule:
        gap = gap_of(math.fsum(cost.seconds for cost in costs), bound)
        given = round(model.resident_bytes), model.prefetch_bytes, model.fetched_bytes
        made = Schedule(request.topology, request.memory, request.strategy, mappings, costs, *given, gap, by)
        return replace(made, fetched_share=model.fetched_share)

    if alone := _on_one_device(model, request):
        return schedule(*alone, "one device")
    if request.strategy == "two-level" or (request.strategy == "flat" and request.pins):
        found, bound = _optimise(model, request, rough)
        best = schedule(found.mappings, found.costs, bound, found.decided_by)
        if best.gap > _LOOSE_GAP and not (rough or request.pins or len(program.steps) > LONG):
            # The flat search has far fewer candidates, so it may reach a plan that no shortlist held.
            # Rounds make it several times longer, and are not tried where this plan did without.
            has_rounds = any(max(mapping.rounds, default=1) > 1 for mapping in best.mappings)
            with contextlib.suppress(DoesNotFit):
                mappings, decider = _flatly(model, request if has_rounds else replace(request, memory=1 << 62), rough)
                if fits(costs := model.evaluate(mappings), request.memory):
                    return min(best, schedule(mappings, costs, bound, decider), key=lambda s: s.seconds)
        return best

    # A baseline's gap, like any plan's, is to the least that a two-level plan could take.
    by: Decider = "greedy"
    if request.strategy == "greedy":
        mappings = _greedily(model, request)
    else:
        mappings, by = _flatly(model, request, rough)
    return schedule(mappings, model.evaluate(mappings), 0.0 if rough else floor_of(model, request), by)


def gap_of(seconds: float, bound: float) -> float:
    return 0.0 if seconds <= bound * (1 + 2 * TOLERANCE) else seconds / max(bound, 1e-9 * seconds) - 1


def floor_of(model: CostModel, request: Request) -> float:
    """No two-level plan takes less."""
    return sum(min(space.beyond, float(space.floors.min())) for space in _spaces(model, request, math.inf))


def is_small(program: Program, topology: Topology) -> bool:
    """Whether one device would finish sooner than the tasks of a second could be scheduled."""
    rates = topology.rates
    touched = sum(program.tensors[t].nbytes for step in program.steps for t in step.tensors)
    computing = sum(step.op.total_flops / flop_rate_of(step.op, rates) for step in program.steps)
    loading = sum(
        t.nbytes / loading_bandwidth(t.storage, t.dtype.itemsize, rates) for t in program.tensors if t.storage
    )
    return computing + touched / rates.memory_bandwidth + loading <= 2 * rates.task_seconds


def _on_one_device(
    model: CostModel, request: Request
) -> tuple[tuple[StepMapping, ...], tuple[StepCost, ...], float] | None:
    program, topology = model.program, request.topology
    settled = topology.devices == 1 or not program.steps
    if not settled and (request.spread or request.pins or not is_small(program, topology)):
        return None
    mappings = tuple(
        one_device(step.op, order) for step, order in zip(program.steps, index_orders(program), strict=True)
    )
    costs = model.evaluate(mappings)
    # If resident tiles would have to move, staying where they are may be faster.
    if any(cost.peak_bytes > request.memory or cost.inter_node_bytes or cost.intra_node_bytes for cost in costs):
        return None
    return mappings, costs, math.inf


def _spaces(model: CostModel, request: Request, memory: float) -> list[Space]:
    effort = Effort(request.effort, len(model.program.steps), model.pair_count)
    pins = {model.program.layout_steps[tensor][0]: mapping for tensor, mapping in request.pins}
    return build_spaces(model, request.spread, memory, pins, effort.candidates)


def least_memory(program: Program, request: Request) -> int:
    """A budget that is enough, found without a search."""
    model = CostModel(program, request.topology, request.to_client)
    return max(cost.peak_bytes for cost in model.evaluate(_leanest(_spaces(model, request, request.memory))))


def _leanest(spaces: list[Space]) -> list[StepMapping]:
    return [space.grids.mapping(space.leanest) for space in spaces]


def _optimise(model: CostModel, request: Request, rough: bool) -> tuple[Found, float]:
    """Rounds cost time, so they and the budget come in only if the fastest plan does not fit."""
    effort = Effort(request.effort / (8 if rough else 1), len(model.program.steps), model.pair_count)
    listed = []
    for memory in (math.inf, request.memory):
        spaces = _spaces(model, request, memory)
        search = Search(model, spaces, memory, effort)
        shortlists = search.shortlist()
        listed.append((search.best, search.bound))
        if not rough and (memory == request.memory or fits(search.best.costs, request.memory)):
            search.decide(shortlists)
        if fits(search.best.costs, request.memory):
            return search.best, search.bound
    if fits(listed[0][0].costs, request.memory):
        return listed[0]
    # Steps that each take least memory can take more together than steps that suit each other.
    raise out_of_memory_error(model, request.memory, _leanest(spaces), listed[0][0].mappings)


def _greedily(model: CostModel, request: Request) -> tuple[StepMapping, ...]:
    for memory in (math.inf, request.memory):
        spaces = _spaces(model, request, memory)
        found = assess(model, spaces, greedy(model, spaces, memory), memory, "greedy")
        if fits(found.costs, request.memory):
            return found.mappings
    if not fits(model.evaluate(_leanest(spaces)), request.memory):
        raise out_of_memory_error(model, request.memory, _leanest(spaces))
    return tuple(_leanest(spaces))


def _flatly(model: CostModel, request: Request, rough: bool) -> tuple[tuple[StepMapping, ...], Decider]:
    blind = CostModel(model.program, flatten_topology(request.topology), request.to_client, request.host_cap)
    budget = request.memory
    while True:
        found, _ = _optimise(blind, replace(request, memory=budget), rough)
        mappings = map_onto_nodes(found.mappings, request.topology)
        if fits(model.evaluate(mappings), request.memory):
            return mappings, found.decided_by
        # Tiles scatter differently on the real machine. Ask for less, until it fits or is refused.
        budget = max(cost.peak_bytes for cost in found.costs) * 15 // 16
