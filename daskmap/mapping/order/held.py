"""What a program holds at each step, on all devices together and before any step is mapped."""

from daskmap.mapping.cost.holding import is_made_in_the_run, lifetime_of
from daskmap.mapping.space.grids import Floats
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId


def held_tensors(program: Program) -> list[TensorId]:
    """Return the tensors that the run makes or loads."""
    return [tensor for tensor in program.layout_steps if is_made_in_the_run(program, tensor)]


def bytes_by_step(program: Program) -> Floats:
    held = ((lifetime_of(program, tensor), program.tensors[tensor].nbytes) for tensor in held_tensors(program))
    return totals_by_step(held, len(program.steps))


def unavoidable_bytes(program: Program) -> int:
    """Return a lower bound on the peak of any order: the most that one step, or the results, hold."""
    held = set(held_tensors(program))
    groups = [program.results, *(step.tensors for step in program.steps)]
    return max(sum(program.tensors[tensor].nbytes for tensor in held.intersection(group)) for group in groups)
