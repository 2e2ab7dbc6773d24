"""Lists the sets of chains that are worth mapping: first those that save time, and then ever leaner ones."""

import math
from collections.abc import Iterator

from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.cost.launch import is_small, least_run_seconds
from daskmap.mapping.following import may_follow
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.progress import track
from daskmap.mapping.request import Request
from daskmap.mapping.slicing.grouping import Grouping
from daskmap.mapping.slicing.halving import Room
from daskmap.mapping.slicing.streamed import Streams
from daskmap.mapping.solve.effort import MAX_SHORT_STEPS
from daskmap.program.op import Primitive
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.transforms.slicing.chain import Chain
from daskmap.transforms.slicing.rewrite import slice_steps
from daskmap.transforms.streaming import can_stream, keep_in_storage

_HELD_FRACTIONS = (1 / 2, 1 / 8, 1 / 64, 0)
"""For each set, the fraction of the free memory of all devices that one tensor may take."""
_WORKSPACE_FRACTIONS = (1 / 3, 1 / 6, 1 / 12, 1 / 32)
"""For each set, the fraction of a device's free memory that a chain's blocks may take."""
_LEAST_FREE_FRACTION = 1 / 8
"""So much of the budget is taken to be free in any case, since what is held may stream instead."""
_NOTABLE_FRACTION = 1 / 8
"""A tensor is tried for the sake of speed if it overflows a cache, or takes this fraction of one device's budget."""
_TRIALS = 200
"""For each unit of effort, how many tensors are tried for the sake of speed."""
_LEAST_GAIN = 0.02
_LEAST_GAIN_WHEN_LONG = 0.1
"""Chains must be estimated to save this fraction of the time. A long program on many devices is slow to map twice."""
_PASSES = 3


def chain_sets(program: Program, request: Request) -> Iterator[tuple[Chain, ...]]:
    """Yield sets of chains, perhaps empty or with repeats. A later set is for when the earlier ones do not fit."""
    if program.nbytes <= request.memory / 2 and is_small(program, request.topology):
        return
    # Where tensors must stream, chains that suit their chunks come first. Others may still do, by reading them again.
    streams = Streams(program, request)
    for each in (streams, None) if streams.chunks else (None,):
        for held_fraction, workspace_fraction in zip(_HELD_FRACTIONS, _WORKSPACE_FRACTIONS, strict=True):
            yield _choose_chains(program, request, held_fraction, workspace_fraction, each)


def _choose_chains(
    program: Program, request: Request, held_fraction: float, workspace_fraction: float, streams: Streams | None
) -> tuple[Chain, ...]:
    topology = request.topology
    free_bytes = _free_bytes(request, _fixed_bytes(program) / topology.devices)
    most_held_bytes = held_fraction * free_bytes * topology.devices
    tensors = _tensors_to_try(program, request, most_held_bytes)
    self_products = [number for number in range(len(program.steps)) if _multiplies_itself(program, number)]
    if not (tensors or self_products):
        return ()

    room = Room(topology, request.memory, workspace_fraction * free_bytes)
    grouping = Grouping(program, room, most_held_bytes, may_follow(program, request), streams)
    for _ in range(_PASSES):
        tried = track("looking for steps to slice across", tensors)
        left = [tensor for tensor in tried if not grouping.try_without(tensor)]
        if len(left) == len(tensors):
            break
        tensors = left
    grouping.try_without_repeats()
    for tensor in streams.files if streams else ():
        grouping.try_reading_once(tensor)
    for number in self_products:
        grouping.try_alone(number)

    is_long = len(program.steps) > MAX_SHORT_STEPS and topology.devices > 1
    least_gain = (_LEAST_GAIN_WHEN_LONG if is_long else _LEAST_GAIN) * least_run_seconds(program, topology)
    if not grouping.saves_memory and grouping.saved_seconds < least_gain:
        return ()
    sliced = slice_steps(program, grouping.chains(room))
    if streams:
        stored = frozenset(tensor for tensor in streams.chunks if can_stream(sliced, tensor))
        sliced = keep_in_storage(sliced, choose_chunks(sliced, stored, request))
    held_bytes = cost_model(sliced, topology, request.to_client).least_peak_bytes()
    return grouping.chains(Room(topology, request.memory, workspace_fraction * _free_bytes(request, held_bytes)))


def _free_bytes(request: Request, held_bytes: float) -> float:
    return max(request.memory - held_bytes, _LEAST_FREE_FRACTION * request.memory)


def _fixed_bytes(program: Program) -> int:
    """Return the bytes of the inputs that cannot stream, and so are held whatever the plan."""
    origins = (Origin.CLIENT, Origin.RESIDENT, Origin.SYMBOL, Origin.COPIES)
    return sum(variable.nbytes for variable in program.tensors if variable.origin in origins)


def _tensors_to_try(program: Program, request: Request, most_held_bytes: float) -> list[TensorId]:
    """Return the intermediates that are too large to hold, and then some other large ones, largest first."""
    made = (step.outputs[0] for step in program.steps if len(step.outputs) == 1)
    intermediates = [tensor for tensor in made if tensor not in program.results]
    intermediates.sort(key=lambda tensor: -program.tensors[tensor].nbytes)
    too_large = [tensor for tensor in intermediates if program.tensors[tensor].nbytes > most_held_bytes]
    least_bytes = min(request.topology.rates.cache_bytes, _NOTABLE_FRACTION * request.memory)
    notable = [tensor for tensor in intermediates if least_bytes < program.tensors[tensor].nbytes <= most_held_bytes]
    return too_large + notable[: math.ceil(_TRIALS * request.effort)]


def _multiplies_itself(program: Program, number: int) -> bool:
    step = program.steps[number]
    return step.op.primitive is Primitive.CONTRACTION and len(step.inputs) == 2 and len(set(step.inputs)) == 1
