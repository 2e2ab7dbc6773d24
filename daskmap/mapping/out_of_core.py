"""Chooses which tensors the devices hold, and which stay in storage and stream through them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from daskmap.errors import DoesNotFit
from daskmap.mapping.chunking import with_chunks
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.strategies import is_small, make_schedule
from daskmap.program.op import Primitive
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.transforms.streaming import can_stream, keep_in_storage, output_of

_SHARES = (1 / 2, 1 / 8, 0)
"""Of the budget, that held tensors may take in each trial, were they spread evenly."""


class Infeasible(NamedTuple):
    """The nearest that a program came to fitting. An exception's traceback would keep the callers' tiles alive."""

    reason: str
    needed: int
    suggests_scratch: bool
    tensors: frozenset[TensorId]


def fastest_that_fits(program: Program, request: Request, rough: bool) -> Schedule | Infeasible:
    """The steps of the Schedule are those of `streamed(program, schedule.stored)`."""

    def attempt(tensors: frozenset[TensorId], rough: bool) -> Schedule:
        stored = with_chunks(program, tensors, request)
        return replace(make_schedule(keep_in_storage(program, stored), request, rough), stored=stored)

    misses = []
    for trials in _trials(program, request):
        fitting = []
        for tensors in trials:
            try:
                fitting.append((attempt(tensors, rough or len(trials) > 1), tensors))
            except DoesNotFit as refusal:
                misses.append(Infeasible(str(refusal), refusal._needed, refusal._suggests_scratch, tensors))
        if fitting:
            schedule, tensors = min(fitting, key=lambda each: each[0].seconds)
            if rough or len(trials) == 1:
                return schedule
            try:
                return min(attempt(tensors, rough=False), schedule, key=lambda each: each.seconds)
            except DoesNotFit:
                return schedule
    return min(reversed(misses), key=lambda miss: miss.needed)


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
    return bool(storage and storage.is_file) or (
        is_sliced and program.steps[others[0].step].op.primitive is Primitive.SLICE
    )


def _largest(program: Program, request: Request, movable: list[TensorId], share: float) -> frozenset[TensorId]:
    """The largest tensors at each step that holds more than its share."""
    program = keep_in_storage(program, with_chunks(program, frozenset(), request))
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
