"""Saves a plan as JSON, and applies a saved plan to tensors. docs/formats.md describes the format."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from daskmap.compiler.compile import Computation
from daskmap.compiler.executable import Compiled, CompiledPlan
from daskmap.compiler.summary import Summary
from daskmap.errors import DoesNotFit, FormatError, LimitExceeded
from daskmap.io.json_formats import decode_json
from daskmap.mapping.recost import validate_and_recost, validate_streaming
from daskmap.mapping.request import Request
from daskmap.ops.indexing.lists import ListsAsSlices
from daskmap.ops.linalg.whole import OnOneDevice
from daskmap.program.builder import TracedProgram
from daskmap.program.layout import Layout
from daskmap.program.program import Program
from daskmap.topology import convert_scheduler_figures
from daskmap.transforms.narrow_sums import narrow_sums
from daskmap.transforms.pushdown import Pushdown

VERSION = 3
"""Every field that a later version added has a default, with which the earlier ones open after `_migrate`."""
_FORMAT_KEYS = {"prefetch_bytes": "leeway"}
"""The fields of a Schedule that have another name in the format."""


@dataclass(frozen=True, slots=True)
class SavedPlan:
    """The decisions and predictions of a plan, with no data and no code. Its fields are the format's keys."""

    format: Literal["daskmap-plan"]
    version: int
    into: str
    """Either "workers", "client", an absolute path or a URL."""
    ways: tuple[int, ...]
    """Which contraction path the plan takes for each einsum that has several."""
    task_count: int
    plan: Summary
    is_fused: bool = False
    """Whether chains of elementwise steps are single steps. Version 1 lacks this field, and they never are."""


def dumps(summary: Summary, into: str, paths: tuple[int, ...], task_count: int, is_fused: bool) -> str:
    """Return the plan as JSON, in the present version of the format."""
    saved = SavedPlan(
        format="daskmap-plan",
        version=VERSION,
        into=into,
        ways=paths,
        task_count=task_count,
        plan=summary,
        is_fused=is_fused,
    )
    fields = msgspec.to_builtins(saved)
    _rename_schedule_keys(fields, _FORMAT_KEYS)
    return msgspec.json.encode(fields).decode()


def loads(text: str | bytes) -> SavedPlan:
    """Read a plan of this or an earlier version. Raises `FormatError` if it is damaged or contradicts itself."""
    saved = decode_json(text, "plan", VERSION, SavedPlan, _migrate)
    _check_consistent(saved.plan)
    return saved


def restore(saved: SavedPlan, computation: Computation, request: Request) -> Compiled:
    """Apply the saved decisions to these values, and cost them for where their inputs are now."""
    if saved.version <= 2:
        computation = _as_released(computation)
    try:
        return _restore_with_any_requests(saved, computation, request)
    except (ValueError, DoesNotFit, LimitExceeded):
        for form in _other_forms(computation):
            with contextlib.suppress(ValueError, DoesNotFit, LimitExceeded):
                return _restore_with_any_requests(saved, form, request)
        raise


def _other_forms(computation: Computation) -> Iterator[Computation]:
    """Yield the computation as other plans for the same values may have it."""
    # A plan for symbols crops no input.
    yield replace(computation, pushdown=Pushdown.TO_SOURCES)
    yield from computation.plainer_forms()
    yield _as_released(computation)


def _as_released(computation: Computation) -> Computation:
    """Return the computation as release 0.2.0 planned it.

    That left sums and slices as they were written, made a slice of each run in a list of indices, and gave each
    factorisation to one device.
    """
    values = list(map(OnOneDevice().apply, map(ListsAsSlices().apply, computation.values)))
    return replace(computation, values=values, pushdown=Pushdown.OFF, may_regroup=False)


def _restore_with_any_requests(saved: SavedPlan, computation: Computation, request: Request) -> Compiled:
    try:
        return _restore(saved, computation, request, budget_for_requests=request.memory)
    except DoesNotFit:
        # A plan made for local files, or by an earlier version, sets no memory aside for remote requests in flight.
        return _restore(saved, computation, request, budget_for_requests=0)


def _restore(saved: SavedPlan, computation: Computation, request: Request, budget_for_requests: int) -> Compiled:
    default = computation.trace(budget_for_requests, fuses=saved.is_fused)
    if not default.has_paths(saved.ways):
        raise ValueError("the plan was made for other tensors: their einsums of three or more operands differ")
    paths = dict(zip(default.alternatives, saved.ways, strict=True))
    traced = computation.trace(budget_for_requests, paths, saved.is_fused)
    try:
        return _apply(saved, traced, request)
    except DoesNotFit:
        if saved.version > 2:
            raise
    # Release 0.2.0 left no room for the partial sums of float32 to be float64.
    return _apply(saved, replace(traced, program=narrow_sums(traced.program)), request)


