"""Compiles a program whose results come back as its inputs, so that every later run can use the same Executable.

In `t = f(t)`, the calls from the third on run one plan. A state whose tensors swap places or are views may take a call
or two longer, and `f(t) = t.T` alternates between its two traces.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from daskmap.compiler.compile import Computation
from daskmap.compiler.executable import Compiled, CompiledPlan
from daskmap.errors import DoesNotFit
from daskmap.mapping.layouts import mapping_for_copy, sharding_of
from daskmap.mapping.schedule import StepMapping
from daskmap.program.layout import Layout
from daskmap.program.op import copy_op
from daskmap.program.values import Source, Value, result


class Feedback(NamedTuple):
    """Says of an input that an earlier run of the program made it."""

    position: int
    """Which of that run's results it is."""
    plan: CompiledPlan
    """The plan of that run."""
    is_from_first_run: bool
    """Whether nothing was fed back into that run."""


def layout_key(layout: Layout | None) -> Hashable:
    """Return what an Executable needs of an input's layout. Its `order` is only a hint to the mapper."""
    return (layout.cuts, layout.holders) if layout else None


def compile_with_feedback(
    computation: Computation, feedback: Mapping[Source, Feedback], compile_one: Callable[[Computation], Compiled]
) -> Compiled:
    """Compile so that the layouts of the inputs that are fed back stop changing, at the latest after this run.

    Mostly the best plans do that by themselves. Otherwise each result is moved to where its input lies now.
    """
    best = compile_one(computation)
    with contextlib.suppress(DoesNotFit):
        following = _next_layouts(computation, feedback, best)
        if _lie_alike(following, computation.layouts):
            return best
        # Other inputs may change their layouts too, so looking ahead can be wrong. It gets only one chance.
        if all(each.is_from_first_run for each in feedback.values()):
            next_best = compile_one(replace(computation, layouts=following))
            if _lie_alike(_next_layouts(computation, feedback, next_best), following):
                return best
        return compile_one(_pin_results(computation, feedback))
    return best


def _lie_alike(first: Mapping[Source, Layout], second: Mapping[Source, Layout]) -> bool:
    return all(layout_key(layout) == layout_key(second[source]) for source, layout in first.items())


def _next_layouts(
    computation: Computation, feedback: Mapping[Source, Feedback], compiled: Compiled
) -> dict[Source, Layout]:
    """Return the layouts that the inputs will have in the run after this one."""
    results = compiled.executable.plan.graph.results
    return {**computation.layouts, **{source: results[each.position].layout for source, each in feedback.items()}}


def _pin_results(computation: Computation, feedback: Mapping[Source, Feedback]) -> Computation:
    """Return a computation that copies each result that is fed back, to where the earlier run left it."""
    values = list(computation.values)
    pins: list[tuple[Value, StepMapping]] = []
    for position, plan, _ in feedback.values():
        program = plan.streamed_program
        tensor = program.results[position]
        if program.tensors[tensor].layout:  # It lies as a resident input does, or where it follows one.
            continue
        step, axes = program.layout_steps[tensor]
        op = program.steps[step].op
        sharding = sharding_of(program, tensor, plan.request.topology)
        copy = copy_op(op.extents, axes, values[position].dtype, op.items)
        values[position] = result(copy, values[position]).value
        pins.append((values[position], mapping_for_copy(op, plan.schedule.mappings[step], sharding)))
    return replace(computation, values=values, pins=pins)
