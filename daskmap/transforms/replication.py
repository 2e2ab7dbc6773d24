"""Has several devices each do all of a loop's small steps, which is faster than sending their results around.

A step is small if its tensors take less time to send than one message. Even with `spread=True`, such steps may take one
device if others are cut.
"""

from collections.abc import Collection
from dataclasses import replace

from daskmap.program.op import Index, Op, Primitive, Role
from daskmap.program.program import Program, Step
from daskmap.program.values import Origin
from daskmap.topology import Topology


def can_replicate(program: Program, number: int) -> bool:
    """Return whether the step belongs to a loop, and may run whole on each of several devices.

    A user's function may not, since it could give each device another answer.
    """
    step = program.steps[number]
    op = step.op
    is_looped = bool(program.loops_around[number]) or op.primitive is Primitive.STATE
    streams = any(program.tensors[tensor].origin is Origin.STORED for tensor in step.tensors)
    is_special = op.items is not None or op.time is not None or op.function is not None
    return is_looped and bool(op.writes) and not (streams or is_special)


def small_steps(program: Program, topology: Topology) -> tuple[int, ...]:
    """Return the steps of loops whose work, and the transfer of any one of whose tensors, take less than a message."""
    if topology.devices == 1:
        return ()
    rates = topology.rates
    bandwidth = min(rates.memory_bandwidth, rates.intra_node_bandwidth, rates.inter_node_bandwidth)

    def is_small(step: Step) -> bool:
        largest_bytes = max(program.tensors[tensor].nbytes for tensor in step.tensors)
        return max(largest_bytes / bandwidth, step.op.total_flops / rates.flop_rate) < rates.latency

    return tuple(n for n, step in enumerate(program.steps) if can_replicate(program, n) and is_small(step))


def replicate(program: Program, numbers: Collection[int], devices: int) -> Program:
    """Return the program in which these steps are not cut, and the mapper chooses how many devices repeat each."""
    if not numbers:
        return program
    steps = list(program.steps)
    for number in set(numbers):
        steps[number] = replace(steps[number], op=_with_copies(steps[number].op, devices))
    return replace(program, steps=tuple(steps))


def _with_copies(op: Op, devices: int) -> Op:
    whole = (replace(index, role=Role.WHOLE) for index in op.indices)
    return replace(op, indices=(*whole, Index("copies", devices, Role.COPIES)), combine=None)
