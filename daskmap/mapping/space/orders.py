"""What a step's neighbours say of its indices: in which order they number the devices, and how long a cut lasts."""

from daskmap.program.access import Axes, axes_with
from daskmap.program.program import Program, Use
from daskmap.program.values import Origin


def index_orders(program: Program) -> list[tuple[int, ...]]:
    """For each step, an order that numbers devices as its largest laid-out operand does.

    Equal factors then mean equal tiles on equal devices, without searching over orders too.
    """
    known = {t: v.layout.order for t, v in enumerate(program.tensors) if v.layout and v.layout.order is not None}
    orders = []
    for number, step in enumerate(program.steps):
        order: list[int] = []
        fresh = list(range(len(step.op.indices)))
        if reads := [read for read, tensor in enumerate(step.inputs) if tensor in known]:
            read = max(reads, key=lambda read: program.tensors[step.inputs[read]].size)
            access = step.op.reads[read]
            along = {axes.start: span.indices for span, axes in zip(access.spans, access.axes, strict=True)}
            fresh = [index for index in fresh if index not in access.indices]
            for axis in known[step.inputs[read]]:
                order += fresh if axis is None else along.get(axis, ())
            order += access.indices
        orders.append(tuple(dict.fromkeys(order + fresh)))
        for read, tensor in enumerate(step.inputs):
            if tensor not in known and (axes := program.plain_axes(Use(number, read))) is not None:
                known[tensor] = axes_with(orders[-1], axes)
        for tensor, write in zip(step.outputs, step.op.writes, strict=True):
            known[tensor] = axes_with(orders[-1], write.axes)
        for tensor in step.tensors:
            if program.tensors[tensor].origin is Origin.STORED:
                known.pop(tensor, None)
    return orders


def index_lives(program: Program) -> list[tuple[int, ...]]:
    """For each index of each step, how many later steps keep it. A cut along it can last that long."""
    lives = [[0] * len(step.op.indices) for step in program.steps]
    for number, step in reversed(list(enumerate(program.steps))):
        for tensor, write in zip(step.outputs, step.op.writes, strict=True):
            for use in program.uses[tensor]:
                later: Axes = program.plain_axes(use) or ()
                for index, same in zip(write.axes, later, strict=False):
                    if index is not None and same is not None:
                        lives[number][index] = max(lives[number][index], 1 + lives[use.step][same])
    # Only their ranks matter, and steps of one shape should share their candidates.
    return [tuple(sorted(set(each)).index(life) for life in each) for each in lives]
