"""Estimates the time and the memory of an algorithm from its steps, where mapping it would take too long.

Each step is cut as evenly as its indices allow, and every device receives the operands that all of them share.

A factorisation has an algorithm for each number of blocks. Those have too many steps to map as rivals, so only the one
with the best estimate is mapped.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.local import flop_rate_of
from daskmap.mapping.routes import FAN_OUT
from daskmap.program.access import Access
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.op import Op
from daskmap.program.program import Program, Step, TensorId
from daskmap.topology import Topology
from daskmap.transforms.streaming import can_stream

_PLANNING_SECONDS = 0.005
"""What a step costs to plan, over the square root of the number of devices. Plans are kept, so this is only half."""
_GATHER_COPIES = 2
"""An operand that lies on other devices is there in pieces, and once more when those are joined."""
_ROUNDS_MARGIN = 1.5
"""A step in rounds also needs room for chunks in flight, and its rounds are never quite the smallest."""


class Estimate(NamedTuple):
    """What an algorithm takes. Its bytes are those of one device, and leave out the resting tiles of its operands."""

    seconds: float
    steps: int
    least_bytes: float
    """Its smallest tasks, beside an even share of the intermediates that cannot stream."""
    bytes_without_storage: float


def planning_seconds(steps: int, topology: Topology) -> float:
    return steps * _PLANNING_SECONDS * math.sqrt(topology.devices)


def estimate(program: Program, topology: Topology, may_spill: bool) -> Estimate:
    """Return the estimate for a program that has just one algorithm."""
    steps = [(number, step) for number, step in enumerate(program.steps) if step.outputs]
    seconds = sum(_seconds(program, step, topology) * program.repeats(number) for number, step in steps)
    computed = [tensor for _, step in steps for tensor in step.outputs]
    intermediates = [tensor for tensor in computed if tensor not in program.results]
    held = [tensor for tensor in intermediates if not (may_spill and can_stream(program, tensor))]
    task_bytes = smallest_task_bytes(program, topology)
    return Estimate(
        seconds=seconds + planning_seconds(len(steps), topology),
        steps=len(steps),
        least_bytes=float((task_bytes + _live_bytes(program, held) / topology.devices).max()),
        bytes_without_storage=float((task_bytes + _live_bytes(program, computed) / topology.devices).max()),
    )


def smallest_task_bytes(program: Program, topology: Topology) -> np.ndarray:
    """Return the memory of each step's task, when all that can be cut is cut."""
    return np.array([_task_bytes(program, step, topology) if step.outputs else 0.0 for step in program.steps])


def _tile_bytes(program: Program, step: Step, parts: list[int]) -> list[float]:
    """Return the bytes of the largest tile of each read and each write, if the indices are cut into so many parts."""
    counts = np.array(parts, np.int64).reshape(-1, 1)
    lengths = np.ceil(np.array(step.op.extents, float).reshape(-1, 1) / counts)
    tensors = zip(step.op.accesses, step.tensors, strict=True)
    return [access.largest(lengths, counts).item() * program.tensors[each].dtype.itemsize for access, each in tensors]


def _most_parts(op: Op) -> list[int]:
    return list(map(op.most_parts, range(len(op.indices))))


def _seconds(program: Program, step: Step, topology: Topology) -> float:
    op = step.op
    rates = topology.rates
    devices = topology.devices
    sizes = _tile_bytes(program, step, [1] * len(op.indices))
    serial_seconds = op.total_flops / flop_rate_of(op, rates) + 2 * sum(sizes) / rates.memory_bandwidth
    if devices == 1:
        return serial_seconds
    bandwidth = rates.intra_node_bandwidth
    if len(topology.node_sizes) > 1:
        bandwidth = min(bandwidth, rates.inter_node_bandwidth)
    most_parts = _most_parts(op)
    tasks = math.prod(most_parts)
    alone_seconds = serial_seconds + sum(sizes[: len(op.reads)]) * (1 - 1 / devices) / bandwidth
    if tasks == 1:
        return alone_seconds + rates.latency

    def shared_bytes(index: int) -> float:
        return sum(size for size, access in zip(sizes, op.accesses, strict=True) if index not in access.indices)

    cut_indices = (index for index, parts in enumerate(most_parts) if parts >= min(devices, max(most_parts)))
    transfer_seconds = min(map(shared_bytes, cut_indices)) / bandwidth + 2 * rates.latency
    return min(serial_seconds * math.ceil(tasks / devices) / tasks + transfer_seconds, alone_seconds)


def _task_bytes(program: Program, step: Step, topology: Topology) -> float:
    op = step.op
    sizes = _tile_bytes(program, step, _most_parts(op))
    read_bytes = sum(size * _gather_copies(op, access, topology) for access, size in zip(op.reads, sizes, strict=False))
    elements = (size / program.tensors[tensor].dtype.itemsize for size, tensor in zip(sizes, step.tensors, strict=True))
    workspace_bytes = sum(count * nbytes for count, nbytes in zip(elements, op.workspace, strict=False))
    task_bytes = read_bytes + sum(sizes[len(op.reads) :]) + workspace_bytes
    return task_bytes * (_ROUNDS_MARGIN if math.prod(_most_parts(op)) > 1 else 1)


def _gather_copies(op: Op, access: Access, topology: Topology) -> int:
    """Return how many times a device holds a read's tile. One that all tasks share is copied for each send."""
    if topology.devices == 1:
        return 1
    most_parts = _most_parts(op)
    is_broadcast = math.prod(most_parts) > 1 and all(most_parts[index] == 1 for index in access.indices)
    return _GATHER_COPIES + is_broadcast * min(topology.devices - 1, 2 * FAN_OUT)


def _live_bytes(program: Program, tensors: Sequence[TensorId]) -> np.ndarray:
    """Return the bytes of these computed tensors that are live at each step."""
    amounts = []
    for tensor in tensors:
        made, _ = program.layout_steps[tensor]
        last_read = max((use.step for use in program.uses[tensor]), default=made)
        stop = len(program.steps) if tensor in program.results else last_read + 1
        # A step that cannot be cut has its results in its task.
        is_one_task = math.prod(_most_parts(program.steps[made].op)) == 1
        amounts.append((range(made + is_one_task, stop), program.tensors[tensor].nbytes))
    return totals_by_step(amounts, len(program.steps))
