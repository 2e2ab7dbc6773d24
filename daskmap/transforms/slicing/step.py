"""Builds the one step that a chain becomes: its indices, its reads and writes, and its kernel."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from daskmap.kernels.chain import RunChain
from daskmap.kernels.chain.wiring import BlockTensor, Halos, InnerCall, Mirror, Wiring
from daskmap.program.access import Access, Axes
from daskmap.program.op import Index, Op, Primitive, Role, Write, index_names
from daskmap.program.program import Program, Step, TensorId
from daskmap.program.spans import Window
from daskmap.transforms.slicing.amounts import describe_slicing
from daskmap.transforms.slicing.buffers import Buffers
from daskmap.transforms.slicing.chain import Chain
from daskmap.transforms.slicing.dataflow import ChainTensor, Dataflow, Share, swap_indices


class _Read(NamedTuple):
    """An operand of the chain's Op."""

    tensor: TensorId
    axes: Axes
    """The Op's index along each axis."""
    windows: tuple[Window | None, ...] = ()
    """If the chain has halos, what an inner step reads along each sliced axis."""

    def access(self, halos: Halos | None) -> Access:
        spans = list(Access.along(self.axes).spans)
        for axis, window in enumerate(self.windows):
            if halos and window:
                widened = window.after_widening(halos.reaches[window.index])
                if widened != Window(window.index, 1, 0, window.extent):
                    spans[axis] = widened
        return Access(tuple(spans))


def reduced_indices(flow: Dataflow, block: dict[int, int], mirrored: int | None) -> set[int]:
    """Return the sliced indices along which blocks give partial results. A result is written whole along these."""
    pair = None if mirrored is None else flow.mirrored_pair(mirrored, block)
    return {index for index in block if Share.TERM in flow.shares[index]}.union(pair or ())


def chain_step(program: Program, chain: Chain) -> Step:
    """Return the step that does the work of a chain's inner steps. Its kernel has to be given theirs."""
    flow = Dataflow(program, chain.steps, chain.results)
    block = {flow.indices[each.position][each.index]: each.length for each in chain.sliced}
    buffers = Buffers(flow, chain.mirrored)
    indices = _OpIndices(flow, block, reduced_indices(flow, block, chain.mirrored))

    operands = {number: each for number, each in enumerate(flow.tensors) if each.maker is None}
    has_halos = flow.has_windows_along(block)
    read_of = {
        number: _Read(each.tensor, indices.along(each), indices.windows_of(each) if has_halos else ())
        for number, each in operands.items()
    }
    reads = list(dict.fromkeys(read_of.values()))
    halos = None
    if has_halos:
        reaches = tuple(replace(flow.reach(index), index=number) for index, number in indices.numbers.items())
        halos = Halos(reaches, tuple(read.windows for read in reads))
    mirror = None
    if chain.mirrored is not None:
        mirror = _add_mirror(flow, chain.mirrored, block, indices, reads)
    results = [flow.tensors[result] for result in flow.results]
    writes = tuple(Write(indices.along(result, is_result=True), result.dtype) for result in results)

    wiring = Wiring(
        block=tuple(block.values()),
        is_reduced=tuple(index.role is Role.REDUCED for index in indices.indices[: len(block)]),
        tensors=tuple(_block_tensor(flow, buffers, indices, tensor) for tensor in range(len(flow.tensors))),
        calls=tuple(_inner_call(flow, buffers, indices, position) for position in range(len(flow.steps))),
        operands=tuple((number, reads.index(read)) for number, read in read_of.items()),
        reads=tuple(indices.only_sliced(read.axes) for read in reads),
        results=flow.results,
        combine=flow.combine,
        mirror=mirror,
        halos=halos,
    )
    slicing = describe_slicing(flow, buffers, block, chain.mirrored)
    op = Op(
        label="chain",
        indices=tuple(indices.indices),
        reads=tuple(read.access(halos) for read in reads),
        writes=writes,
        kernel=RunChain(wiring),
        combine=flow.combine,
        primitive=Primitive.CHAIN,
        slicing=slicing,
    )
    least_flops = sum(amount.total for amount in slicing.flops or slicing.half_precision_flops)
    op = replace(op, flops=least_flops / op.points, is_half_precision=not slicing.flops)
    return Step(op, tuple(read.tensor for read in reads), chain.results, inner=tuple(flow.steps))


