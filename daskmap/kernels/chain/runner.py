"""Runs the inner steps of a chain on one block after another, in buffers that all the blocks use."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import aligned_empty, namespace, on_gpu, permute
from daskmap.kernels.chain.blocks import part_of
from daskmap.kernels.chain.sums import add_formula, factor_of, sum_weighted
from daskmap.kernels.chain.wiring import Wiring
from daskmap.kernels.contraction import Contract
from daskmap.kernels.formula import Formula, fill
from daskmap.kernels.terms import split_terms
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array, KernelAndArguments

_BYTE = np.dtype("uint8")


def empty_results(wiring: Wiring, box: Box, gpu: bool) -> list[Array]:
    """Return the arrays for a box's results. They hold zeros if the blocks need that, and are otherwise undefined."""
    results = []
    for number, dtype in zip(wiring.results, wiring.combine.dtypes, strict=True):
        tensor = wiring.tensors[number]
        axes = zip(tensor.shape, tensor.indices, strict=True)
        shape = tuple(
            extent if index is None or wiring.is_reduced[index] else len(box[index]) for extent, index in axes
        )
        memory = aligned_empty((math.prod(shape),), dtype, gpu)
        if wiring.starts_from_zeros:
            fill(memory, -0.0 if dtype.kind != "c" else complex(-0.0, -0.0))  # Adding +0.0 would change -0.0.
        results.append(_lay_out(memory, shape, tensor.order))
    return results


def merge_into(wiring: Wiring, totals: Sequence[Array], terms: Sequence[Array]) -> None:
    """Merge partial results into the totals, in place."""
    merge = wiring.combine.merge
    if isinstance(merge, str):
        merged = tuple(combine(merge, total, term, out=total) for total, term in zip(totals, terms, strict=True))
    else:
        merged = merge(tuple(totals), tuple(terms))
    for total, new in zip(totals, merged, strict=True):
        if new is not total:
            copy(namespace(on_gpu(total)).asarray(new), total)


def _lay_out(memory: Array, shape: Shape, order: Shape) -> Array:
    """Return the start of a vector as an array whose axes lie in this order."""
    stored = memory[: math.prod(shape)].reshape([shape[axis] for axis in order])
    return stored.transpose([order.index(axis) for axis in range(len(order))])


