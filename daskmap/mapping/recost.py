"""Applies a stored Schedule to a program, if it was made for one like it."""

import math
from dataclasses import replace

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.out_of_memory import out_of_memory_error
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule, fits
from daskmap.mapping.solve.strategies import floor_of, gap_of
from daskmap.mapping.space.candidates import is_allowed
from daskmap.mapping.space.grids import Grids
from daskmap.mapping.space.rounds import loopable
from daskmap.program.box import Shape
from daskmap.program.program import Program, Use
from daskmap.program.values import Origin
from daskmap.transforms.streaming import can_stream, keep_in_storage, output_of


def validate_and_recost(program: Program, schedule: Schedule, to_client: bool) -> Schedule:
    """The same decisions for a program of the same steps, whose inputs may lie elsewhere."""
    for number, (step, mapping) in enumerate(zip(program.steps, schedule.mappings, strict=True)):
        reused = {Use(number, read) for read, reuses in enumerate(mapping.reuses) if reuses}
        grids, looped = Grids.of(step.op, mapping), {index for index, count in enumerate(mapping.rounds) if count > 1}
        is_sound = is_allowed(grids) and (grids.cuts <= grids.units.clip(1)).all()
        if not (is_sound and looped <= set(loopable(program, step)) and reused <= program.reuse_sources.keys()):
            raise ValueError(f"the plan maps {program.describe(number)} in a way that the step does not allow")
    model = CostModel(program, schedule.topology, to_client)
    costs = model.evaluate(schedule.mappings)
    if not all(math.isfinite(cost.seconds) for cost in costs):
        raise ValueError("the plan has a step reuse tiles that the earlier step does not gather")
    if not fits(costs, schedule.memory):
        raise out_of_memory_error(model, schedule.memory, schedule.mappings)
    restated = replace(schedule, costs=costs, resident_bytes=round(model.resident_bytes))
    restated = replace(
        restated,
        prefetch_bytes=model.prefetch_bytes,
        fetched_bytes=model.fetched_bytes,
        fetched_share=model.fetched_share,
    )
    if costs == schedule.costs:
        return restated
    return replace(restated, gap=gap_of(restated.seconds, floor_of(model, Request(schedule.topology, schedule.memory))))


def validate_streaming(program: Program, schedule: Schedule, request: Request) -> Program:
    """`keep_in_storage`, for a Schedule that may have been made for some other program."""
    output = output_of(program)
    for each in schedule.stored:
        variable = program.tensors[each.tensor] if 0 <= each.tensor < len(program.tensors) else None
        is_result = output is not None and each.tensor in (output, *program.results)
        if variable is None or not (can_stream(program, each.tensor) or (is_result and each.tensor != output)):
            raise ValueError("the plan was made for other tensors: it streams one that is not in storage here")
        is_written = variable.origin is Origin.COMPUTED
        if is_written != (each.chunks is not None) or not _can_cut(each.chunks, variable.shape):
            raise ValueError(f"the plan was made for other tensors: its chunks do not suit {variable}")
        if is_written and not is_result and not request.may_spill:
            raise ValueError("the plan passes an intermediate result through storage, so it needs daskmap.scratch")
    steps = keep_in_storage(program, schedule.stored)
    if output is not None and steps.tensors[steps.results[0]].origin is not Origin.STORED:
        raise ValueError("the plan goes into a path, but stores no result")
    return steps


def _can_cut(chunks: Shape | None, shape: Shape) -> bool:
    return chunks is None or (len(chunks) == len(shape) and min(chunks, default=1) >= 1)
