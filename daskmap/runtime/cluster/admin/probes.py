"""Instruction lists that each do one kind of thing, so that a run of them measures its cost.

Each reads one resident tile on each device that starts something. The tile's task has that device's number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskmap.compiler.executable import DeviceCode, DeviceKernels, StepKernel
from daskmap.lowering.graph import Compute, Done, TaskGraph, TaskId
from daskmap.lowering.instructions import Drop, Instruction, InstructionList, Run, Send, Transfer, Wait
from daskmap.lowering.writer import GraphWriter, Recipe, Ref
from daskmap.program.box import Box, blocks, slices_of, whole
from daskmap.program.op import Array
from daskmap.topology import Device

Pair = tuple[Device, Device]
DTYPE = np.dtype("float64")


class Probe(NamedTuple):
    graph: TaskGraph
    code: dict[Device, DeviceCode]


def relay(pair: Pair, hops: int) -> Probe:
    """Send one element back and forth between two devices."""
    writer = _ProbeWriter([pair], elements=1)
    piece = pair[0]
    for hop in range(hops):
        source, target = pair if hop % 2 == 0 else pair[::-1]
        piece = writer.send(piece, source, target)
        writer.lists[target].append(Wait((piece,)))
    return writer.finish(starters=pair[:1])


def exchange(pairs: Sequence[Pair], nbytes: int, piece_bytes: int) -> Probe:
    """Send a tile from the first device of each pair to the second, all at once, in pieces of at most this size."""
    writer = _ProbeWriter(pairs, elements=nbytes // DTYPE.itemsize)
    boxes = list(blocks(writer.box, (piece_bytes // DTYPE.itemsize,)))
    pieces = [tuple(writer.send(source, source, target, box) for box in boxes) for source, target in pairs]
    for numbers, (_, target) in zip(pieces, pairs, strict=True):
        writer.lists[target].append(Wait(numbers))
    return writer.finish(starters=[source for source, _ in pairs])


def tiny_kernels(count: int) -> Probe:
    """Run so many kernels on one element, on the first device."""
    writer = _ProbeWriter([(0, 0)], elements=1)
    work = Compute(writer.box, (Recipe.of(writer.box, DTYPE, Ref(0)).assembly({}),), (DTYPE,))
    for _ in range(count):
        number = writer.graph.add("compute", 0, work, inputs=(0,))
        writer.lists[0] += [Run(number, writer.graph.tasks[number]), Drop((number,))]
    return writer.finish(starters=[0])


def _double(box: Box, tile: Array) -> Array:
    return tile + tile


class _ProbeWriter:
    def __init__(self, pairs: Sequence[Pair], elements: int) -> None:
        self.box = whole((elements,))
        self.graph = GraphWriter()
        self.lists: defaultdict[Device, list[Instruction]] = defaultdict(list)
        for device in range(max(map(max, pairs)) + 1):
            self.graph.add("resident", device, Done())

    def send(self, tile: TaskId, source: Device, target: Device, box: Box | None = None) -> TaskId:
        box = box or self.box
        piece = Recipe.of(box, DTYPE, Ref(tile, slices_of(box)))
        number = self.graph.assemble("send", source, piece, to=target).task
        transfer = Transfer(number, target, needs_credit=False, needs_receipt=False)
        self.lists[source].append(Send(transfer, self.graph.tasks[number]))
        return number

    def finish(self, starters: Sequence[Device]) -> Probe:
        tasks = tuple(self.graph.tasks)
        computes = (number for number, task in enumerate(tasks) if isinstance(task.work, Compute))
        kernels = dict.fromkeys(computes, (StepKernel(0, _double),))
        code = {}
        for device, instructions in self.lists.items():
            given = (device,) if device in starters else ()
            listed = InstructionList(tuple(instructions), given, (), frozenset(self.lists), ("calibration",))
            code[device] = DeviceCode(listed, DeviceKernels(kernels))
        return Probe(TaskGraph(tasks, results=(), stores=()), code)
