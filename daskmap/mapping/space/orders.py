"""What a step's neighbours imply for its indices: in which order they number the devices, and how long a cut lasts."""

from collections.abc import Mapping

from daskmap.program.access import Axes, axes_with
from daskmap.program.program import Program, Step, TensorId, Use
from daskmap.program.values import Origin


def index_orders(program: Program) -> list[tuple[int, ...]]:
    """Return, for each step, an order of its indices that numbers devices as its largest laid-out operand does.

    Equal factors then mean equal tiles on equal devices, without searching over orders too.
    """
    axis_orders: dict[TensorId, Axes] = {}
    for tensor, variable in enumerate(program.tensors):
        if variable.layout and variable.layout.order is not None:
            axis_orders[tensor] = variable.layout.order
    orders = []
    for number, step in enumerate(program.steps):
        order = _inherit_order(program, step, axis_orders)
        orders.append(order)
        for read, tensor in enumerate(step.inputs):
            if tensor not in axis_orders:
                axes = program.plain_axes(Use(number, read))
                if axes is not None:
                    axis_orders[tensor] = axes_with(order, axes)
        for tensor, write in zip(step.outputs, step.op.writes, strict=True):
            axis_orders[tensor] = axes_with(order, write.axes)
        for tensor in step.tensors:
            if program.tensors[tensor].origin is Origin.STORED:
                axis_orders.pop(tensor, None)
    return orders


def _inherit_order(program: Program, step: Step, axis_orders: Mapping[TensorId, Axes]) -> tuple[int, ...]:
    """Return the step's indices in the order of its largest operand among those whose order is known."""
    indices = range(len(step.op.indices))
    reads = [read for read, tensor in enumerate(step.inputs) if tensor in axis_orders]
    if not reads:
        return tuple(indices)
    largest = max(reads, key=lambda read: program.tensors[step.inputs[read]].size)
    access = step.op.reads[largest]
    indices_along = {axes.start: span.indices for span, axes in zip(access.spans, access.axes, strict=True)}
    others = [index for index in indices if index not in access.indices]
    order: list[int] = []
    for axis in axis_orders[step.inputs[largest]]:
        order += others if axis is None else indices_along.get(axis, ())
    return tuple(dict.fromkeys([*order, *access.indices, *others]))


def index_lifetimes(program: Program) -> list[tuple[int, ...]]:
    """Rank the indices of each step by how many later steps keep them. A cut along one can last that long."""
    lifetimes = [[0] * len(step.op.indices) for step in program.steps]
    for number, step in reversed(list(enumerate(program.steps))):
        of_step = lifetimes[number]
        for tensor, write in zip(step.outputs, step.op.writes, strict=True):
            for use in program.uses[tensor]:
                later_axes: Axes = program.plain_axes(use) or ()
                for index, later_index in zip(write.axes, later_axes, strict=False):
                    if index is not None and later_index is not None:
                        of_step[index] = max(of_step[index], 1 + lifetimes[use.step][later_index])
    # Only their ranks matter, and steps of one shape should share their candidates.
    return [_ranks(of_step) for of_step in lifetimes]


def _ranks(values: list[int]) -> tuple[int, ...]:
    distinct = sorted(set(values))
    return tuple(distinct.index(value) for value in values)
