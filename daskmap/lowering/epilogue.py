"""Moves a step's formula into the task of the product before it, if that task makes just the tile that it needs.

The cost model does not count on this saving.
"""

from collections.abc import Mapping
from dataclasses import replace

from daskmap.lowering.graph import Compute, Epilogue, Task, TaskId
from daskmap.lowering.writer import Recipe
from daskmap.program.box import Box, shape_of
from daskmap.program.op import DType, Primitive
from daskmap.program.program import Program
from daskmap.topology import Device

_SMALL_BYTES = 1 << 15
_SMALL_DIVISOR = 64
"""A reduction's result is small if it has at most `_SMALL_BYTES`, or the product's bytes divided by this."""


def product_read(program: Program, number: int) -> int | None:
    """Return which of the step's operands is the product before it, if the step could be its epilogue.

    The plan's memory for the product does not cover a second tile. So the step's result must take the product's
    place, or be a reduction that is small beside it.
    """
    if not 0 < number < len(program.steps):
        return None
    before, step = program.steps[number - 1 : number + 1]
    if before.op.primitive is not Primitive.CONTRACTION or len(before.inputs) != 2:
        return None
    if step.op.primitive not in (Primitive.ELEMENTWISE, Primitive.REDUCTION):
        return None
    (tensor,) = before.outputs
    uses = program.uses[tensor]
    product = program.tensors[tensor]
    is_only_reader = len(uses) == 1 and uses[0].step == number and tensor not in program.results
    if not is_only_reader or product.size != step.op.points:
        return None
    result = program.tensors[step.outputs[0]]
    is_small = result.nbytes <= max(product.nbytes // _SMALL_DIVISOR, _SMALL_BYTES)
    fits = is_small if step.op.primitive is Primitive.REDUCTION else result.dtype == product.dtype
    return uses[0].read if fits else None


def attach(
    program: Program, number: int, tasks: list[Task], boxes: Mapping[Device, Box], operands: dict[Device, list[Recipe]]
) -> dict[Device, TaskId]:
    """Give the step to the product's task on each device where that can be done, and return those tasks."""
    read = product_read(program, number)
    if read is None:
        return {}
    if not all(_is_made_there(tasks, operands[device][read], device) for device in boxes):
        return {}
    dtypes = program.steps[number].op.partial_dtypes
    attached = {}
    for device, box in boxes.items():
        task = _attach_one(tasks, read, box, operands[device], dtypes)
        if task is not None:
            attached[device] = task
    return attached


def _is_made_there(tasks: list[Task], recipe: Recipe, device: Device) -> bool:
    """Return whether the operand is all that one of the device's kernels gave."""
    if len(recipe.fills) != 1:
        return False
    task = tasks[recipe.fills[0].refs[0].task]
    if not isinstance(task.work, Compute) or task.device != device:
        return False
    return shape_of(task.work.box)[: len(recipe.shape)] == recipe.shape


def _attach_one(
    tasks: list[Task], read: int, box: Box, operands: list[Recipe], dtypes: tuple[DType, ...]
) -> TaskId | None:
    """Add the formula to one product's task, and return that task.

    Return None if another operand is not on the device by the time the product runs, or would have to be joined.
    """
    number = operands[read].fills[0].refs[0].task
    product = tasks[number]
    assert isinstance(product.work, Compute)
    refs = (ref for recipe in operands for fill in recipe.fills for ref in fill.refs)
    others = dict.fromkeys(ref.task for ref in refs if ref.task != number)
    if any(len(recipe.fills) > 1 for recipe in operands):
        return None
    if any(other > number or tasks[other].device != product.device for other in others):
        return None
    inputs = product.inputs + tuple(other for other in others if other not in product.inputs)
    positions = {task: position for position, task in enumerate((*inputs, number))}
    formula = Compute(box, tuple(recipe.assembly(positions) for recipe in operands), dtypes)
    epilogue = Epilogue(formula, read, product_inputs=len(product.inputs))
    tasks[number] = replace(product, inputs=inputs, work=replace(product.work, epilogue=epilogue))
    return number
