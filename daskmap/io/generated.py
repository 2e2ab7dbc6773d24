"""Constant and random tensors, which each device makes box by box in its own memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.io.functions import FunctionSource
from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.formula import fill
from daskmap.kernels.pcg64 import fill_uniform
from daskmap.kernels.threads import in_parallel, threads_for
from daskmap.program.box import Box, Shape, Slices, blocks, row_major_strides, shape_of, slices_of, within
from daskmap.program.op import Array, DType
from daskmap.program.values import Source, Storage

_SEEK = 1000
"""Numbers that are drawn in the time of one seek."""
_RUN = 1 << 17
"""The most that are drawn at once."""


@dataclass(frozen=True, slots=True)
class ConstantFill:
    value: Any
    """A NumPy scalar."""

    flops = 0.0

    def __call__(self, slices: Slices) -> Array:
        return np.full([each.stop - each.start for each in slices], self.value)

    def fill_on_gpu(self, tile: Array, box: Box) -> None:
        fill(tile, self.value)


@dataclass(frozen=True, slots=True)
class Uniform:
    """The numbers of `default_rng(seed).random(shape, dtype)`, whatever the boxes: its stream can seek."""

    shape: Shape
    dtype: DType
    seed: np.random.SeedSequence

    flops = 200.0
    """Of a float64 GEMM, in the time that one number takes. It is much the same on a CPU and on a GPU."""

    def __call__(self, slices: Slices) -> Array:
        box = tuple(range(each.start, each.stop) for each in slices)
        tile, strides = np.empty(shape_of(box), self.dtype), row_major_strides(self.shape)
        lengths = self._runs(box, strides)

        def draw(part: slice) -> None:
            own = (*(axis[part] for axis in box[:1]), *box[1:])
            for run, numbers in self._drawn(blocks(own, lengths), strides):
                tile[within(run, box)] = numbers

        in_parallel(draw, len(box[0]) if box else 1, threads_for(tile.size))
        return tile

    def fill_on_gpu(self, tile: Array, box: Box) -> None:
        strides = row_major_strides(self.shape)
        first = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
        steps = tuple(axis.step * stride for axis, stride in zip(box, strides, strict=True))
        fill_uniform(tile, np.random.PCG64(self.seed), first, steps)

    def _drawn(self, runs: Iterable[Box], strides: list[int]) -> Iterator[tuple[Box, Array]]:
        bits = np.random.PCG64(self.seed)
        generator, origin, to_a_word = np.random.Generator(bits), bits.state, 8 // self.dtype.itemsize
        for run in runs:
            first, last = (sum(axis[end] * by for axis, by in zip(run, strides, strict=True)) for end in (0, -1))
            bits.state = origin
            bits.advance(first // to_a_word)
            drawn = generator.random(last + 1 - first + first % to_a_word, self.dtype)[first % to_a_word :]
            steps = [by * self.dtype.itemsize for by in strides]
            yield run, np.lib.stride_tricks.as_strided(drawn, shape_of(run), steps)

    def _runs(self, box: Box, strides: list[int]) -> Shape:
        """Blocks that are drawn whole. They span the gaps between rows, unless a seek is quicker."""
        block, span = [1] * len(box), 1
        for axis in reversed(range(len(box))):
            if strides[axis] - span > _SEEK or strides[axis] > _RUN:
                break
            block[axis] = min(_RUN // strides[axis], max(self.shape[axis], 1))
            span += (min(block[axis], len(box[axis])) - 1) * strides[axis]
        return tuple(block)


@dataclass(frozen=True, eq=False, repr=False)
class GeneratedSource(FunctionSource):
    """Its function is daskmap's own, so it never changes, and what it gives needs no check and no copy."""

    function: ConstantFill | Uniform

    @property
    def storage(self) -> Storage:
        return Storage((1,) * len(self.shape), 0, is_file=False, flops=self.function.flops)

    def snapshot(self) -> Source:
        return self

    def read_on_gpu(self, box: Box) -> Array:
        tile = aligned_empty(shape_of(box), self.dtype, gpu=True)
        self.function.fill_on_gpu(tile, self._uncropped(box))
        return tile

    def _made(self, box: Box, copy: bool = False) -> Array:
        return self.function(slices_of(self._uncropped(box)))
