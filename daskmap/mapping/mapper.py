"""The mapper's entry point. It returns a Schedule, or a refusal that says what would make the program fit.

This module chooses which tensors the devices hold, and which stay in storage and stream through them. For each such
choice, `solve.strategies` maps the steps. It also tries steps that follow irregular tiles, and the small steps of
loops with and without replication. The steps of a Schedule are those of `schedule.rewrite(program)`.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from daskmap.errors import LIMITS, DoesNotFit
from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.cost.launch import is_small
from daskmap.mapping.following import following_trials
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.effort import MAX_SHORT_STEPS
from daskmap.mapping.solve.strategies import gap_of, make_schedule, sufficient_memory
from daskmap.program.op import Primitive
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology
from daskmap.transforms.following import FollowingStep, follow
from daskmap.transforms.replication import replicate, small_steps
from daskmap.transforms.streaming import can_stream, keep_in_storage, output_of

_HELD_FRACTIONS = (1 / 2, 1 / 8, 0)
"""For each trial, the fraction of the budget that held tensors may take, were they spread evenly."""
_SMALL_TENSOR_FRACTION = 1 / 16
"""Streaming a tensor of at most this fraction of the budget frees less memory than its chunks take."""
_MAX_SUGGESTED_DEVICES = 1024

_Trial = frozenset[TensorId]
"""The tensors that stay in storage in one attempt to map a program."""


class Infeasible(NamedTuple):
    """The nearest that a program came to fitting.

    It is no exception, because an exception's traceback would keep the callers' tiles alive.
    """

    reason: str
    needed: int
    """A budget that would do, or 0 if it is a GPU's host that lacks memory."""
    suggests_scratch: bool
    stored: _Trial


def best_schedule(program: Program, request: Request, explains: bool = True) -> Schedule:
    """Return the fastest Schedule that fits, or raise `DoesNotFit`. To say what would fit takes further searches."""
    found = fastest_that_fits(program, request, rough=False)
    if isinstance(found, Infeasible):
        raise DoesNotFit(_explain(program, request, found) if explains else found.reason)
    return found


def fastest_that_fits(program: Program, request: Request, rough: bool) -> Schedule | Infeasible:
    """Map the program with several sets of tensors in storage, and return the fastest plan or the nearest failure."""

    def attempt(trial: _Trial, rough: bool) -> Schedule:
        stored = choose_chunks(program, trial, request)
        schedule = _with_or_without_following(keep_in_storage(program, stored), request, rough)
        return replace(schedule, stored=stored)

    failures = []
    tried: set[_Trial] = set()
    for group in _trial_groups(program, request):
        trials = [trial for trial in dict.fromkeys(group) if trial not in tried]
        tried.update(trials)
        # Several trials are compared roughly, and only the fastest of them gets a full search.
        is_comparison = len(trials) > 1
        fitting = {}
        for trial in trials:
            try:
                fitting[trial] = attempt(trial, rough or is_comparison)
            except DoesNotFit as refusal:
                failures.append(Infeasible(str(refusal), refusal._needed, refusal._suggests_scratch, trial))
        if fitting:
            trial, schedule = min(fitting.items(), key=lambda each: each[1].seconds)
            if rough or not is_comparison:
                return schedule
            try:
                return min(attempt(trial, rough=False), schedule, key=lambda each: each.seconds)
            except DoesNotFit:
                return schedule
    return min(reversed(failures), key=lambda failure: failure.needed)


def _with_or_without_following(program: Program, request: Request, rough: bool) -> Schedule:
    """Map the program with grids alone, and with steps that follow irregular tiles. Return the fastest that fits."""

    def attempt(following: tuple[FollowingStep, ...], rough: bool) -> Schedule:
        return replace(_with_or_without_replication(follow(program, following), request, rough), following=following)

    try:
        best = attempt((), rough)
    except DoesNotFit:
        for following in following_trials(program, request, [math.inf] * len(program.steps))[::-1]:
            with contextlib.suppress(DoesNotFit):
                return attempt(following, rough)
        raise
    least_seconds = best.least_seconds
    for following in following_trials(program, request, [cost.seconds for cost in best.costs]):
        with contextlib.suppress(DoesNotFit):
            trial = attempt(following, rough=True)
            if trial.seconds < best.seconds:
                best = trial if rough else min(attempt(following, rough=False), trial, key=lambda each: each.seconds)
                least_seconds = min(least_seconds, best.least_seconds)
    if not best.following:
        return best
    return replace(best, gap=gap_of(best.seconds + best.hidden_seconds, least_seconds))


def _with_or_without_replication(program: Program, request: Request, rough: bool) -> Schedule:
    """Map the program as it is, and with the small steps of its loops replicated. Return the faster plan that fits."""
    schedule = make_schedule(program, request, rough)
    steps = small_steps(program, request.topology)
    if not steps or schedule.decided_by == "one device":
        return schedule
    try:
        replicated = make_schedule(replicate(program, steps, request.topology.devices), request, rough)
    except DoesNotFit:
        return schedule
    return replace(replicated, replicated=steps) if replicated.seconds < schedule.seconds else schedule