class BlockRunner:
    """Works on the blocks of one box in one thread. No block is longer than `lengths`."""

    def __init__(
        self,
        wiring: Wiring,
        inner: Sequence[KernelAndArguments],
        box: Box,
        tiles: Sequence[Array],
        results: Sequence[Array],
        lengths: Shape,
    ) -> None:
        self._wiring = wiring
        self._inner = inner
        self._tiles = tiles
        self._results = dict(zip(wiring.results, results, strict=True))
        self._gpu = on_gpu(results[0])
        self._starts = [axis.start for axis in box]
        self._result_starts = [
            0 if is_reduced else axis.start for axis, is_reduced in zip(box, wiring.is_reduced, strict=True)
        ]
        self._starts_from_zeros = wiring.starts_from_zeros

        sizes: dict[int, int] = {}
        for tensor in wiring.tensors:
            if tensor.buffer is not None:
                nbytes = math.prod(tensor.shape_in(lengths)) * tensor.dtype.itemsize
                sizes[tensor.buffer] = max(sizes.get(tensor.buffer, 0), nbytes)
        self._buffers = {buffer: aligned_empty((nbytes,), _BYTE, self._gpu) for buffer, nbytes in sizes.items()}

        self._block: Box = ()
        self._arrays: dict[int, Array] = {}
        """The present block's part of each tensor so far."""

    def run(self, block: Box, is_first: bool, has_mirror_image: bool) -> None:
        """Add a block to the results. It `is_first` if no earlier one has written the same part of them."""
        wiring = self._wiring
        mirror = wiring.mirror
        parts = [
            part_of(tile, indices, block, self._starts) for tile, indices in zip(self._tiles, wiring.reads, strict=True)
        ]
        if mirror and block[mirror.pair[0]] == block[mirror.pair[1]]:
            # On the diagonal, the product must see that its two operands are one array.
            parts[: len(mirror.reads)] = [parts[min(read, image)] for read, image in enumerate(mirror.reads)]
        self._arrays = {tensor: parts[read] for tensor, read in wiring.operands}
        self._run_steps(block, is_first and not self._starts_from_zeros)

        if mirror and has_mirror_image:
            (product,) = wiring.calls[mirror.position].outputs
            image = self._arrays[product].transpose(mirror.transpose)
            self._arrays = {tensor: parts[mirror.reads[read]] for tensor, read in wiring.operands}
            self._arrays[product] = image
            one, other = mirror.pair
            swapped = list(block)
            swapped[one], swapped[other] = block[other], block[one]
            self._run_steps(tuple(swapped), is_first=False)
        self._arrays = {}

    def _run_steps(self, block: Box, is_first: bool) -> None:
        self._block = block
        wiring = self._wiring
        arrays = self._arrays
        totals = []
        terms = []
        for position, call in enumerate(wiring.calls):
            if call.is_absorbed:
                continue
            tensor = call.outputs[0]
            if call.weighted is not None:
                made = [self._sum_weighted(position, call.weighted)]
            elif not call.takes_target:
                made = self._call(position)
            elif wiring.tensors[tensor].buffer is None:
                # Each element of a formula is made once, where a product may have a term from each block.
                is_formula = isinstance(self._inner[position].kernel, Formula)
                self._add(position, self._result_part(tensor), overwrites=is_first or is_formula)
                continue
            elif tensor in arrays:
                made = [arrays[tensor]]
            else:
                made = [self._buffer_view(tensor)]
                self._add(position, made[0], overwrites=True)

            for tensor, array in zip(call.outputs, made, strict=True):
                arrays[tensor] = convert(array, wiring.tensors[tensor].dtype)
                if tensor in self._results:
                    totals.append(self._result_part(tensor))
                    terms.append(array)
        if is_first:
            for total, term in zip(totals, terms, strict=True):
                copy(term, total)
        else:
            merge_into(wiring, totals, terms)

    def _call(self, position: int) -> list[Array]:
        """Call a kernel that makes arrays of its own, and return those in the dtypes of its partial results."""
        call = self._wiring.calls[position]
        kernel = self._inner[position].bind()
        made = kernel(self._box_of(position), *[self._arrays[tensor] for tensor in call.inputs])
        xp = namespace(self._gpu)
        arrays = (made,) if len(call.outputs) == 1 else made
        return [convert(xp.asarray(array), dtype) for array, dtype in zip(arrays, call.dtypes, strict=True)]

    def _sum_weighted(self, position: int, read: int) -> Array:
        """Return the product of a formula's result, which is this read, and the other operand."""
        inputs = self._wiring.calls[position].inputs
        maker = self._wiring.tensors[inputs[read]].maker
        assert maker is not None
        formula, scalars, _ = self._inner[maker]
        tiles = [self._arrays[tensor] for tensor in self._wiring.calls[maker].inputs]
        product = cast(Contract, self._inner[position].kernel)
        weights = self._arrays[inputs[1 - read]]
        return sum_weighted(product, read, weights, cast(Formula, formula), self._box_of(maker), tiles, scalars)

    def _add(self, position: int, total: Array, overwrites: bool, factor: complex | np.generic = 1) -> None:
        """Add what an inner step makes to the total, or assign it. Only a product can have a factor."""
        call = self._wiring.calls[position]
        kernel, scalars, _ = self._inner[position]
        if isinstance(kernel, Contract):
            operands = [self._arrays[tensor] for tensor in call.inputs]
            kernel.add_into(total, kernel.dtype.type(factor), self._box_of(position), *operands, overwrites=overwrites)
            return

        formula = cast(Formula, kernel)
        rest, scaled = split_terms(formula.expr, call.terms)
        views = {read: permute(total, formula.operands[read]) for read in scaled}
        if rest is not None:
            # The rest does not read the terms, so any array of their shape will do in their place.
            tiles = [views[read] if read in views else self._arrays[tensor] for read, tensor in enumerate(call.inputs)]
            add_formula(total, rest, formula.broadcast(total.ndim, tiles), scalars, overwrites)
            overwrites = False
        for read, scaling in scaled.items():
            maker = self._wiring.tensors[call.inputs[read]].maker
            assert maker is not None
            self._add(maker, views[read], overwrites, factor_of(scaling, read, scalars))
            overwrites = False

    def _box_of(self, position: int) -> Box:
        call = self._wiring.calls[position]
        own = zip(call.extents, call.indices, strict=True)
        return tuple([range(extent) if index is None else self._block[index] for extent, index in own])

    def _result_part(self, tensor: int) -> Array:
        return part_of(self._results[tensor], self._wiring.tensors[tensor].indices, self._block, self._result_starts)

    def _buffer_view(self, number: int) -> Array:
        tensor = self._wiring.tensors[number]
        assert tensor.buffer is not None
        shape = tensor.shape_in(shape_of(self._block))
        memory = self._buffers[tensor.buffer][: math.prod(shape) * tensor.dtype.itemsize]
        return _lay_out(memory.view(tensor.dtype), shape, tensor.order)
