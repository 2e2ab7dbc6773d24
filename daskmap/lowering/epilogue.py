"""Moves a step's formula into the task of the contraction before it, if that task makes just the tile it needs."""

from dataclasses import replace

from daskmap.lowering.graph import Compute, Epilogue, Task, TaskId
from daskmap.lowering.writer import Recipe
from daskmap.program.box import Box, shape_of
from daskmap.program.op import DType, Kind
from daskmap.program.program import Program
from daskmap.topology import Device

_SMALL = 1 << 15
"""Bytes."""


def product_read(program: Program, number: int) -> int | None:
    """Which of the step's operands is the product, if the step could be its epilogue.

    The plan's memory for the contraction has no room for a second tile. So the result must take the product's
    place, or be a reduction that is small beside it.
    """
    if not 0 < number < len(program.steps):
        return None
    before, step = program.steps[number - 1 : number + 1]
    if (before.op.kind, step.op.kind) != (Kind.PRODUCT, Kind.FORMULA):
        return None
    (tensor,), result = before.outputs, program.tensors[step.outputs[0]]
    product, uses = program.tensors[tensor], program.uses[tensor]
    if tensor in program.results or len(uses) != 1 or uses[0].step != number or product.size != step.op.points:
        return None
    has_room = result.nbytes <= max(product.nbytes // 64, _SMALL) if step.op.combine else result.dtype == product.dtype
    return uses[0].read if has_room else None


def hosts(
    program: Program, number: int, tasks: list[Task], cells: dict[Device, Box], operands: dict[Device, list[Recipe]]
) -> dict[Device, TaskId]:
    """Gives the step to the product's task on each device where that can be, and says which tasks those are."""
    read, op = product_read(program, number), program.steps[number].op
    if read is None or not all(_is_made_there(tasks, operands[device][read], device) for device in cells):
        return {}
    dtype = op.partial_dtype(op.writes[0])
    found = {device: _absorb(tasks, read, cell, operands[device], dtype) for device, cell in cells.items()}
    return {device: host for device, host in found.items() if host is not None}


def _is_made_there(tasks: list[Task], recipe: Recipe, device: Device) -> bool:
    """Whether the operand is all that one of the device's kernels gave."""
    if len(recipe.fills) != 1:
        return False
    task, rank = tasks[recipe.fills[0].refs[0].task], len(recipe.shape)
    return isinstance(task.work, Compute) and task.device == device and shape_of(task.work.box)[:rank] == recipe.shape


def _absorb(tasks: list[Task], read: int, cell: Box, operands: list[Recipe], dtype: DType) -> TaskId | None:
    """None if another operand is not there by the time of the product, or would have to be joined."""
    host = operands[read].fills[0].refs[0].task
    others = {ref.task: None for recipe in operands for fill in recipe.fills for ref in fill.refs if ref.task != host}
    is_joined = any(len(recipe.fills) > 1 for recipe in operands)
    if is_joined or any(each > host or tasks[each].device != tasks[host].device for each in others):
        return None
    first, own = tasks[host].work, tasks[host].inputs
    assert isinstance(first, Compute)
    inputs = own + tuple(each for each in others if each not in own)
    arguments = {task: position for position, task in enumerate((*inputs, host))}
    work = Compute(cell, tuple(recipe.assembly(arguments) for recipe in operands), (dtype,), None)
    tasks[host] = replace(tasks[host], inputs=inputs, work=replace(first, epilogue=Epilogue(work, read, len(own))))
    return host
