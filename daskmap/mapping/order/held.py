"""What a program holds at each step, on all devices together and before any step is mapped."""

from daskmap.mapping.space.grids import Floats
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin

_MADE_IN_THE_RUN = (Origin.COMPUTED, Origin.WORKERS)


def held_tensors(program: Program) -> list[TensorId]:
    """Return the tensors that the run makes or loads. The others are there from its start."""
    return [tensor for tensor in program.layout_steps if program.tensors[tensor].origin in _MADE_IN_THE_RUN]


def lifetime_of(program: Program, tensor: TensorId) -> range:
    """Return the steps during which the devices hold a tensor that some step lays out, if no loop keeps it longer."""
    origin = program.tensors[tensor].origin
    layout_step, _ = program.layout_steps[tensor]
    first = layout_step if origin in _MADE_IN_THE_RUN else 0
    if origin in (Origin.SYMBOL, Origin.COPIES) or tensor in program.results:
        return range(first, len(program.steps))
    uses = program.uses[tensor]
    last = uses[-1].step if uses else layout_step
    return range(first, last + 1)


def bytes_by_step(program: Program) -> Floats:
    held = ((lifetime_of(program, tensor), program.tensors[tensor].nbytes) for tensor in held_tensors(program))
    return totals_by_step(held, len(program.steps))


def unavoidable_bytes(program: Program) -> int:
    """Return a lower bound on the peak of any order: the most that one step, or the results, hold."""
    held = set(held_tensors(program))
    groups = [program.results, *(step.tensors for step in program.steps)]
    return max(sum(program.tensors[tensor].nbytes for tensor in held.intersection(group)) for group in groups)
