"""From a Program and a machine to a Schedule."""

import math
from dataclasses import dataclass, replace

import numpy as np

from daskmap.errors import DoesNotFit
from daskmap.mapping.candidates import index_orders, is_allowed, one_device
from daskmap.mapping.cost import CostModel
from daskmap.mapping.greedy import greedy
from daskmap.mapping.grids import Grids
from daskmap.mapping.problem import TOLERANCE
from daskmap.mapping.schedule import Decider, Mapping, Schedule, StepCost
from daskmap.mapping.search import Found, Search, assess
from daskmap.mapping.spaces import build_spaces
from daskmap.program.program import Program, Use
from daskmap.topology import Topology, format_bytes

STRATEGIES = ("two-level", "flat", "greedy")


@dataclass(frozen=True, slots=True)
class Request:
    """Everything besides the program on which a Schedule depends."""

    topology: Topology
    memory: int
    strategy: str = "two-level"
    spread: bool = False
    effort: float = 1.0
    to_client: bool = False
    pins: tuple[tuple[int, Mapping], ...] = ()
    """Steps whose Mapping is given."""


def make_schedule(program: Program, request: Request, rough: bool = False) -> Schedule:
    """A `rough` search stops before the solver; it serves to compare programs."""
    model = CostModel(program, request.topology, request.to_client)

    def schedule(mappings: tuple[Mapping, ...], costs: tuple[StepCost, ...], bound: float, by: Decider) -> Schedule:
        gap = _gap(math.fsum(cost.seconds for cost in costs), bound)
        given = round(model.resident_bytes), model.fetched_bytes
        return Schedule(request.topology, request.memory, request.strategy, mappings, costs, *given, gap, by)

    if alone := _on_one_device(model, request):
        return schedule(*alone, "one device")
    if request.strategy == "two-level" or (request.strategy == "flat" and request.pins):
        found, bound = _optimise(model, request, rough)
        return schedule(found.mappings, found.costs, bound, found.decided_by)

    # A baseline's gap, like any plan's, is to the least that a two-level plan could take.
    bound = _floor(model, request)
    if request.strategy == "greedy":
        found = _greedily(model, request)
        return schedule(found.mappings, found.costs, bound, "greedy")
    found, _ = _optimise(CostModel(program, _flattened(request.topology), request.to_client), request, rough)
    mappings = _seated(found.mappings, request.topology)
    return schedule(mappings, model.evaluate(mappings), bound, found.decided_by)


def restate(program: Program, schedule: Schedule, to_client: bool) -> Schedule:
    """The same decisions for a program of the same steps, whose inputs may lie elsewhere."""
    for number, (step, mapping) in enumerate(zip(program.steps, schedule.mappings, strict=True)):
        reused = {Use(number, read) for read, reuses in enumerate(mapping.reuses) if reuses}
        if not is_allowed(Grids.of(step.op, mapping)).all() or not reused <= program.lenders.keys():
            raise ValueError(f"the plan maps step {number + 1} ({step.op.label}) in a way that the step does not allow")
    model = CostModel(program, schedule.topology, to_client)
    found = Found((), schedule.mappings, costs := model.evaluate(schedule.mappings), 0.0, schedule.decided_by)
    if not all(math.isfinite(cost.seconds) for cost in costs):
        raise ValueError("the plan has a step reuse tiles that the earlier step does not gather")
    if not _fits(found, request := Request(schedule.topology, schedule.memory)):
        raise _refusal(model, found, request)
    restated = replace(
        schedule, costs=costs, resident_bytes=round(model.resident_bytes), fetched_bytes=model.fetched_bytes
    )
    if costs == schedule.costs:
        return restated
    return replace(restated, gap=_gap(restated.seconds, _floor(model, request)))


def _gap(seconds: float, bound: float) -> float:
    return 0.0 if seconds <= bound * (1 + 2 * TOLERANCE) else seconds / max(bound, 1e-9 * seconds) - 1


def _floor(model: CostModel, request: Request) -> float:
    """No two-level plan takes less."""
    spaces = build_spaces(model, request.spread, math.inf, dict(request.pins), request.effort)
    return sum(min(space.beyond, float(space.floors.min())) for space in spaces)


