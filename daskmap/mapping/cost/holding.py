"""During which steps the devices hold a tensor's own tiles."""

from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin


def is_made_in_the_run(program: Program, tensor: TensorId) -> bool:
    """Return whether the run makes or loads the tensor. Any other is there from its start."""
    return program.tensors[tensor].origin in (Origin.COMPUTED, Origin.WORKERS)


def is_held_to_the_end(program: Program, tensor: TensorId) -> bool:
    """Return whether the tensor stays on the devices after its last reader."""
    return program.tensors[tensor].origin in (Origin.SYMBOL, Origin.COPIES) or tensor in program.results


def lifetime_of(program: Program, tensor: TensorId) -> range:
    """Return the steps during which the devices hold a tensor that some step lays out, if no loop keeps it longer."""
    layout_step, _ = program.layout_steps[tensor]
    first = layout_step if is_made_in_the_run(program, tensor) else 0
    if is_held_to_the_end(program, tensor):
        return range(first, len(program.steps))
    uses = program.uses[tensor]
    last = uses[-1].step if uses else layout_step
    return range(first, last + 1)