def _trial_groups(program: Program, request: Request) -> Iterator[list[_Trial]]:
    """Yield groups of trials, with repeats. A later group is for when nothing in the earlier ones fits."""
    nothing: _Trial = frozenset()
    if is_small(program, request.topology) and not request.spread:
        yield [nothing]

    output = output_of(program)
    streamable = [tensor for tensor in range(len(program.tensors)) if can_stream(program, tensor)]
    inputs = [tensor for tensor in streamable if program.tensors[tensor].storage]
    cheap_inputs = frozenset(tensor for tensor in inputs if _is_cheap_to_stream(program, tensor))
    direct_output = frozenset(tensor for tensor in streamable if tensor == output)
    yield [nothing, cheap_inputs, cheap_inputs | direct_output]

    computed = [tensor for tensor in streamable if program.tensors[tensor].origin is Origin.COMPUTED]
    spillable = [tensor for tensor in computed if request.may_spill or tensor == output]
    if tensors := inputs + spillable:
        yield [_choose_largest(program, request, tensors, fraction) for fraction in _HELD_FRACTIONS]


def _is_cheap_to_stream(program: Program, tensor: TensorId) -> bool:
    """Return whether an input is a file, or else is only laid out and then sliced by one step."""
    storage = program.tensors[tensor].storage
    if storage and storage.is_file:
        return True
    if len(program.uses[tensor]) != 2:
        return False
    first, second = program.uses[tensor]
    is_only_laid_out = not program.steps[first.step].outputs
    is_sliced = program.steps[second.step].op.primitive is Primitive.SLICE
    return is_only_laid_out and is_sliced and program.plain_axes(second) is None


def _choose_largest(program: Program, request: Request, tensors: list[TensorId], held_fraction: float) -> _Trial:
    """Choose the largest of these tensors at each step that holds more than this fraction of the budget."""
    program = keep_in_storage(program, choose_chunks(program, frozenset(), request))
    model = cost_model(program, request.topology, request.to_client)
    held_bytes = model.live_bytes()
    most_held_bytes = held_fraction * (request.memory - model.base_bytes) * request.topology.devices
    chosen = set()
    for tensor in sorted(tensors, key=lambda tensor: -program.tensors[tensor].nbytes):
        nbytes = program.tensors[tensor].nbytes
        lifetime = model.lifetime(tensor)
        is_worth_streaming = nbytes > _SMALL_TENSOR_FRACTION * request.memory
        if is_worth_streaming and held_bytes[lifetime].max() > most_held_bytes:
            chosen.add(tensor)
            held_bytes[lifetime] -= nbytes
    return frozenset(chosen)


def _explain(program: Program, request: Request, failure: Infeasible) -> str:
    """Return the reason for a failure, and the changes to the machine or the options that would cure it."""
    if not failure.needed:
        return failure.reason
    cures = []
    streamed = keep_in_storage(program, choose_chunks(program, failure.stored, request))
    if larger := _find_larger_machine(streamed, request):
        cures.append(f"on {larger}")
    budget = failure.needed
    if failure.stored or output_of(program) is not None:
        budget = _raise_budget_until_it_fits(program, request, budget)
    knows_of_scratch = request.may_spill or failure.suggests_scratch
    may_suggest_scratch = not knows_of_scratch and 1 < len(program.steps) <= MAX_SHORT_STEPS
    if may_suggest_scratch and not _find_failure(program, replace(request, may_spill=True)):
        cures.append("with daskmap.scratch set to a directory that all workers share")
    cures.append(f"with a budget of memory={budget}")
    return f"{failure.reason}\n  It would fit {', or '.join(cures)}."


def _find_failure(program: Program, request: Request) -> Infeasible | None:
    found = fastest_that_fits(program, request, rough=True)
    return found if isinstance(found, Infeasible) else None


def _raise_budget_until_it_fits(program: Program, request: Request, budget: int) -> int:
    """Return a budget, from this one up, in which the program fits.

    What is stored, and in which chunks, follows the budget. So a larger budget may itself need a little more.
    """
    while True:
        failure = _find_failure(program, replace(request, memory=budget))
        if not failure or not failure.needed:
            return budget
        budget = max(failure.needed, budget * 17 // 16)


def _find_larger_machine(program: Program, request: Request) -> Topology | None:
    """Return a machine with more of the same nodes on which the program fits, if one is quickly found."""
    topology = request.topology
    has_resident = any(variable.layout for variable in program.tensors)
    if request.pins or has_resident or len(program.steps) > MAX_SHORT_STEPS:
        return None
    for times in (2, 4, 16):
        if topology.devices * times <= min(LIMITS["devices"], _MAX_SUGGESTED_DEVICES):
            larger = replace(topology, node_sizes=topology.node_sizes * times)
            if sufficient_memory(program, replace(request, topology=larger)) <= request.memory:
                return larger
    return None