def is_small(program: Program, topology: Topology) -> bool:
    """Whether one device would finish sooner than the tasks of a second could be scheduled."""
    rates = topology.rates
    flops = sum(step.op.flops * step.op.points for step in program.steps)
    touched = sum(program.tensors[t].nbytes for step in program.steps for t in step.inputs + step.outputs)
    return flops / rates.flop_rate + touched / rates.memory_bandwidth <= 2 * rates.task_seconds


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


def _optimise(model: CostModel, request: Request, rough: bool) -> tuple[Found, float]:
    """The ways of saving memory cost time, so they are considered only if the fastest plan does not fit."""
    for memory in (math.inf, request.memory):
        spaces = build_spaces(model, request.spread, memory, dict(request.pins), request.effort)
        search = Search(model, spaces, memory, request.effort / (8 if rough else 1))
        search.shortlist()
        if not rough and (memory == request.memory or _fits(search.best, request)):
            search.decide()
        if _fits(search.best, request):
            return search.best, search.bound
    raise _refusal(model, assess(model, spaces, [space.leanest for space in spaces], memory, "bounds"), request)


def _greedily(model: CostModel, request: Request) -> Found:
    for memory in (math.inf, request.memory):
        spaces = build_spaces(model, request.spread, memory, dict(request.pins), request.effort)
        if _fits(found := assess(model, spaces, greedy(model, spaces, memory), memory, "greedy"), request):
            return found
    if _fits(found := assess(model, spaces, [space.leanest for space in spaces], memory, "greedy"), request):
        return found
    raise _refusal(model, found, request)


def _fits(found: Found, request: Request) -> bool:
    return all(cost.peak_bytes <= request.memory for cost in found.costs) and math.isfinite(found.seconds)


def _flattened(topology: Topology) -> Topology:
    """The machine as a mapper that knows nothing of nodes sees it: each device with its share of a node's link."""
    rates, nodes = topology.rates, len(topology.node_sizes)
    share = rates.inter_node_bandwidth * nodes / topology.devices if nodes > 1 else 1e30
    return Topology((1,) * topology.devices, topology.device_memory, replace(rates, inter_node_bandwidth=share))


def _seated(mappings: tuple[Mapping, ...], topology: Topology) -> tuple[Mapping, ...]:
    """Flat Mappings on the real machine, their devices numbered node by node.

    Where that makes two-level grids of them all, they are stated so, and their tiles are scattered as any plan's.
    """
    seated = []
    for mapping in mappings:
        nodes, devices, room = list(mapping.nodes), list(mapping.devices), topology.node_sizes[0]
        for index in reversed(mapping.order):
            devices[index] = room if nodes[index] % room == 0 else nodes[index]
            nodes[index] //= devices[index]
            if devices[index] > room or not topology.is_uniform:
                return tuple(replace(each, packed=True) for each in mappings)
            room = room // devices[index]
        if math.prod(nodes) > 1 and math.prod(devices) != topology.node_sizes[0]:
            return tuple(replace(each, packed=True) for each in mappings)
        seated.append(replace(mapping, nodes=tuple(nodes), devices=tuple(devices)))
    return tuple(seated)


def _refusal(model: CostModel, leanest: Found, request: Request) -> DoesNotFit:
    program = model.program
    step = int(np.argmax([cost.peak_bytes for cost in leanest.costs]))
    need = leanest.costs[step].peak_bytes
    taken = dict(model.resident_shares)
    for charge in (charge for charges in model.exact_charges(leanest.mappings) for charge in charges):
        if charge.tensor is not None and step in charge.during:
            taken[charge.tensor] = taken.get(charge.tensor, 0.0) + float(np.sum(charge.price.memory))
    culprit = max(taken, key=taken.__getitem__)
    return DoesNotFit(
        f"step {step + 1} ({program.steps[step].op.label}) needs {format_bytes(need)} on a device of "
        f"{request.topology}; the budget is {format_bytes(request.memory)}.\n"
        f"  {program.tensors[culprit]} takes {format_bytes(taken[culprit])} of it.\n"
        f"  Use more devices, or a budget of memory={need}."
    )
