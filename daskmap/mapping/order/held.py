"""What a program holds at each step, on all devices together and before any step is mapped."""

from daskmap.mapping.space.grids import Floats
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin


def held_tensors(program: Program) -> list[TensorId]:
    """Return the tensors that the run makes or loads. The others are there from its start."""
    origins = (Origin.COMPUTED, Origin.WORKERS)
    return [tensor for tensor in program.layout_steps if program.tensors[tensor].origin in origins]


def lifetime_of(program: Program, tensor: TensorId) -> range:
    first, _ = program.layout_steps[tensor]
    last = max((use.step for use in program.uses[tensor]), default=first)
    return range(first, len(program.steps) if tensor in program.results else last + 1)


def bytes_by_step(program: Program) -> Floats:
    held = ((lifetime_of(program, tensor), program.tensors[tensor].nbytes) for tensor in held_tensors(program))
    return totals_by_step(held, len(program.steps))


def unavoidable_bytes(program: Program) -> int:
    """Return a lower bound on the peak of any order: the most that one step, or the results, hold."""
    held = set(held_tensors(program))
    groups = [program.results, *(step.tensors for step in program.steps)]
    return max(sum(program.tensors[tensor].nbytes for tensor in held.intersection(group)) for group in groups)
