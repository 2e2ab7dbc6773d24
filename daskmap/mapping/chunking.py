"""The chunks of the tensors that a program writes to storage."""

import math

from daskmap.mapping.request import Request
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId
from daskmap.program.values import MOST_REQUESTS, Origin, Storage
from daskmap.transforms.requests import fit_requests
from daskmap.transforms.streaming import StoredTensor, chunks_read, output_of

_SMALLEST_CHUNK, _LARGEST_CHUNK = 1 << 20, 1 << 25
_LARGEST_REMOTE_CHUNK = 1 << 23


def with_chunks(program: Program, tensors: frozenset[TensorId], request: Request) -> tuple[StoredTensor, ...]:
    stored = {t: StoredTensor(t) for t in tensors if program.tensors[t].origin is not Origin.COMPUTED}
    output = output_of(program)
    written = sorted(tensors - stored.keys() - {output})
    for tensor in written:
        stored[tensor] = StoredTensor(tensor, _chunks(program, tensor, request))
    if output is not None:
        is_direct = output in tensors and output not in stored
        tensor = output if is_direct else program.results[0]
        requests = MOST_REQUESTS if request.is_output_remote else 1
        chunks = request.chunks
        if chunks is None:
            chunks = _chunks(program, output, request, request.is_output_remote)
        storage = fit_requests(Storage.chunked(chunks, program.tensors[output].dtype, requests), request.memory)
        stored[tensor] = StoredTensor(tensor, chunks, storage.requests)
    return tuple(stored[tensor] for tensor in sorted(stored))


def _chunks(program: Program, tensor: TensorId, request: Request, is_remote: bool = False) -> Shape:
    """As near to the chunks that it is made from as allows several for each device, and many in the budget."""
    variable = program.tensors[tensor]
    extents = [max(extent, 1) for extent in variable.shape]
    chunks = [c if c > 1 else e for c, e in zip(_inherited(program, tensor), extents, strict=True)]
    largest = min(_LARGEST_CHUNK, request.memory / 16)
    per_device = 4
    if is_remote:
        # Smaller chunks let a device keep many in flight.
        largest = min(_LARGEST_REMOTE_CHUNK, request.memory / 64)
        per_device = 16
    several = max(variable.nbytes / (per_device * request.topology.devices), 0 if request.spread else _SMALLEST_CHUNK)
    most = min(largest, several) / variable.dtype.itemsize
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
    step, axes = program.layout_steps[tensor]
    lengths = chunks_read(program, step)
    return tuple(1 if index is None else max(filter(None, lengths.get(index, ())), default=1) for index in axes)
