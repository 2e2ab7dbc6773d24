"""Constant and random tensors, which each device makes box by box in its own memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.io.functions import FunctionSource
from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.formula import fill
from daskmap.kernels.pcg64 import fill_uniform
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.program.box import (
    Box,
    Shape,
    Slices,
    blocks,
    compose,
    relative_slices,
    row_major_strides,
    shape_of,
    slices_of,
)
from daskmap.program.op import Array, DType
from daskmap.program.values import Source, Storage

_SEEK_COST = 1000
"""How many numbers can be drawn in the time of one seek."""
_LONGEST_RUN = 1 << 17
"""The most numbers that are drawn at once."""
_WORD_BYTES = 8
"""One step of PCG64 gives this many bytes."""


@dataclass(frozen=True, slots=True)
class ConstantFill:
    """Makes boxes in which every element is one value."""

    value: Any
    """A NumPy scalar."""

    flops = 0.0

    def __call__(self, slices: Slices) -> Array:
        return np.full([each.stop - each.start for each in slices], self.value)

    def fill_on_gpu(self, tile: Array, box: Box) -> None:
        fill(tile, self.value)


@dataclass(frozen=True, slots=True)
class UniformFill:
    """Makes boxes of `default_rng(seed).random(shape, dtype)`. Its stream can seek, so any boxes give those numbers."""

    shape: Shape
    dtype: DType
    seed: np.random.SeedSequence

    flops = 200.0
    """The cost of one number, in flops of a float64 GEMM. It is much the same on a CPU and on a GPU."""

    def __call__(self, slices: Slices) -> Array:
        box = tuple(range(each.start, each.stop) for each in slices)
        tile = np.empty(shape_of(box), self.dtype)
        strides = row_major_strides(self.shape)
        run_shape = self._run_shape(box, strides)

        def draw(rows: slice) -> None:
            part = (box[0][rows], *box[1:]) if box else ()
            for run, numbers in self._draw_runs(blocks(part, run_shape), strides):
                tile[relative_slices(run, box)] = numbers

        parallel_for(draw, len(box[0]) if box else 1, threads_for(tile.size))
        return tile

    def fill_on_gpu(self, tile: Array, box: Box) -> None:
        strides = row_major_strides(self.shape)
        first = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
        steps = tuple(axis.step * stride for axis, stride in zip(box, strides, strict=True))
        fill_uniform(tile, np.random.PCG64(self.seed), first, steps)

    def _draw_runs(self, runs: Iterable[Box], strides: list[int]) -> Iterator[tuple[Box, Array]]:
        """Yield each run with its numbers, which take one seek and one draw."""
        bits = np.random.PCG64(self.seed)
        generator = np.random.Generator(bits)
        initial_state = bits.state
        numbers_per_word = _WORD_BYTES // self.dtype.itemsize
        byte_strides = [stride * self.dtype.itemsize for stride in strides]
        for run in runs:
            first = sum(axis[0] * stride for axis, stride in zip(run, strides, strict=True))
            last = sum(axis[-1] * stride for axis, stride in zip(run, strides, strict=True))
            word, skipped = divmod(first, numbers_per_word)
            bits.state = initial_state
            bits.advance(word)
            numbers = generator.random(skipped + last + 1 - first, self.dtype)[skipped:]
            yield run, np.lib.stride_tricks.as_strided(numbers, shape_of(run), byte_strides)

    def _run_shape(self, box: Box, strides: list[int]) -> Shape:
        """Return the shape of a block that is drawn whole. It spans gaps between rows, unless a seek is quicker."""
        block = [1] * len(box)
        span = 1
        for axis in reversed(range(len(box))):
            gap = strides[axis] - span
            if gap > _SEEK_COST or strides[axis] > _LONGEST_RUN:
                break
            block[axis] = min(_LONGEST_RUN // strides[axis], max(self.shape[axis], 1))
            span += (min(block[axis], len(box[axis])) - 1) * strides[axis]
        return tuple(block)


@dataclass(frozen=True, eq=False, repr=False)
class GeneratedSource(FunctionSource):
    """A source whose function is daskmap's own. That never changes, and its results need no check and no copy."""

    function: ConstantFill | UniformFill

    @property
    def storage(self) -> Storage:
        return Storage((1,) * len(self.shape), 0, is_file=False, flops=self.function.flops)

    def snapshot(self) -> Source:
        return self

    def read_on_gpu(self, box: Box) -> Array:
        tile = aligned_empty(shape_of(box), self.dtype, gpu=True)
        self.function.fill_on_gpu(tile, compose(self.region, box))
        return tile

    def _call_function(self, box: Box, copy: bool = False) -> Array:
        return self.function(slices_of(box))