def _apply(saved: SavedPlan, traced: TracedProgram, request: Request) -> Compiled:
    streamed = validate_streaming(traced.program, saved.plan.schedule, request)
    _check_same_steps(saved.plan, streamed)
    schedule = validate_and_recost(streamed, saved.plan.schedule, request.to_client)
    plan = CompiledPlan(traced.program.structure(), request, schedule, saved.ways, saved.is_fused)
    return Compiled.of(traced, plan)


def _check_same_steps(summary: Summary, program: Program) -> None:
    """Raise unless the steps match. A saved plan knows only their labels, extents and numbers of inputs."""
    for number, (saved_step, step) in enumerate(itertools.zip_longest(summary.steps, program.steps), 1):
        saved_parts = [(each.label, each.extents, len(each.inputs)) for each in _with_inner(saved_step)]
        given_parts = [(each.op.label, each.op.extents, len(each.inputs)) for each in _with_inner(step)]
        for pair in itertools.zip_longest(saved_parts, given_parts):
            if pair[0] != pair[1]:
                saved, given = (f"{part[0]} over {part[1]}" if part else "missing" for part in pair)
                raise ValueError(
                    f"the plan was made for other tensors: its step {number} is {saved}, and theirs is {given}"
                )


def _with_inner(step: Any) -> list[Any]:
    """Return a step or its summary, after those that it runs if it is a chain. None gives nothing."""
    return [*step.inner, step] if step else []


def _migrate(fields: Any) -> None:
    """Give a plan's JSON the names and meanings of today's fields, in place."""
    _rename_schedule_keys(fields, {key: name for name, key in _FORMAT_KEYS.items()})
    match fields:
        case {"version": 1 | 2, "plan": {"schedule": {"topology": dict(topology), "costs": list(costs)}}}:
            # These were made when each kernel and each piece was a Dask task.
            topology["scatters_coarsely"] = True
            match topology.get("rates"):
                case {"latency": int() | float() as latency, "task_seconds": int() | float() as task_seconds}:
                    topology["rates"] |= convert_scheduler_figures(latency, task_seconds)
            for cost in costs:
                if isinstance(cost, dict) and "scheduler_seconds" in cost:
                    cost["overhead_seconds"] = cost.pop("scheduler_seconds")


def _rename_schedule_keys(fields: Any, names: dict[str, str]) -> None:
    """Rename the schedule's keys in a plan's JSON, in place. Malformed JSON is left for the decoder to report."""
    match fields:
        case {"plan": {"schedule": dict(schedule)}}:
            fields["plan"]["schedule"] = {names.get(key, key): value for key, value in schedule.items()}


def _check_consistent(summary: Summary) -> None:
    """Raise unless each step has a mapping that suits its indices, its inputs and the machine."""
    schedule = summary.schedule
    if not len(summary.steps) == len(schedule.mappings) == len(schedule.costs):
        raise FormatError("the plan's steps, mappings and costs differ in number")
    for number, (step, mapping) in enumerate(zip(summary.steps, schedule.mappings, strict=True), 1):
        factors = (mapping.nodes, mapping.devices, mapping.rounds)
        if (
            {len(each) for each in (*factors, step.extents)} != {len(step.indices)}
            or sorted(mapping.order) != list(range(len(step.indices)))
            or len(mapping.reuses) != len(step.inputs)
        ):
            raise FormatError(f"the mapping of step {number} does not match the step's indices and inputs")
        for name, extent, *cuts in zip(step.indices, step.extents, *factors, strict=True):
            if min(cuts) < 1 or math.prod(cuts) > max(extent, 1):
                raise FormatError(f"step {number} cuts index {name!r}, of extent {extent}, by {cuts}")
        available_groups = schedule.topology.count_groups(math.prod(mapping.devices), mapping.packed)
        if math.prod(mapping.nodes) > available_groups:
            raise FormatError(f"step {number} needs more devices than {schedule.topology} has")
    for each in schedule.following:
        if not 0 <= each.step < len(summary.steps) or not _are_boxes(each.boxes, schedule.topology.devices):
            raise FormatError(f"the boxes that are listed for step {each.step + 1} do not cover a step once")


def _are_boxes(boxes: Layout, devices: int) -> bool:
    """Return whether the cuts ascend from 0, and each box has one of so many devices."""
    do_cuts_ascend = all(len(points) > 1 and points == tuple(sorted({0, *points})) for points in boxes.cuts)
    is_complete = len(boxes.holders) == math.prod(len(points) - 1 for points in boxes.cuts)
    has_devices = all(len(holders) == 1 and 0 <= holders[0] < devices for holders in boxes.holders)
    return do_cuts_ascend and all(points[0] == 0 for points in boxes.cuts) and is_complete and has_devices
