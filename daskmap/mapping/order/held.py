"""What a program holds at each step, on all devices together and before any step is mapped."""

from daskmap.mapping.space.grids import Floats
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin


def is_made_in_the_run(program: Program, tensor: TensorId) -> bool:
    """Return whether the run makes or loads the tensor. Any other is there from its start."""
    return program.tensors[tensor].origin in (Origin.COMPUTED, Origin.WORKERS)


def is_held_to_the_end(program: Program, tensor: TensorId) -> bool:
    """Return whether the tensor stays on the devices after its last reader."""
    return program.tensors[tensor].origin in (Origin.SYMBOL, Origin.COPIES) or tensor in program.results


def held_tensors(program: Program) -> list[TensorId]:
    """Return the tensors that the run makes or loads."""
    return [tensor for tensor in program.layout_steps if is_made_in_the_run(program, tensor)]


def lifetime_of(program: Program, tensor: TensorId) -> range:
    """Return the steps during which the devices hold a tensor that some step lays out, if no loop keeps it longer."""
    layout_step, _ = program.layout_steps[tensor]
    first = layout_step if is_made_in_the_run(program, tensor) else 0
    if is_held_to_the_end(program, tensor):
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
