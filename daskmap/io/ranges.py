"""Evenly spaced integers, which each device makes box by box in its own memory."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.arrays import aligned_empty, namespace
from daskmap.kernels.formula import fill
from daskmap.program.box import Box, shape_of
from daskmap.program.op import Array
from daskmap.program.values import Origin, Source, Storage

_FLOPS = 10.0
"""The cost of one number, in flops of a float64 GEMM."""


@dataclass(frozen=True, eq=False, repr=False)
class RangeSource(Source):
    """The vector `first, first + step, ...` of int64."""

    first: int
    step: int

    origin = Origin.WORKERS
    can_crop = True
    has_excerpts = True

    @classmethod
    def of(cls, count: int, first: int = 0, step: int = 1) -> "RangeSource":
        return cls((count,), np.dtype(np.int64), None, first, step)

    @property
    def identity(self) -> Hashable:
        return RangeSource, self.shape, self.first, self.step

    @property
    def storage(self) -> Storage:
        return Storage((1,), 0, is_file=False, flops=_FLOPS)

    def crop(self, box: Box) -> "RangeSource":
        (axis,) = box
        return replace(self, shape=shape_of(box), first=self.first + axis.start * self.step, step=axis.step * self.step)

    def read(self, box: Box) -> Array:
        part = self.crop(box)
        tile = np.arange(part.shape[0], dtype=self.dtype)
        if part.step != 1:
            tile *= _wrapped(part.step)
        if part.first:
            tile += _wrapped(part.first)
        return tile

    def read_on_gpu(self, box: Box) -> Array:
        """Return the box, made by doubling the part that is filled. That takes no memory beside it."""
        part = self.crop(box)
        tile = aligned_empty(part.shape, self.dtype, gpu=True)
        fill(tile[:1], _wrapped(part.first))
        filled = 1
        while filled < len(tile):
            following = tile[filled : 2 * filled]
            namespace(gpu=True).add(tile[: len(following)], _wrapped(filled * part.step), out=following)
            filled *= 2
        return tile


def _wrapped(number: int) -> np.int64:
    """Return the number modulo 2⁶⁴. The distance between two int64 may itself overflow, and still adds up rightly."""
    return np.uint64(number % 2**64).astype(np.int64)
