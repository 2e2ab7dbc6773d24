"""Binds a stored plan to the tensors that it is given."""

from dataclasses import replace
from typing import TYPE_CHECKING

from daskmap.api.options import Setting
from daskmap.api.planning import Job, Solution, build
from daskmap.mapping.restating import restate, streamed_as
from daskmap.program.program import Program
from daskmap.program.streaming import streamed

if TYPE_CHECKING:
    from daskmap.report.stored import StoredPlan


def restored(stored: "StoredPlan", job: Job, setting: Setting) -> tuple[Program, Solution]:
    """The stored decisions, applied to these tensors and costed for where they are now."""
    job = replace(job, fuses=stored.is_fused)
    choices = build(job, setting).choices
    ways = dict(zip(choices, stored.ways, strict=False))
    if len(choices) != len(stored.ways) or any(way and not 0 < way < len(c.ways) for c, way in ways.items()):
        raise ValueError("the plan was made for other tensors: their einsums of three or more operands differ")
    program, schedule = build(job, setting, ways).program, stored.plan.schedule
    steps = streamed_as(program, schedule, setting.request).steps
    theirs = [(step.label, step.extents, len(step.inputs)) for step in stored.plan.steps]
    ours = [(step.op.label, step.op.extents, len(step.inputs)) for step in steps]
    for number, (planned, given) in enumerate(zip([*theirs, None], [*ours, None], strict=False), 1):
        if planned != given:
            a, b = (f"{each[0]} over {each[1]}" if each else "missing" for each in (planned, given))
            raise ValueError(f"the plan was made for other tensors: its step {number} is {a}, and theirs is {b}")
    schedule = restate(streamed(program, schedule.stored), schedule, setting.request.to_client)
    return program, Solution(program.structure(), stored.ways, setting.request, schedule, stored.is_fused)
