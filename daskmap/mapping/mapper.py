"""The mapper's entry point. It returns a Schedule, or the nearest that the program came to fitting.

It rewrites the program in several ways, and `solve.strategies` maps the steps of each. From the outside in, it chooses
the steps that run as chains, the order of the steps, the tensors that stream from storage, the steps that follow
irregular tiles, and whether loops replicate their small steps.

The steps of a Schedule are those of `schedule.rewrite(program)`.
"""

import contextlib
import itertools
import math
from dataclasses import replace

from daskmap.errors import DoesNotFit
from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.cost.launch import least_run_seconds
from daskmap.mapping.following import following_trials
from daskmap.mapping.joint.improve import improve_jointly
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.order.choose import Order, choose_order
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Infeasible, Schedule
from daskmap.mapping.slicing.weigh import best_with_chains
from daskmap.mapping.solve.effort import MAX_SHORT_STEPS
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.mapping.solve.strategies import gap_of, make_schedule, quick_lower_bound
from daskmap.mapping.streams import Trial, trial_groups
from daskmap.program.program import Program, TensorId
from daskmap.transforms.following import FollowingStep, follow
from daskmap.transforms.reordering import reorder
from daskmap.transforms.replication import replicate, small_steps
from daskmap.transforms.streaming import keep_in_storage


def best_schedule(program: Program, request: Request, rough: bool = False) -> Schedule | Infeasible:
    """Return the fastest Schedule that is found to fit, or the nearest failure.

    A `rough` search takes less effort, and does without Z3. It serves to compare programs.
    """
    return best_with_chains(program, request, rough, _in_best_order)


def _in_best_order(program: Program, request: Request, rough: bool) -> Schedule | Infeasible:
    """Map the program with its steps in the order that suits it."""
    uses_z3 = not rough and request.strategy != "greedy"
    order = choose_order(program, request, uses_z3)
    if order.steps and not rough and len(program.steps) <= MAX_SHORT_STEPS:
        # Less memory need not be faster: the traced order may let more steps reuse what others have gathered.
        order = min(order, Order(), key=lambda each: _rough_seconds(reorder(program, each.steps), request))
    found = _with_or_without_streams(reorder(program, order.steps), request, rough, uses_z3)
    if isinstance(found, Infeasible):
        return found._replace(order=order.steps)
    schedule = replace(found, order=order.steps, is_ordered_by_z3=order.is_by_z3)
    return _with_joint_windows(program, request, schedule) if uses_z3 and schedule.is_short_of_memory else schedule


def _with_joint_windows(program: Program, request: Request, schedule: Schedule) -> Schedule:
    """Let Z3 change the order, the streams and the mappings together. Return the faster plan, with a gap that holds."""
    found = improve_jointly(program, request, schedule)
    if found is schedule:
        return schedule
    if (found.order, found.stored) == (schedule.order, schedule.stored):
        if schedule.hidden_seconds or found.hidden_seconds:
            return found  # The gap is that of the plan before overlap.
        return replace(found, gap=gap_of(found.seconds, schedule.seconds / (1 + schedule.gap)))

    # The search's bound was for another program. A short one is searched again, which may find better grids too.
    rewritten = found.rewrite(program)
    if len(rewritten.steps) <= MAX_SHORT_STEPS:
        with contextlib.suppress(DoesNotFit):
            searched = make_schedule(rewritten, request, rough=False)
            if searched.seconds >= found.seconds * (1 - TOLERANCE):
                return replace(found, gap=searched.gap)
            return replace(
                searched,
                order=found.order,
                stored=found.stored,
                is_ordered_by_z3=found.is_ordered_by_z3,
                is_streamed_by_z3=found.is_streamed_by_z3,
                is_short_of_memory=True,
            )
    bound = quick_lower_bound(cost_model(rewritten, request.topology, request.to_client), request)
    return replace(found, gap=gap_of(found.seconds + found.hidden_seconds, bound))


def _rough_seconds(program: Program, request: Request) -> float:
    found = _with_or_without_streams(program, request, rough=True, uses_z3=False)
    return math.inf if isinstance(found, Infeasible) else found.seconds


def _with_or_without_streams(program: Program, request: Request, rough: bool, uses_z3: bool) -> Schedule | Infeasible:
    """Map the program with several sets of tensors in storage, and return the fastest plan or the nearest failure."""

    def attempt(trial: Trial, rough: bool) -> Schedule:
        stored = choose_chunks(program, trial.tensors, request)
        schedule = _with_or_without_following(keep_in_storage(program, stored), request, rough)
        return replace(schedule, stored=stored, is_streamed_by_z3=trial.is_by_z3)

    failures = []
    tried: set[frozenset[TensorId]] = set()
    for group in trial_groups(program, request, uses_z3):
        trials = []
        for trial in group:
            if trial.tensors not in tried:
                tried.add(trial.tensors)
                trials.append(trial)
        # Several trials are compared roughly, and only the fastest of them gets a full search.
        is_comparison = len(trials) > 1
        fitting = {}
        for trial in trials:
            try:
                fitting[trial] = attempt(trial, rough or is_comparison)
            except DoesNotFit as refusal:
                failures.append(Infeasible(str(refusal), refusal._needed, refusal._suggests_scratch, trial.tensors))
        if fitting:
            trial, schedule = min(fitting.items(), key=lambda each: each[1].seconds)
            if is_comparison and not rough:
                with contextlib.suppress(DoesNotFit):
                    schedule = min(attempt(trial, rough=False), schedule, key=lambda each: each.seconds)
            is_short = bool(failures) or any(each.is_short_of_memory for each in (schedule, *fitting.values()))
            return replace(schedule, is_short_of_memory=is_short)
    return min(reversed(failures), key=lambda failure: failure.needed)


def _with_or_without_following(program: Program, request: Request, rough: bool) -> Schedule:
    """Map the program with grids alone, and with steps that follow irregular tiles. Return the fastest that fits."""

    def attempt(following: tuple[FollowingStep, ...], rough: bool) -> Schedule:
        return replace(_with_or_without_replication(follow(program, following), request, rough), following=following)

    try:
        best = attempt((), rough)
    except DoesNotFit:
        for following in following_trials(program, request, grid_seconds=None):
            with contextlib.suppress(DoesNotFit):
                return _with_bound_on_any_boxes(attempt(following, rough), program)
        raise
    trials = following_trials(program, request, [cost.seconds for cost in best.costs])
    for following in itertools.islice(trials, 1 if rough else None):
        with contextlib.suppress(DoesNotFit):
            trial = attempt(following, rough=True)
            if trial.seconds < best.seconds:
                best = trial if rough else min(attempt(following, rough=False), trial, key=lambda each: each.seconds)
    return _with_bound_on_any_boxes(best, program) if best.following else best


def _with_bound_on_any_boxes(schedule: Schedule, program: Program) -> Schedule:
    """Return the Schedule with a gap that holds for any lists of boxes. Its search took its own lists as given."""
    gap = gap_of(schedule.seconds + schedule.hidden_seconds, least_run_seconds(program, schedule.topology))
    return replace(schedule, gap=gap, is_proved_by_z3=False)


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
