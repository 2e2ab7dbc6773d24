"""The kernel of indexing by a tensor."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.formula import fill
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.box import Box
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class PickAlong:
    """Gives a tile's elements at one position along an axis. A tile that lacks the position gives zeros."""

    axis: int
    extent: int
    named_axis: int
    """What an error calls the axis."""

    def __call__(self, box: Box, tile: Array, position: Array) -> Array:
        index = position.item()
        if not -self.extent <= index < self.extent:
            raise IndexError(f"index {index} is out of bounds for axis {self.named_axis} with size {self.extent}")
        index %= self.extent
        held = box[self.axis]
        if index in held:
            return contiguous_copy(tile[(*[slice(None)] * self.axis, index - held.start, ...)])
        zeros = aligned_empty(tile.shape[: self.axis] + tile.shape[self.axis + 1 :], tile.dtype, on_gpu(tile))
        fill(zeros, _neutral_zero(tile.dtype))
        return zeros


def _neutral_zero(dtype: DType) -> np.generic:
    """Return the zero whose addition changes no bit. It is negative, since `-0.0 + 0.0` would lose its sign."""
    return dtype.type(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0)
