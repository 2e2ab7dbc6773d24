"""Weighs chains against whole tensors and against scratch storage, by mapping the program with each set of them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from daskmap.mapping.cost.launch import least_run_seconds
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Infeasible, Schedule
from daskmap.mapping.slicing.choose import chain_sets
from daskmap.program.op import Primitive
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.transforms.slicing.chain import Chain
from daskmap.transforms.slicing.rewrite import can_slice, slice_steps
from daskmap.transforms.streaming import outputs_of

_ROUGH_MARGIN = 1.15
"""A full search may make a rough plan this many times faster."""
_ROUGH_MEMORY_MARGIN = 2
"""A full search may find a plan in this many times less memory than a rough one needs."""
_COSTLY_FRACTION = 0.15
"""A chain in rounds is tried as separate steps if it loses so much of a plan's time outside its kernels."""

Mapper = Callable[[Program, Request, bool], Schedule | Infeasible]
"""Maps a program whose chains are settled. The last argument asks for a rough search."""


def best_with_chains(program: Program, request: Request, rough: bool, mapper: Mapper) -> Schedule | Infeasible:
    """Return the fastest Schedule that is found for any set of chains, or the nearest failure."""
    best: Schedule | None = None
    failures = []
    overflowing = {}
    has_tried_none = False
    for chains in _sets_to_try(program, request):
        sliced = slice_steps(program, chains)
        held_bytes = _most_held_by_a_step(sliced, request)
        if held_bytes > request.memory * request.topology.devices:
            overflowing[chains] = held_bytes
        elif best is None:
            if has_tried_none and not rough:
                found = _map_last_resort(program, chains, request, mapper)
            else:
                found = _with_chains(mapper(sliced, request, rough), chains)
            if isinstance(found, Infeasible):
                failures.append(found)
            else:
                best = found
        elif faster := _faster_than(best.seconds, sliced, request, rough, mapper):
            best = replace(faster, chains=chains)
        has_tried_none |= not chains
        if best and has_tried_none and not _uses_scratch(program, best):
            break
    if best:
        return best
    if failures:
        return min(failures, key=lambda failure: failure.needed)
    leanest = min(overflowing, key=overflowing.__getitem__)
    return _with_chains(mapper(slice_steps(program, leanest), request, True), leanest)


def _sets_to_try(program: Program, request: Request) -> Iterator[tuple[Chain, ...]]:
    """Yield the first set of chains, then no chains at all, and then the leaner sets. None comes twice."""
    sets = chain_sets(program, request)
    seen = set()
    for chains in itertools.chain(itertools.islice(sets, 1), [()], sets):
        if chains not in seen:
            seen.add(chains)
            yield chains


def _with_chains(found: Schedule | Infeasible, chains: tuple[Chain, ...]) -> Schedule | Infeasible:
    return found._replace(chains=chains) if isinstance(found, Infeasible) else replace(found, chains=chains)


def _map_last_resort(
    program: Program, chains: tuple[Chain, ...], request: Request, mapper: Mapper
) -> Schedule | Infeasible:
    """Map the program with a lean set of chains. Rough searches first tell whether it may fit, and which it needs."""

    def attempt(chains: tuple[Chain, ...], rough: bool) -> Schedule | Infeasible:
        return _with_chains(mapper(slice_steps(program, chains), request, rough), chains)

    found = attempt(chains, rough=True)
    if isinstance(found, Infeasible):
        return found if found.needed > _ROUGH_MEMORY_MARGIN * request.memory else attempt(chains, rough=False)
    # A chain in rounds gathers its operands many times, which its steps on their own may not.
    for chain in _costly_chains(program, found):
        others = tuple(each for each in found.chains if each != chain)
        if others and can_slice(program, others):
            found = min(found, attempt(others, rough=True), key=_seconds_of)
    return min(attempt(found.chains, rough=False), found, key=_seconds_of)


def _costly_chains(program: Program, schedule: Schedule) -> list[Chain]:
    """Return the chains that run in rounds, and spend much of the plan's time on other things than arithmetic."""
    costly: set[TensorId] = set()
    for step, mapping, cost in zip(schedule.rewrite(program).steps, schedule.mappings, schedule.costs, strict=True):
        if math.prod(mapping.rounds) > 1 and cost.lost_seconds > _COSTLY_FRACTION * schedule.seconds:
            costly.update(step.outputs)
    return [chain for chain in schedule.chains if costly.intersection(chain.results)]


def _faster_than(seconds: float, program: Program, request: Request, rough: bool, mapper: Mapper) -> Schedule | None:
    """Return a plan that takes less than this. It gets a full search only if a bound and a rough one leave hope."""
    if max(least_run_seconds(program, request.topology), _least_scratch_seconds(program, request)) >= seconds:
        return None
    found = [mapper(program, request, True)]
    if not rough and _seconds_of(found[0]) < _ROUGH_MARGIN * seconds:
        found.insert(0, mapper(program, request, False))
    fastest = min(found, key=_seconds_of)
    return fastest if isinstance(fastest, Schedule) and fastest.seconds < seconds else None


def _least_scratch_seconds(program: Program, request: Request) -> float:
    """Return the time of writing the tensors that all the devices together cannot hold."""
    topology = request.topology
    sizes = (program.tensors[tensor].nbytes for tensor in _made_tensors(program))
    spilled_bytes = sum(nbytes for nbytes in sizes if nbytes > request.memory * topology.devices)
    return spilled_bytes / topology.devices / topology.rates.storage_bandwidth


def _made_tensors(program: Program) -> set[TensorId]:
    """Return the results of all steps but those that only store another's."""
    steps = (step for step in program.steps if step.op.primitive is not Primitive.STORE)
    return {tensor for step in steps for tensor in step.outputs}


def _seconds_of(found: Schedule | Infeasible) -> float:
    return found.seconds if isinstance(found, Schedule) else math.inf


def _most_held_by_a_step(program: Program, request: Request) -> int:
    """Return the most bytes that one step's tensors take on all the devices, if all that can stream does."""
    written = _written_tensors(program)

    def held_bytes(tensor: TensorId) -> int:
        variable = program.tensors[tensor]
        may_spill = request.may_spill and variable.origin is Origin.COMPUTED
        return 0 if variable.storage or may_spill or tensor in written else variable.nbytes

    return max((sum(map(held_bytes, set(step.tensors))) for step in program.steps), default=0)


def _uses_scratch(program: Program, schedule: Schedule) -> bool:
    written = _written_tensors(program)
    return any(each.chunks is not None and each.tensor not in written for each in schedule.stored)


def _written_tensors(program: Program) -> set[TensorId]:
    """Return the tensors that the program writes to storage, and their copies there."""
    outputs = outputs_of(program)
    return {*outputs, *program.results} if outputs else set()
