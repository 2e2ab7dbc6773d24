"""Which chains can stream: those that a device can work through a few chunks at a time."""

import math

from daskmap.mapping.request import Request
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId, Use
from daskmap.transforms.slicing.dataflow import Dataflow
from daskmap.transforms.streaming import outputs_of

_HELD_FRACTION = 1 / 2
"""A tensor that takes more of all the devices' memory is taken to stream."""
_ROUND_FRACTION = 1 / 2
"""The boxes of one round may take this much of a device's budget."""


class Streams:
    """The files that are too large to hold, and the large tensors that follow from them, each with its chunks."""

    def __init__(self, program: Program, request: Request) -> None:
        self._most_round_bytes = _ROUND_FRACTION * request.memory
        most_held_bytes = _HELD_FRACTION * request.memory * request.topology.devices
        large = {tensor for tensor, variable in enumerate(program.tensors) if variable.nbytes > most_held_bytes}
        self.chunks: dict[TensorId, Shape] = {}
        for tensor, variable in enumerate(program.tensors):
            if variable.storage and variable.storage.is_file:
                self.chunks[tensor] = variable.storage.chunks
        self.files = [tensor for tensor in self.chunks if program.tensors[tensor].nbytes > self._most_round_bytes]
        """The inputs that are worth reading no more often than need be."""
        for number in range(len(program.steps)):
            self._inherit_chunks(program, number)
        self.chunks |= {tensor: each for tensor, each in zip(outputs_of(program), request.chunks, strict=False) if each}
        self.chunks = {tensor: each for tensor, each in self.chunks.items() if tensor in large}

    def _inherit_chunks(self, program: Program, number: int) -> None:
        """Give a step's results the longest chunks that it reads along each axis."""
        step = program.steps[number]
        lengths: dict[int | None, int] = {}
        for read, tensor in enumerate(step.inputs):
            if tensor in self.chunks:
                for index, length in zip(
                    program.window_axes(Use(number, read)) or (), self.chunks[tensor], strict=False
                ):
                    lengths[index] = max(lengths.get(index, 1), length)
        if lengths:
            for tensor, write in zip(step.outputs, step.op.writes, strict=True):
                self.chunks[tensor] = tuple(1 if index is None else lengths.get(index, 1) for index in write.axes)

    def hinders(self, flow: Dataflow) -> bool:
        """Return whether a chain would keep a tensor from streaming.

        Only a step with one result can write it to storage. And a chain that needs all of an axis needs a whole row
        of chunks at once, or else reads each of them many times.
        """
        outer = (each for number, each in enumerate(flow.tensors) if each.maker is None or number in flow.results)
        streamed = {each.tensor: each for each in outer if each.tensor in self.chunks}.values()
        if len(flow.results) > 1 and any(each.maker is not None for each in streamed):
            return True
        chunk_bytes = row_bytes = 0
        for each in streamed:
            chunks = tuple(map(min, self.chunks[each.tensor], each.shape))
            axes = zip(each.indices, chunks, each.shape, strict=True)
            row = (length if index in flow.shares else extent for index, length, extent in axes)
            chunk_bytes += math.prod(chunks) * each.dtype.itemsize
            row_bytes += math.prod(row) * each.dtype.itemsize
        return row_bytes > max(chunk_bytes, self._most_round_bytes)
