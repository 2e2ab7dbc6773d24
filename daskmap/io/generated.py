"""Functions from which the workers make constant and random tensors, box by box."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.program.box import Box, Shape, Slices, blocks, row_major_strides, shape_of, within
from daskmap.program.op import Array, DType

_SEEK = 1000
"""Numbers that are drawn in the time of one seek."""
_RUN = 1 << 17
"""The most that are drawn at once."""


@dataclass(frozen=True, slots=True)
class Constant:
    value: Any
    """A NumPy scalar."""

    def __call__(self, slices: Slices) -> Array:
        return np.broadcast_to(self.value, [each.stop - each.start for each in slices])


@dataclass(frozen=True, slots=True)
class Uniform:
    """The numbers of `default_rng(seed).random(shape, dtype)`, whatever the boxes: its stream can seek."""

    shape: Shape
    dtype: DType
    seed: np.random.SeedSequence

    def __call__(self, slices: Slices) -> Array:
        box = tuple(range(each.start, each.stop) for each in slices)
        tile, bits = np.empty(shape_of(box), self.dtype), np.random.PCG64(self.seed)
        generator, origin, to_a_word = np.random.Generator(bits), bits.state, 8 // self.dtype.itemsize
        strides = row_major_strides(self.shape)
        for run in blocks(box, self._runs(box, strides)):
            first, last = (sum(axis[end] * by for axis, by in zip(run, strides, strict=True)) for end in (0, -1))
            bits.state = origin
            bits.advance(first // to_a_word)
            drawn = generator.random(last + 1 - first + first % to_a_word, self.dtype)[first % to_a_word :]
            steps = [by * self.dtype.itemsize for by in strides]
            tile[within(run, box)] = np.lib.stride_tricks.as_strided(drawn, shape_of(run), steps)
        return tile

    def _runs(self, box: Box, strides: list[int]) -> Shape:
        """Blocks that are drawn whole. They span the gaps between rows, unless a seek is quicker."""
        block, span = [1] * len(box), 1
        for axis in reversed(range(len(box))):
            if strides[axis] - span > _SEEK or strides[axis] > _RUN:
                break
            block[axis] = min(_RUN // strides[axis], max(self.shape[axis], 1))
            span += (min(block[axis], len(box[axis])) - 1) * strides[axis]
        return tuple(block)
