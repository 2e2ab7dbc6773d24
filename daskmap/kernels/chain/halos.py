"""Runs a chain whose inner steps have windows.

All the steps run on a block that is widened by as far as their windows reach together. Its edges come out wrong, and
are cut off. So neighbouring blocks need nothing from each other, and compute their common halo twice.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.chain.blocks import part_of
from daskmap.kernels.chain.runner import BlockRunner, empty_results, merge_into
from daskmap.kernels.chain.wiring import Wiring
from daskmap.kernels.transpose import copy
from daskmap.program.box import Box, Shape, relative_slices, shape_of
from daskmap.program.op import Array, KernelAndArguments


class WideningRunner:
    """Works on the blocks of one box, as a `BlockRunner` does."""

    def __init__(
        self,
        wiring: Wiring,
        inner: Sequence[KernelAndArguments],
        box: Box,
        tiles: Sequence[Array],
        results: Sequence[Array],
    ) -> None:
        assert wiring.halos
        self._halos = wiring.halos
        self._wiring = wiring
        self._uncut_wiring = replace(wiring, reads=tuple((None,) * len(axes) for axes in wiring.reads))
        self._inner = inner
        self._box = box
        self._tiles = tiles
        self._results = results

    def bytes_made(self, lengths: Shape) -> int:
        """Return the bytes of all that the inner steps make for a block of these lengths. Each block does so anew."""
        reaches = zip(self._halos.reaches, lengths, strict=True)
        widened = tuple(min(length + reach.width - 1, reach.extent) for reach, length in reaches)
        made = (tensor for tensor in self._wiring.tensors if tensor.maker is not None)
        return sum(math.prod(tensor.shape_in(widened)) * tensor.dtype.itemsize for tensor in made)

    def run(self, block: Box, is_first: bool, has_mirror_image: bool) -> None:
        wiring = self._wiring
        widened = tuple(reach.covered(axis) for reach, axis in zip(self._halos.reaches, block, strict=True))
        tiles = [self._operand(read, widened) for read in range(len(self._tiles))]
        made = empty_results(wiring, widened, on_gpu(self._results[0]))
        runner = BlockRunner(self._uncut_wiring, self._inner, widened, tiles, made, shape_of(widened))
        runner.run(widened, is_first=True, has_mirror_image=False)

        totals = self._parts_of(self._results, self._box, block)
        terms = self._parts_of(made, widened, block)
        if is_first:
            for total, term in zip(totals, terms, strict=True):
                copy(term, total)
        else:
            merge_into(wiring, totals, terms)

    def _operand(self, read: int, widened: Box) -> Array:
        """Return what the widened block reads of a tile."""
        tile = self._tiles[read]
        held = list(map(range, tile.shape))
        wanted = list(held)
        for axis, window in enumerate(self._halos.windows[read]):
            if window:
                held[axis] = window.after_widening(self._halos.reaches[window.index]).covered(self._box[window.index])
                wanted[axis] = window.covered(widened[window.index])
        return tile[(*relative_slices(tuple(wanted), tuple(held)), ...)]

    def _parts_of(self, results: Sequence[Array], box: Box, block: Box) -> list[Array]:
        """Return a block's part of each of a box's results. Along a reduced index, that is all."""
        wiring = self._wiring
        parts = []
        for tensor, result in zip(wiring.results, results, strict=True):
            indices = wiring.tensors[tensor].indices
            cut = tuple(None if index is None or wiring.is_reduced[index] else index for index in indices)
            parts.append(part_of(result, cut, block, [axis.start for axis in box]))
        return parts
