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
    """A tensor that a plan keeps in storage."""

    tensor: TensorId
    chunks: Shape | None = None
    """The chunks to write, for a tensor that the program computes. An input has its chunks already."""
    requests: int = 1
    """How many of those chunks may be in flight at once."""


def outputs_of(program: Program) -> tuple[TensorId, ...]:
    """Return the tensor that each result is a stored copy of, or nothing if the results do not go to storage."""
    copied = {step.outputs[0]: step.inputs[0] for step in program.steps if step.op.primitive is Primitive.STORE}
    return tuple(copied.get(result, result) for result in program.results) if copied else ()


def can_stream(program: Program, tensor: TensorId) -> bool:
    """Return whether a plan may keep this tensor in storage."""
    variable = program.tensors[tensor]
    if not (variable.size and program.uses[tensor]) or tensor in program.results or _is_tied_to_a_loop(program, tensor):
        return False
    if variable.origin is not Origin.COMPUTED:
        return variable.origin is Origin.WORKERS
    if tensor not in program.layout_steps:
        return True
    step, _ = program.layout_steps[tensor]
    producer = program.steps[step].op
    # Cuts between items would fall inside chunks.
    return len(producer.writes) == 1 and not producer.items


def _is_tied_to_a_loop(program: Program, tensor: TensorId) -> bool:
    """Return whether the tensor is a loop's state or its test, or is made anew at each trip."""
    if not program.loops:
        return False
    readers = (program.steps[use.step].op.primitive for use in program.uses[tensor])
    is_test = any(primitive in (Primitive.LOOP, Primitive.REPEAT) for primitive in readers)
    steps = zip(program.steps, program.loops_around, strict=True)
    is_repeated = any(loops and tensor in step.outputs for step, loops in steps)
    return is_test or is_repeated or tensor in program.carried_in


def keep_in_storage(program: Program, stored: Sequence[StoredTensor]) -> Program:
    """Return the program in which these tensors stay in storage.

    Tensors keep their numbers. The steps that only laid them out, or only stored them, are gone.
    """
    if not stored:
        return program
    tensors = list(program.tensors)
    for each in stored:
        variable = tensors[each.tensor]
        storage = variable.storage
        if each.chunks is not None:
            storage = Storage.chunked(each.chunks, variable.dtype, max(each.requests, 1))
        tensors[each.tensor] = replace(variable, origin=Origin.STORED, storage=storage)

    def loads_a_stored_tensor(step: Step) -> bool:
        return step.op.primitive is Primitive.LOAD and tensors[step.inputs[0]].origin is Origin.STORED

    # An output goes straight to storage if it has chunks, and its copy has none.
    written = {each.tensor for each in stored if each.chunks is not None}
    copies = zip(program.results, outputs_of(program), strict=False)
    direct = {copy: output for copy, output in copies if output in written and copy not in written}
    results = tuple(direct.get(result, result) for result in program.results)
    needed = (step for step in program.steps if direct.keys().isdisjoint(step.outputs))
    steps = tuple(step for step in needed if not loads_a_stored_tensor(step))
    unaligned = Program(tuple(tensors), steps, results)
    aligned_steps = (_align_to_chunks(unaligned, number) for number in range(len(steps)))
    return replace(unaligned, steps=tuple(aligned_steps))


def chunks_read(program: Program, step: int) -> dict[int, set[int | None]]:
    """Return, for each index of a step, the lengths of its operands' chunks along it.

    None stands for an operand that has no chunks, or that the step reads neither as it lies nor by windows.
    """
    lengths: dict[int, set[int | None]] = {}
    for read, tensor in enumerate(program.steps[step].inputs):
        storage = program.tensors[tensor].storage
        axes = program.window_axes(Use(step, read))
        along = dict(zip(axes, storage.chunks, strict=True)) if storage and axes is not None else {}
        for index in program.steps[step].op.reads[read].indices:
            lengths.setdefault(index, set()).add(along.get(index))
    return lengths


def _align_to_chunks(program: Program, number: int) -> Step:
    """Return the step with grains that make its cuts fall between chunks.

    Each chunk that it writes then has one writer, and each that it sums over is read once.
    """
    step = program.steps[number]
    op = step.op
    grains = {}
    for index, (length, *others) in chunks_read(program, number).items():
        if not length or others or op.indices[index].role is not Role.REDUCED:
            continue
        reads = zip(step.inputs, op.reads, strict=True)
        operands = (tensor for tensor, access in reads if index in access.indices)
        is_streamed = all(program.tensors[tensor].origin is Origin.STORED for tensor in operands)
        if is_streamed and op.indices[index].extent >= _MANY_CHUNKS * length:
            grains[index] = length
    stores = any(program.tensors[tensor].origin is Origin.STORED for tensor in step.outputs)
    if stores:
        written = program.tensors[step.outputs[0]].storage
        assert written
        for axis_index, chunk in zip(op.writes[0].axes, written.chunks, strict=True):
            if axis_index is not None:
                grains[axis_index] = chunk
    indices = tuple(replace(index, grain=grains.get(n, 1)) for n, index in enumerate(op.indices))
    return replace(step, op=replace(op, indices=indices, stores=stores))
