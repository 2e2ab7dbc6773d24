"""Checks that a saved Schedule suits a program, and costs it for where that program's inputs lie."""

import math
from dataclasses import replace

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.out_of_memory import out_of_memory_error
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping, fits
from daskmap.mapping.solve.strategies import gap_of, quick_lower_bound
from daskmap.mapping.space.candidates import is_allowed
from daskmap.mapping.space.grids import Grids
from daskmap.mapping.space.rounds import loopable_indices
from daskmap.program.box import Shape
from daskmap.program.program import Program, Step, Use
from daskmap.program.values import Origin
from daskmap.transforms.following import FollowingStep, can_follow
from daskmap.transforms.reordering import can_reorder, reorder
from daskmap.transforms.replication import can_replicate
from daskmap.transforms.slicing.rewrite import can_slice, slice_steps
from daskmap.transforms.streaming import can_stream, keep_in_storage, outputs_of


def validate_and_recost(program: Program, schedule: Schedule, to_client: bool) -> Schedule:
    """Return a Schedule with the same decisions, for a program of the same steps whose inputs may lie elsewhere."""
    for number, (step, mapping) in enumerate(zip(program.steps, schedule.mappings, strict=True)):
        if not is_valid_mapping(program, number, step, mapping):
            raise ValueError(f"the plan maps {program.describe(number)} in a way that the step does not allow")
    model = cost_model(program, schedule.topology, to_client)
    costs = _evaluate_with_overlap(model, schedule)
    if not all(math.isfinite(cost.seconds) for cost in costs):
        raise ValueError("the plan has a step reuse tiles that the earlier step does not gather")
    if not fits(costs, schedule.memory):
        raise out_of_memory_error(model, schedule.topology, schedule.memory, schedule.mappings)
    recosted = replace(
        schedule,
        costs=costs,
        resident_bytes=round(model.resident_bytes),
        prefetch_bytes=model.prefetch_bytes,
        fetched_bytes=model.fetched_bytes,
        fetched_share=model.fetched_share,
    )
    if costs == schedule.costs:
        return recosted
    bound = quick_lower_bound(model, Request(schedule.topology, schedule.memory))
    return replace(recosted, gap=gap_of(recosted.seconds + recosted.hidden_seconds, bound), is_proved_by_z3=False)


def _evaluate_with_overlap(model: CostModel, schedule: Schedule) -> tuple[StepCost, ...]:
    """Return the costs of the Schedule's mappings. A step that overlapped does so again, if it still has room."""
    overlapped = schedule.overlapped_steps
    costs = model.evaluate(schedule.mappings, overlapped)
    host = schedule.topology.host
    too_large = {
        step
        for step in overlapped
        if costs[step].peak_bytes > schedule.memory or (host and costs[step].host_bytes > host.memory)
    }
    return model.evaluate(schedule.mappings, overlapped - too_large) if too_large else costs


def is_valid_mapping(program: Program, number: int, step: Step, mapping: StepMapping) -> bool:
    """Return whether the step allows the mapping's factors, its rounds and its reuses."""
    grids = Grids.of(step.op, mapping)
    if not is_allowed(grids) or (grids.cuts > grids.units.clip(1)).any():
        return False
    looped = {index for index, count in enumerate(mapping.rounds) if count > 1}
    reusing = {Use(number, read) for read, reuses in enumerate(mapping.reuses) if reuses}
    return looped <= set(loopable_indices(program, step)) and reusing <= program.reuse_sources.keys()


def validate_streaming(program: Program, schedule: Schedule, request: Request) -> Program:
    """Return `schedule.rewrite(program)`, or raise if the Schedule was made for other tensors."""
    if schedule.chains and not can_slice(program, schedule.chains):
        raise ValueError("the plan was made for other tensors: their steps cannot run as its chains")
    traced = program
    program = slice_steps(traced, schedule.chains)
    if schedule.order and not can_reorder(program, schedule.order):
        raise ValueError("the plan was made for other tensors: their steps cannot run in its order")
    outputs = outputs_of(program)
    for stored in schedule.stored:
        tensor = stored.tensor
        is_result = bool(outputs) and tensor in (*outputs, *program.results)
        is_copy_of_output = is_result and tensor not in outputs
        exists = 0 <= tensor < len(program.tensors)
        if not exists or not (can_stream(program, tensor) or is_copy_of_output):
            raise ValueError("the plan was made for other tensors: it streams one that is not in storage here")
        variable = program.tensors[tensor]
        is_written = variable.origin is Origin.COMPUTED
        has_chunks = stored.chunks is not None
        if is_written != has_chunks or not _can_chunk(variable.shape, stored.chunks):
            raise ValueError(f"the plan was made for other tensors: its chunks do not suit {variable}")
        if is_written and not is_result and not request.may_spill:
            raise ValueError("the plan passes an intermediate result through storage, so it needs daskmap.scratch")
    streamed = keep_in_storage(reorder(program, schedule.order), schedule.stored)
    if outputs and any(streamed.tensors[result].origin is not Origin.STORED for result in streamed.results):
        raise ValueError("the plan goes into a path, but stores no result")
    if not all(0 <= step < len(streamed.steps) and can_replicate(streamed, step) for step in schedule.replicated):
        raise ValueError("the plan was made for other tensors: it replicates a step that is not in a loop here")
    if not all(_can_take_boxes(streamed, each) for each in schedule.following):
        raise ValueError("the plan was made for other tensors: a step cannot take the boxes that it lists")
    return schedule.rewrite(traced)


def _can_take_boxes(program: Program, following: FollowingStep) -> bool:
    if following.step >= len(program.steps) or not can_follow(program, following.step):
        return False
    op = program.steps[following.step].op
    cuts = following.boxes.cuts
    has_same_extents = op.extents == tuple(points[-1] for points in cuts)
    return has_same_extents and all(len(points) - 1 <= op.most_parts(index) for index, points in enumerate(cuts))


def _can_chunk(shape: Shape, chunks: Shape | None) -> bool:
    return chunks is None or (len(chunks) == len(shape) and min(chunks, default=1) >= 1)
