"""Rewrites a Program so that some of its tensors stay in storage, and pass through the devices box by box."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from daskmap.program.box import Shape
from daskmap.program.op import Primitive, Role
from daskmap.program.program import Program, Step, TensorId, Use
from daskmap.program.values import Origin, Storage

_MANY_CHUNKS = 8
"""With fewer along an index, cutting only between chunks would leave too little choice."""


@dataclass(frozen=True, slots=True)
class StoredTensor:
    tensor: TensorId
    chunks: Shape | None = None
    """For a tensor that the program writes. An input has its own."""
    requests: int = 1
    """How many of those chunks may be in flight at once."""


def output_of(program: Program) -> TensorId | None:
    """The tensor that the program's last step stores, if it is such a step."""
    return program.steps[-1].inputs[0] if program.steps and program.steps[-1].op.primitive is Primitive.STORE else None


def can_stream(program: Program, tensor: TensorId) -> bool:
    variable = program.tensors[tensor]
    if variable.origin is Origin.COMPUTED:
        maker = program.steps[program.layout_steps[tensor][0]].op if tensor in program.layout_steps else None
        # Cuts between items would fall inside chunks.
        is_alone = not maker or (len(maker.writes) == 1 and not maker.items)
    else:
        is_alone = variable.origin is Origin.WORKERS
    return is_alone and variable.size > 0 and tensor not in program.results


def keep_in_storage(program: Program, stored: Sequence[StoredTensor]) -> Program:
    """Tensors keep their numbers. The steps that only laid them out, or only stored them, are gone."""
    if not stored:
        return program
    tensors, steps, results = list(program.tensors), program.steps, program.results
    for each in stored:
        variable = tensors[each.tensor]
        storage = variable.storage
        if each.chunks is not None:
            storage = Storage.chunked(each.chunks, variable.dtype, max(each.requests, 1))
        tensors[each.tensor] = replace(variable, origin=Origin.STORED, storage=storage)
    if (output := output_of(program)) is not None and any(s.tensor == output and s.chunks is not None for s in stored):
        steps, results = steps[:-1], (output,)
    steps = tuple(step for step in steps if step.outputs or tensors[step.inputs[0]].origin is not Origin.STORED)
    plain = Program(tuple(tensors), steps, results)
    return replace(plain, steps=tuple(_aligned(plain, number) for number in range(len(steps))))


def chunks_read(program: Program, step: int) -> dict[int, set[int | None]]:
    """For each index of a step, the lengths of its operands' chunks along it. None stands for any other operand."""
    lengths: dict[int, set[int | None]] = {}
    for read, tensor in enumerate(program.steps[step].inputs):
        storage, axes = program.tensors[tensor].storage, program.plain_axes(Use(step, read))
        along = dict(zip(axes, storage.chunks, strict=True)) if storage and axes is not None else {}
        for index in program.steps[step].op.reads[read].indices:
            lengths.setdefault(index, set()).add(along.get(index))
    return lengths


def _aligned(program: Program, number: int) -> Step:
    """Cuts that fall between chunks: those written have one writer each, and those summed over are read once."""
    step = program.steps[number]
    op, grains = step.op, {}
    for index, (length, *others) in chunks_read(program, number).items():
        readers = (t for t, access in zip(step.inputs, op.reads, strict=True) if index in access.indices)
        is_streamed = all(program.tensors[tensor].origin is Origin.STORED for tensor in readers)
        if is_streamed and length and not others and op.indices[index].role is Role.REDUCED:
            grains[index] = length if op.indices[index].extent >= _MANY_CHUNKS * length else 1
    if stores := any(program.tensors[tensor].origin is Origin.STORED for tensor in step.outputs):
        written = program.tensors[step.outputs[0]].storage
        assert written
        grains |= {i: length for i, length in zip(op.writes[0].axes, written.chunks, strict=True) if i is not None}
    indices = tuple(replace(index, grain=grains.get(n, 1)) for n, index in enumerate(op.indices))
    return replace(step, op=replace(op, indices=indices, stores=stores))
