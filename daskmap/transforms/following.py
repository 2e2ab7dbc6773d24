"""Rewrites a Program so that some steps work on their operands' tiles where those lie: the owner-computes rule.

A grid gives each device one box, of an even size. The chunks of a dask.array are uneven, and a worker may have any
number of them. A step that *follows* them has a list of boxes instead, each with the device that computes it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from daskmap.program.access import Axes, project
from daskmap.program.box import Box
from daskmap.program.layout import Layout
from daskmap.program.op import Op, Role
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Device

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class FollowingStep:
    """A step that follows tiles."""

    step: int
    boxes: Layout
    """A layout of its index space: each tile is a box, and its one holder is the device that computes it."""


class OperandPart(NamedTuple):
    """A box of an operand, which is gathered once for all the boxes of a step that read it."""

    tensor: TensorId
    box: Box
    read: int | None
    """None if the tensor's layout is settled. All the step's reads of it then share their parts."""


def can_follow(program: Program, number: int) -> bool:
    """Return whether the step may take any list of boxes. It must read whole tensors that the devices hold."""
    step = program.steps[number]
    op = step.op
    spans = [span for access in op.reads for span in access.spans]
    other_spans = [span for span in spans if not span.is_identity]
    takes_any_box = all(span.allows_following for span in other_spans) if other_spans else program.is_plain(number)
    if not takes_any_box or program.loops_around[number]:
        return False
    streams = any(program.tensors[tensor].origin is Origin.STORED for tensor in step.tensors)
    parallel = parallel_indices(op)
    makes_copies = any(index not in write.axes for write in op.writes for index in parallel)
    return not (streams or makes_copies)


def parallel_indices(op: Op) -> tuple[int, ...]:
    return tuple(number for number, index in enumerate(op.indices) if index.role is Role.PARALLEL)


def follow(program: Program, following: Sequence[FollowingStep]) -> Program:
    """Return the program in which these steps have their boxes, and their results the layouts that those give."""
    if not following:
        return program
    steps = list(program.steps)
    tensors = list(program.tensors)
    for each in following:
        step = steps[each.step] = replace(steps[each.step], boxes=each.boxes)
        for tensor, write in zip(step.outputs, step.op.writes, strict=True):
            tensors[tensor] = replace(tensors[tensor], layout=result_layout(step.op, each.boxes, write.axes))
    return replace(program, tensors=tuple(tensors), steps=tuple(steps))


def result_layout(op: Op, boxes: Layout, axes: Axes) -> Layout:
    """Return the layout of a result with these axes. Each tile stays on one of the devices that work on it."""
    parallel = parallel_indices(op)
    keys = [project(box, parallel) for box in boxes.tiles()]
    holders = choose_holders(group_devices(keys, devices_of(boxes)))
    by_tile = {project(box, axes): holders[key] for box, key in zip(boxes.tiles(), keys, strict=True)}
    layout = Layout(tuple((0, 1) if index is None else boxes.cuts[index] for index in axes), holders=())
    return replace(layout, holders=tuple((by_tile[tile],) for tile in layout.tiles()))


def devices_of(boxes: Layout) -> list[Device]:
    """Return the device that computes each box."""
    return [device for (device,) in boxes.holders]


def group_devices(keys: Sequence[Key], devices: Sequence[Device]) -> dict[Key, tuple[Device, ...]]:
    """Given a key and a device for each box, return the distinct devices that have each key."""
    groups: dict[Key, set[Device]] = {}
    for key, device in zip(keys, devices, strict=True):
        groups.setdefault(key, set()).add(device)
    return {key: tuple(sorted(group)) for key, group in groups.items()}


def choose_holders(contributors: dict[Key, tuple[Device, ...]]) -> dict[Key, Device]:
    """Return the device on which each tile is merged. Devices that share tiles take turns."""
    return {key: devices[turn % len(devices)] for turn, (key, devices) in enumerate(contributors.items())}


def operand_parts(program: Program, number: int, boxes: Sequence[Box]) -> list[list[OperandPart]]:
    """Return, for each of these boxes of a step, what each of its reads needs."""
    step = program.steps[number]
    reads = []
    for read, (tensor, access) in enumerate(zip(step.inputs, step.op.reads, strict=True)):
        reads.append((tensor, access, None if program.tensors[tensor].layout else read))
    return [[OperandPart(tensor, access.box_read(box), read) for tensor, access, read in reads] for box in boxes]


def readers_of(parts: Sequence[Sequence[Key]], devices: Sequence[Device]) -> dict[Key, tuple[Device, ...]]:
    """Given the `operand_parts` and the device of each box, return the devices that need each part."""
    readers = [device for device, of_box in zip(devices, parts, strict=True) for _ in of_box]
    return group_devices([part for of_box in parts for part in of_box], readers)
