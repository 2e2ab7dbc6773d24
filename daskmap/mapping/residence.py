"""Chooses which tensors the devices hold, and which stay in storage and stream through them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from daskmap.errors import LIMITS, DoesNotFit
from daskmap.mapping.cost import CostModel
from daskmap.mapping.effort import LONG
from daskmap.mapping.planner import Request, is_small, least_memory, make_schedule
from daskmap.mapping.schedule import Schedule
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId
from daskmap.program.streaming import Stored, can_stream, chunks_read, output_of, streamed
from daskmap.program.values import Origin

_SHARES = (1 / 2, 1 / 8, 0)
"""Of the budget, that held tensors may take in each trial, were they spread evenly."""
_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 20, 1 << 25


def best_schedule(program: Program, request: Request, rough: bool = False) -> Schedule:
    """The steps of the Schedule are those of `streamed(program, schedule.stored)`."""

    def attempt(tensors: frozenset[TensorId], rough: bool) -> Schedule:
        stored = _with_chunks(program, tensors, request)
        return replace(make_schedule(streamed(program, stored), request, rough), stored=stored)

    refusals: list[tuple[DoesNotFit, frozenset[TensorId]]] = []
    for trials in _trials(program, request):
        fitting = []
        for tensors in trials:
            try:
                fitting.append((attempt(tensors, rough or len(trials) > 1), tensors))
            except DoesNotFit as refusal:
                # Its traceback would close a cycle that holds the callers' frames, and so the tiles of their results.
                refusals.append((DoesNotFit(str(refusal), refusal._needed), tensors))
        if fitting:
            schedule, tensors = min(fitting, key=lambda each: each[0].seconds)
            if rough or len(trials) == 1:
                return schedule
            try:
                return min(attempt(tensors, rough=False), schedule, key=lambda each: each.seconds)
            except DoesNotFit:
                return schedule
    nearest, tensors = min(reversed(refusals), key=lambda each: each[0]._needed)
    if rough:
        raise nearest
    more = _enough_nodes(streamed(program, _with_chunks(program, tensors, request)), request)
    needed = _enough_memory(program, request, nearest._needed) if tensors or output_of(program) is not None else None
    if not request.may_spill and "scratch" not in str(nearest) and _fits_with_scratch(program, request):
        more += "with daskmap.scratch set to a directory that all workers share, or "
    raise DoesNotFit(f"{nearest}\n  It would fit {more}with a budget of memory={needed or nearest._needed}.")


def streamed_as(program: Program, schedule: Schedule, request: Request) -> Program:
    """`streamed`, for a Schedule that may have been made for some other program."""
    output = output_of(program)
    for each in schedule.stored:
        variable = program.tensors[each.tensor] if 0 <= each.tensor < len(program.tensors) else None
        is_result = output is not None and each.tensor in (output, *program.results)
        if variable is None or not (can_stream(program, each.tensor) or (is_result and each.tensor != output)):
            raise ValueError("the plan was made for other tensors: it streams one that is not in storage here")
        is_written = variable.origin is Origin.COMPUTED
        if is_written != (each.chunks is not None) or (
            each.chunks is not None and (len(each.chunks) != len(variable.shape) or min(each.chunks, default=1) < 1)
        ):
            raise ValueError(f"the plan was made for other tensors: its chunks do not suit {variable}")
        if is_written and not is_result and not request.may_spill:
            raise ValueError("the plan passes an intermediate result through storage, so it needs daskmap.scratch")
    steps = streamed(program, schedule.stored)
    if output is not None and steps.tensors[steps.results[0]].origin is not Origin.STORED:
        raise ValueError("the plan goes into a path, but stores no result")
    return steps


def _trials(program: Program, request: Request) -> Iterator[list[frozenset[TensorId]]]:
    """Sets of tensors to store, in groups. A later group is for when nothing in the earlier ones fits."""
    output = output_of(program)
    inputs = [t for t, variable in enumerate(program.tensors) if variable.storage and can_stream(program, t)]
    willing = frozenset(t for t in inputs if _is_cheap_to_stream(program, t))
    direct = frozenset([output] if output is not None and can_stream(program, output) else [])
    is_trivial = is_small(program, request.topology) and not request.spread
    groups = [[frozenset(), willing, willing | direct]]
    if is_trivial:
        groups.insert(0, [frozenset()])
    seen: set[frozenset[TensorId]] = set()

    def fresh(group: list[frozenset[TensorId]]) -> Iterator[list[frozenset[TensorId]]]:
        if trials := [each for each in dict.fromkeys(group) if each not in seen]:
            seen.update(trials)
            yield trials

    for group in groups:
        yield from fresh(group)
    computed = (t for t, variable in enumerate(program.tensors) if variable.origin is Origin.COMPUTED)
    spillable = [t for t in computed if (request.may_spill or t == output) and can_stream(program, t)]
    if inputs or spillable:
        yield from fresh([_largest(program, request, inputs + spillable, share) for share in _SHARES])


def _is_cheap_to_stream(program: Program, tensor: TensorId) -> bool:
    """A file is. So is anything of which one step reads just a part."""
    storage, (first, *others) = program.tensors[tensor].storage, program.uses[tensor]
    is_sliced = len(others) == 1 and not program.steps[first.step].outputs and program.plain_axes(others[0]) is None
    return bool(storage and storage.is_file) or (is_sliced and program.steps[others[0].step].op.label == "slice")


def _largest(program: Program, request: Request, movable: list[TensorId], share: float) -> frozenset[TensorId]:
    """The largest tensors at each step that holds more than its share."""
    program = streamed(program, _with_chunks(program, frozenset(), request))
    model = CostModel(program, request.topology, request.to_client)
    held = model.live_bytes()
    room, chosen = share * (request.memory - model.base_bytes) * request.topology.devices, set()
    for tensor in sorted(movable, key=lambda tensor: -program.tensors[tensor].nbytes):
        size, life = program.tensors[tensor].nbytes, model.lifetime(tensor)
        # Streaming a small tensor frees less than its chunks take.
        if held[life].max() > room and 16 * size > request.memory:
            chosen.add(tensor)
            held[life] -= size
    return frozenset(chosen)


def _with_chunks(program: Program, tensors: frozenset[TensorId], request: Request) -> tuple[Stored, ...]:
    stored = {t: Stored(t) for t in tensors if program.tensors[t].origin is not Origin.COMPUTED}
    output = output_of(program)
    written = sorted(tensors - stored.keys() - {output})
    for tensor in written:
        stored[tensor] = Stored(tensor, _chunks(program, tensor, request))
    if output is not None:
        is_direct = output in tensors and output not in stored
        tensor = output if is_direct else program.results[0]
        stored[tensor] = Stored(tensor, _chunks(program, output, request) if request.chunks is None else request.chunks)
    return tuple(stored[tensor] for tensor in sorted(stored))


def _chunks(program: Program, tensor: TensorId, request: Request) -> Shape:
    """As near to the chunks that it is made from as allows several for each device, and many in the budget."""
    variable = program.tensors[tensor]
    extents = [max(extent, 1) for extent in variable.shape]
    chunks = [c if c > 1 else e for c, e in zip(_inherited(program, tensor), extents, strict=True)]
    several = max(variable.nbytes / (4 * request.topology.devices), 0 if request.spread else _SMALLEST_CHUNK)
    most = min(_LARGEST_CHUNK, request.memory / 16, several) / variable.dtype.itemsize
    least = min(most / 2, _SMALLEST_CHUNK / variable.dtype.itemsize)
    while math.prod(chunks) < least and (short := [a for a, e in enumerate(extents) if chunks[a] < e]):
        axis = min(reversed(short), key=chunks.__getitem__)
        chunks[axis] = min(2 * chunks[axis], extents[axis])
    while math.prod(chunks) > max(most, 1):
        axis = chunks.index(max(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    return tuple(map(min, chunks, extents))


def _inherited(program: Program, tensor: TensorId) -> Shape:
    variable = program.tensors[tensor]
    if variable.storage:
        return variable.storage.chunks
    if variable.origin is not Origin.COMPUTED:
        return (1,) * len(variable.shape)
    step, axes = program.homes[tensor]
    lengths = chunks_read(program, step)
    return tuple(1 if index is None else max(filter(None, lengths.get(index, ())), default=1) for index in axes)


def _fits_with_scratch(program: Program, request: Request) -> bool:
    try:
        return len(program.steps) > 1 and bool(best_schedule(program, replace(request, may_spill=True), rough=True))
    except DoesNotFit:
        return False


def _enough_memory(program: Program, request: Request, budget: int) -> int:
    """What is stored, and in which chunks, follows the budget. So a larger budget may itself need a little more."""
    while True:
        try:
            best_schedule(program, replace(request, memory=budget), rough=True)
        except DoesNotFit as refusal:
            budget = max(refusal._needed, budget * 17 // 16)
        else:
            return budget


def _enough_nodes(program: Program, request: Request) -> str:
    """Words for a larger machine of the same nodes on which the program fits, if one is quickly found."""
    topology = request.topology
    if request.pins or len(program.steps) > LONG or any(variable.layout for variable in program.tensors):
        return ""
    for times in (2, 4, 16):
        if topology.devices * times <= min(LIMITS["devices"], 1024):
            larger = replace(topology, node_sizes=topology.node_sizes * times)
            if least_memory(program, replace(request, topology=larger)) <= request.memory:
                return f"on {larger}, or "
    return ""