class _OpIndices:
    """The indices of a chain's Op: the sliced ones, and then as few whole ones as its tensors' other axes need."""

    def __init__(self, flow: Dataflow, block: dict[int, int], reduced: set[int]) -> None:
        self.numbers = {index: number for number, index in enumerate(block)}
        self._reduced = reduced
        self._whole: dict[tuple[int, int], int] = {}
        self.indices = [
            Index(name, flow.extents[index], Role.REDUCED if index in reduced else Role.PARALLEL)
            for index, name in _letters(flow, list(block)).items()
        ]

    def along(self, tensor: ChainTensor, is_result: bool = False) -> Axes:
        """Return the Op's index along each axis of an operand or a result."""
        axes = []
        seen: Counter[int] = Counter()
        for index, extent in zip(tensor.indices, tensor.shape, strict=True):
            if index in self.numbers and not (is_result and index in self._reduced):
                axes.append(self.numbers[index])
            else:
                axes.append(self._whole_index(extent, seen[extent]))
                seen[extent] += 1
        return tuple(axes)

    def windows_of(self, operand: ChainTensor) -> tuple[Window | None, ...]:
        """Return the Window through which each sliced axis of an operand is read. A plain axis has one of width 1."""
        axes = zip(operand.indices, operand.shape, operand.windows, strict=True)
        return tuple(
            replace(window or Window(0, 1, 0, extent), index=self.numbers[index]) if index in self.numbers else None
            for index, extent, window in axes
        )

    def _whole_index(self, extent: int, repeat: int) -> int:
        if (extent, repeat) not in self._whole:
            self._whole[extent, repeat] = len(self.indices)
            self.indices.append(Index(f"_{len(self._whole)}", extent, Role.WHOLE))
        return self._whole[extent, repeat]

    def only_sliced(self, axes: Axes) -> Axes:
        return tuple(index if index is not None and index < len(self.numbers) else None for index in axes)


def _letters(flow: Dataflow, sliced: list[int]) -> dict[int, str]:
    """Return a name for each sliced index: its letter in the first einsum that has it, unless that is taken."""
    letters: dict[int, str] = {}
    for step, indices in zip(flow.steps, flow.indices, strict=True):
        if step.op.primitive is Primitive.CONTRACTION:
            for own, index in zip(step.op.indices, indices, strict=True):
                if index in sliced and index not in letters and own.name not in letters.values():
                    letters[index] = own.name
    spare = (name for name in index_names(2 * len(sliced)) if name not in letters.values())
    return {index: letters.get(index) or next(spare) for index in sliced}


def _add_mirror(
    flow: Dataflow, position: int, block: dict[int, int], indices: _OpIndices, reads: list[_Read]
) -> Mirror:
    """Add the reads that the mirror image of a block needs, and return how that image is run."""
    pair = flow.mirrored_pair(position, block)
    assert pair
    one, other = (indices.numbers[index] for index in pair)
    swapped_reads = [read._replace(axes=swap_indices(read.axes, [(one, other)])) for read in reads]
    reads += [read for read in swapped_reads if read not in reads]
    transpose = flow.mirror_transpose(position)
    return Mirror(position, (one, other), transpose, tuple(map(reads.index, swapped_reads)))


def _block_tensor(flow: Dataflow, buffers: Buffers, indices: _OpIndices, tensor: int) -> BlockTensor:
    each = flow.tensors[tensor]
    return BlockTensor(
        shape=each.shape,
        dtype=each.dtype,
        indices=tuple(None if index is None else indices.numbers.get(index) for index in each.indices),
        order=buffers.orders[tensor],
        maker=each.maker,
        buffer=buffers.buffer_of.get(tensor),
    )


def _inner_call(flow: Dataflow, buffers: Buffers, indices: _OpIndices, position: int) -> InnerCall:
    return InnerCall(
        extents=flow.steps[position].op.extents,
        indices=tuple(map(indices.numbers.get, flow.indices[position])),
        inputs=flow.inputs[position],
        outputs=flow.outputs[position],
        dtypes=flow.steps[position].op.partial_dtypes,
        terms=buffers.terms[position],
        takes_target=buffers.takes_target[position],
        weighted=buffers.weighted[position],
        is_absorbed=flow.outputs[position][0] in buffers.absorbed,
    )
