"""The chunks of the tensors that a program writes to storage."""

import math

from daskmap.mapping.request import Request
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId
from daskmap.program.streaming import Stored, chunks_read, output_of
from daskmap.program.values import Origin

_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 20, 1 << 25


def with_chunks(program: Program, tensors: frozenset[TensorId], request: Request) -> tuple[Stored, ...]:
    stored = {t: Stored(t) for t in tensors if program.tensors[t].origin is not Origin.COMPUTED}
    output = output_of(program)
    written = sorted(tensors - stored.keys() - {output})
    for tensor in written:
        stored[tensor] = Stored(tensor, _chunks(program, tensor, request))
    if output is not None:
        is_direct = output in tensors and output not in stored
        tensor = output if is_direct else program.results[0]
        stored[tensor] = Stored(tensor, _chunks(program, output, request) if request.chunks is None else request.chunks)
    return tuple(stored[tensor] for tensor in sorted(stored))


def _chunks(program: Program, tensor: TensorId, request: Request) -> Shape:
    """As near to the chunks that it is made from as allows several for each device, and many in the budget."""
    variable = program.tensors[tensor]
    extents = [max(extent, 1) for extent in variable.shape]
    chunks = [c if c > 1 else e for c, e in zip(_inherited(program, tensor), extents, strict=True)]
    several = max(variable.nbytes / (4 * request.topology.devices), 0 if request.spread else _SMALLEST_CHUNK)
    most = min(_LARGEST_CHUNK, request.memory / 16, several) / variable.dtype.itemsize
    least = min(most / 2, _SMALLEST_CHUNK / variable.dtype.itemsize)
    while math.prod(chunks) < least and (short := [a for a, e in enumerate(extents) if chunks[a] < e]):
        axis = min(reversed(short), key=chunks.__getitem__)
        chunks[axis] = min(2 * chunks[axis], extents[axis])
    while math.prod(chunks) > max(most, 1):
        axis = chunks.index(max(chunks))
        chunks[axis] = -(-chunks[axis] // 2)
    return tuple(map(min, chunks, extents))


def _inherited(program: Program, tensor: TensorId) -> Shape:
    variable = program.tensors[tensor]
    if variable.storage:
        return variable.storage.chunks
    if variable.origin is not Origin.COMPUTED:
        return (1,) * len(variable.shape)
    step, axes = program.homes[tensor]
    lengths = chunks_read(program, step)
    return tuple(1 if index is None else max(filter(None, lengths.get(index, ())), default=1) for index in axes)
