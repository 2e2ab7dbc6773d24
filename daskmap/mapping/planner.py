"""From a Program and a machine to a Schedule."""

import contextlib
import math
from dataclasses import dataclass, replace

from daskmap.errors import DoesNotFit
from daskmap.mapping.candidates import index_orders, is_allowed, one_device
from daskmap.mapping.cost import CostModel
from daskmap.mapping.effort import LONG, Effort
from daskmap.mapping.flat import flattened, seated
from daskmap.mapping.greedy import greedy
from daskmap.mapping.grids import Grids
from daskmap.mapping.problem import TOLERANCE
from daskmap.mapping.refusal import refusal
from daskmap.mapping.rounds import loopable
from daskmap.mapping.schedule import Decider, Mapping, Schedule, StepCost, fits
from daskmap.mapping.search import Found, Search, assess
from daskmap.mapping.spaces import Space, build_spaces
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId, Use
from daskmap.topology import Topology

STRATEGIES = ("two-level", "flat", "greedy")
_LOOSE_GAP = 0.03


@dataclass(frozen=True, slots=True)
class Request:
    """Everything besides the program on which a Schedule depends."""

    topology: Topology
    memory: int
    strategy: str = "two-level"
    spread: bool = False
    effort: float = 1.0
    to_client: bool = False
    pins: tuple[tuple[TensorId, Mapping], ...] = ()
    """Tensors whose step's Mapping is given."""
    may_spill: bool = False
    """Whether there is a place in storage for intermediate results."""
    chunks: Shape | None = None
    """Of the stored result, if they are settled already."""


def make_schedule(program: Program, request: Request, rough: bool = False) -> Schedule:
    """A `rough` search stops before the solver; it serves to compare programs."""
    model = CostModel(program, request.topology, request.to_client)

    def schedule(mappings: tuple[Mapping, ...], costs: tuple[StepCost, ...], bound: float, by: Decider) -> Schedule:
        gap = _gap(math.fsum(cost.seconds for cost in costs), bound)
        given = round(model.resident_bytes), model.leeway, model.fetched_bytes
        return Schedule(request.topology, request.memory, request.strategy, mappings, costs, *given, gap, by)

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
    by: Decider
    mappings, by = (
        (_greedily(model, request), "greedy") if request.strategy == "greedy" else _flatly(model, request, rough)
    )
    return schedule(mappings, model.evaluate(mappings), 0.0 if rough else _floor(model, request), by)


def restate(program: Program, schedule: Schedule, to_client: bool) -> Schedule:
    """The same decisions for a program of the same steps, whose inputs may lie elsewhere."""
    for number, (step, mapping) in enumerate(zip(program.steps, schedule.mappings, strict=True)):
        reused = {Use(number, read) for read, reuses in enumerate(mapping.reuses) if reuses}
        grids, looped = Grids.of(step.op, mapping), {index for index, count in enumerate(mapping.rounds) if count > 1}
        is_sound = is_allowed(grids) and (grids.cuts <= grids.units.clip(1)).all()
        if not (is_sound and looped <= set(loopable(program, step)) and reused <= program.lenders.keys()):
            raise ValueError(f"the plan maps {program.describe(number)} in a way that the step does not allow")
    model = CostModel(program, schedule.topology, to_client)
    costs = model.evaluate(schedule.mappings)
    if not all(math.isfinite(cost.seconds) for cost in costs):
        raise ValueError("the plan has a step reuse tiles that the earlier step does not gather")
    if not fits(costs, schedule.memory):
        raise refusal(model, schedule.memory, schedule.mappings)
    restated = replace(schedule, costs=costs, resident_bytes=round(model.resident_bytes))
    restated = replace(restated, leeway=model.leeway, fetched_bytes=model.fetched_bytes)
    if costs == schedule.costs:
        return restated
    return replace(restated, gap=_gap(restated.seconds, _floor(model, Request(schedule.topology, schedule.memory))))


def _gap(seconds: float, bound: float) -> float:
    return 0.0 if seconds <= bound * (1 + 2 * TOLERANCE) else seconds / max(bound, 1e-9 * seconds) - 1


def _floor(model: CostModel, request: Request) -> float:
    """No two-level plan takes less."""
    return sum(min(space.beyond, float(space.floors.min())) for space in _spaces(model, request, math.inf))


def is_small(program: Program, topology: Topology) -> bool:
    """Whether one device would finish sooner than the tasks of a second could be scheduled."""
    rates = topology.rates
    touched = sum(program.tensors[t].nbytes for step in program.steps for t in step.tensors)
    return program.flops / rates.flop_rate + touched / rates.memory_bandwidth <= 2 * rates.task_seconds


def _on_one_device(
    model: CostModel, request: Request
) -> tuple[tuple[Mapping, ...], tuple[StepCost, ...], float] | None:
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
    pins = {model.program.homes[tensor][0]: mapping for tensor, mapping in request.pins}
    return build_spaces(model, request.spread, memory, pins, effort.candidates)


def least_memory(program: Program, request: Request) -> int:
    """A budget that is enough, found without a search."""
    model = CostModel(program, request.topology, request.to_client)
    return max(cost.peak_bytes for cost in model.evaluate(_leanest(_spaces(model, request, request.memory))))


def _leanest(spaces: list[Space]) -> list[Mapping]:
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
    raise refusal(model, request.memory, _leanest(spaces), listed[0][0].mappings)


def _greedily(model: CostModel, request: Request) -> tuple[Mapping, ...]:
    for memory in (math.inf, request.memory):
        spaces = _spaces(model, request, memory)
        found = assess(model, spaces, greedy(model, spaces, memory), memory, "greedy")
        if fits(found.costs, request.memory):
            return found.mappings
    if not fits(model.evaluate(_leanest(spaces)), request.memory):
        raise refusal(model, request.memory, _leanest(spaces))
    return tuple(_leanest(spaces))


def _flatly(model: CostModel, request: Request, rough: bool) -> tuple[tuple[Mapping, ...], Decider]:
    blind, budget = CostModel(model.program, flattened(request.topology), request.to_client), request.memory
    while True:
        found, _ = _optimise(blind, replace(request, memory=budget), rough)
        mappings = seated(found.mappings, request.topology)
        if fits(model.evaluate(mappings), request.memory):
            return mappings, found.decided_by
        # Tiles scatter differently on the real machine. Ask for less, until it fits or is refused.
        budget = max(cost.peak_bytes for cost in found.costs) * 15 // 16
