"""Chooses the chunks of the tensors that a program writes to storage."""

import math

from daskmap.mapping.lane_chunks import fit_to_lanes
from daskmap.mapping.request import Request
from daskmap.program.box import Shape
from daskmap.program.program import Program, TensorId
from daskmap.program.values import MAX_REQUESTS, Origin, Storage
from daskmap.transforms.requests import fit_requests
from daskmap.transforms.streaming import StoredTensor, chunks_read, outputs_of

_SMALLEST_CHUNK_BYTES = 1 << 20
_LARGEST_CHUNK_BYTES = 1 << 25
_LARGEST_REMOTE_CHUNK_BYTES = 1 << 23


def choose_chunks(program: Program, tensors: frozenset[TensorId], request: Request) -> tuple[StoredTensor, ...]:
    """Return how these tensors are stored, and the program's outputs too if those go to storage."""
    outputs = outputs_of(program)
    stored = {}
    for tensor in tensors:
        if program.tensors[tensor].origin is not Origin.COMPUTED:
            stored[tensor] = StoredTensor(tensor)
        elif tensor not in outputs:
            stored[tensor] = StoredTensor(tensor, _chunk_shape(program, tensor, request, is_remote=False))
    for position, output in enumerate(outputs):
        # Either the step that makes the output writes it, or a step of its own copies it to storage.
        is_written_directly = output in tensors and output not in stored
        tensor = output if is_written_directly else program.results[position]
        chunks = request.chunks[position] if request.chunks else None
        if chunks is None:
            chunks = _chunk_shape(program, output, request, request.is_output_remote)
        most_requests = MAX_REQUESTS if request.is_output_remote else 1
        storage = Storage.chunked(chunks, program.tensors[output].dtype, most_requests)
        stored[tensor] = StoredTensor(tensor, chunks, fit_requests(storage, request.memory).requests)
    return tuple(stored[tensor] for tensor in sorted(stored))


def _chunk_shape(program: Program, tensor: TensorId, request: Request, is_remote: bool) -> Shape:
    """Return chunks of a suitable size that are as near as possible to those that the tensor is made from."""
    variable = program.tensors[tensor]
    most_elements = _most_chunk_bytes(variable.nbytes, request, is_remote) / variable.dtype.itemsize
    least_elements = min(most_elements / 2, _SMALLEST_CHUNK_BYTES / variable.dtype.itemsize)
    extents = [max(extent, 1) for extent in variable.shape]
    inherited = zip(_inherited_chunks(program, tensor), extents, strict=True)
    chunks = [length if length > 1 else extent for length, extent in inherited]
    while math.prod(chunks) < least_elements:
        can_grow = [axis for axis, extent in enumerate(extents) if chunks[axis] < extent]
        if not can_grow:
            break
        shortest = min(reversed(can_grow), key=chunks.__getitem__)
        chunks[shortest] = min(2 * chunks[shortest], extents[shortest])
    chunks = fit_to_lanes(program, tensor, chunks, request.memory)
    while math.prod(chunks) > max(most_elements, 1):
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(map(min, chunks, extents))


def _most_chunk_bytes(tensor_bytes: int, request: Request, is_remote: bool) -> float:
    """Return the largest size of a chunk that gives each device several, and lets the budget hold many."""
    # Smaller chunks let a device keep many remote requests in flight.
    largest_bytes = _LARGEST_REMOTE_CHUNK_BYTES if is_remote else _LARGEST_CHUNK_BYTES
    chunks_in_budget = 64 if is_remote else 16
    chunks_per_device = 16 if is_remote else 4
    smallest_bytes = 0 if request.spread else _SMALLEST_CHUNK_BYTES
    for_parallelism = max(tensor_bytes / (chunks_per_device * request.topology.devices), smallest_bytes)
    return min(largest_bytes, request.memory / chunks_in_budget, for_parallelism)


def _inherited_chunks(program: Program, tensor: TensorId) -> Shape:
    """Return the tensor's own chunks, or the longest that its step reads along each axis. 1 stands for none."""
    variable = program.tensors[tensor]
    if variable.storage:
        return variable.storage.chunks
    if variable.origin is not Origin.COMPUTED:
        return (1,) * len(variable.shape)
    step, axes = program.layout_steps[tensor]
    read = chunks_read(program, step)
    longest = {index: max(filter(None, lengths), default=1) for index, lengths in read.items()}
    return tuple(1 if index is None else longest.get(index, 1) for index in axes)
