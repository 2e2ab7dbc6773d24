"""Adds up a chain's flops and bytes, by the sliced indices along which they are spread."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from daskmap.program.op import Primitive
from daskmap.program.slicing import Amount, Amounts, Slicing
from daskmap.transforms.slicing.buffers import Buffers
from daskmap.transforms.slicing.dataflow import Dataflow

_ROW_BYTES = 256
"""Starting on a row of an operand or a result costs as much as so many bytes. Blocks that cut the rows repeat that."""
_FURTHER_CALLS_PER_WINDOW = 4
"""A step with windows pads its block and takes several passes, each of which costs as much to call as a step."""


def describe_slicing(flow: Dataflow, buffers: Buffers, block: dict[int, int], mirrored: int | None) -> Slicing:
    """Return the Slicing of a chain. `block` has the length of a block along each of the chain's sliced indices."""
    numbers = {index: number for number, index in enumerate(block)}

    def amount(indices: Iterable[int | None], total: float) -> Amount:
        return Amount(tuple(sorted({numbers[index] for index in indices if index in numbers})), total)

    def bytes_of(tensor: int, per_element: float | None = None) -> Amount:
        each = flow.tensors[tensor]
        return amount(each.indices, each.size * (each.dtype.itemsize if per_element is None else per_element))

    flops: dict[bool, list[Amount]] = {False: [], True: []}
    counted_flops = []
    workspaces = []
    outer_bytes = []
    for position, step in enumerate(flow.steps):
        op = step.op
        fraction = _computed_fraction(flow, position, block, mirrored)
        flops[op.is_half_precision].append(amount(flow.indices[position], fraction * op.total_flops))
        counted_flops.append(amount(flow.indices[position], fraction * op.total_counted_flops))
        tensors = flow.inputs[position] + flow.outputs[position]
        # Its further passes go over its results and the operands that it copies. Each block copies a shared one again.
        copied = [tensor for tensor, workspace in zip(flow.inputs[position], op.workspace, strict=False) if workspace]
        passed_over = [*copied, *flow.outputs[position]]
        elements = max(sum(flow.tensors[tensor].size for tensor in passed_over), 1)
        outer_bytes += [bytes_of(tensor, op.bytes_per_flop * op.total_flops / elements) for tensor in passed_over]
        temporaries = [bytes_of(*each) for each in zip(tensors, op.workspace, strict=False)]
        if op.primitive is Primitive.CONTRACTION:  # Where GEMM cannot write to the target, the product is made apart.
            temporaries.append(bytes_of(tensors[-1], op.partial_dtypes[0].itemsize))
        workspaces.append(_add_up(temporaries))

    inner_bytes = []
    sharing: defaultdict[int, list[Amount]] = defaultdict(list)
    own_buffers = []
    for tensor, each in enumerate(flow.tensors):
        passes = len(flow.readers[tensor]) + 1
        if each.maker is None or tensor in flow.results:
            outer_bytes.append(bytes_of(tensor))
            if each.indices and each.indices[-1] in block and each.shape[-1] * each.dtype.itemsize > _ROW_BYTES:
                outer_bytes.append(amount(each.indices[:-1], _ROW_BYTES * each.size / each.shape[-1]))
        if tensor in buffers.absorbed:
            (reader,) = flow.readers[tensor]
            if buffers.weighted[reader] is None:  # A term is still added to its sum.
                inner_bytes.append(bytes_of(tensor))
        elif each.maker is not None and tensor not in buffers.direct:
            inner_bytes.append(bytes_of(tensor, passes * each.dtype.itemsize))
            if tensor in buffers.buffer_of:
                sharing[buffers.buffer_of[tensor]].append(bytes_of(tensor))
            else:
                # A kernel that takes no target makes an array of its own, which may then be converted or merged.
                own_buffers.append((bytes_of(tensor, each.dtype.itemsize + each.partial_dtype.itemsize),))

    windowed_steps = sum(any(access.has_halo for access in step.op.reads) for step in flow.steps)
    halo = tuple(flow.reach(index).width - 1 for index in block)
    if flow.has_windows_along(block):  # Each block then has results of its own, which are copied out.
        block_results = [bytes_of(tensor, flow.tensors[tensor].partial_dtype.itemsize) for tensor in flow.results]
        own_buffers += [(each,) for each in block_results]
        inner_bytes += block_results

    pair = None if mirrored is None else flow.mirrored_pair(mirrored, block)
    return Slicing(
        block=tuple(block.values()),
        inner_steps=sum(step.op.calls for step in flow.steps) + _FURTHER_CALLS_PER_WINDOW * windowed_steps,
        flops=_add_up(flops[False]),
        half_precision_flops=_add_up(flops[True]),
        counted_flops=_add_up(counted_flops),
        outer_bytes=_add_up(outer_bytes),
        inner_bytes=_add_up(inner_bytes),
        buffers=(*(tuple(dict.fromkeys(each)) for each in sharing.values()), *own_buffers),
        workspaces=tuple(dict.fromkeys(filter(None, workspaces))),
        mirrored=None if pair is None else (numbers[pair[0]], numbers[pair[1]]),
        halo=halo if any(halo) else (),
        has_costly_calls=any(step.op.has_costly_calls for step in flow.steps),
    )


def _computed_fraction(flow: Dataflow, position: int, block: dict[int, int], mirrored: int | None) -> float:
    """Return how much of a step's work is done. A product of a tensor with itself needs only a triangle."""
    paired = [flow.indices[position][index] for pair in flow.mirror_pairs(position) for index in pair]
    is_whole_square = bool(paired) and block.keys().isdisjoint(paired)
    return 0.5 if is_whole_square or position == mirrored else 1.0


def _add_up(amounts: Sequence[Amount]) -> Amounts:
    totals: defaultdict[tuple[int, ...], float] = defaultdict(float)
    for amount in amounts:
        totals[amount.indices] += amount.total
    return tuple(Amount(indices, total) for indices, total in totals.items() if total)
