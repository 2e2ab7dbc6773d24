"""Sources over the arrays of this process."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.arrays import address, on_gpu, owner
from daskmap.kernels.checksum import checksum
from daskmap.kernels.gemm_batch.matrices import Listed, end_to_end
from daskmap.program.box import Box, blocks, grow_block, shape_of, slices_of, whole
from daskmap.program.op import Array
from daskmap.program.values import ClientSource, Origin, Source

_WORTH_COPYING = 1 << 20


@dataclass(frozen=True, eq=False, repr=False)
class ArraySource(Source):
    """A reference to a NumPy or CuPy array, read afresh at each run."""

    array: Array

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return address(self.array), self.shape, self.array.strides, self.array.dtype

    @property
    def is_on_gpu(self) -> bool:
        return on_gpu(self.array)

    @property
    def client_bytes(self) -> int:
        return owner(self.array)[1]

    def snapshot(self) -> Source:
        return replace(self, array=self.array.copy()) if self.nbytes <= _WORTH_COPYING else self

    def stamp(self) -> Hashable:
        # Reading in the order of memory is several times faster.
        is_reversed = self.array.flags.f_contiguous
        return digest(replace(self, shape=self.shape[::-1], array=self.array.T) if is_reversed else self)

    def cropped(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), array=self.array[slices_of(box)])

    def read(self, box: Box) -> Array:
        return self.array[(*slices_of(box), ...)].astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class ListSource(Source):
    """References to NumPy or CuPy matrices, read as if they lay end to end."""

    matrices: Listed

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return tuple(map(id, self.matrices.arrays))

    @property
    def is_on_gpu(self) -> bool:
        return self.matrices.device is not None

    @property
    def client_bytes(self) -> int:
        return self.nbytes

    def snapshot(self) -> Source:
        is_small = self.nbytes <= _WORTH_COPYING
        return ArraySource(self.shape, self.dtype, self.name, self.read(whole(self.shape))) if is_small else self

    def stamp(self) -> Hashable:
        return digest(self)

    def read(self, box: Box) -> Array:
        (axis,), offsets = box, self.matrices.shapes.offsets
        if not axis:
            return np.empty(0, self.dtype)
        first, last = (np.searchsorted(offsets, [axis[0], axis[-1]], "right") - 1).tolist()
        arrays = list(self.matrices.arrays[first : last + 1])
        arrays[-1] = arrays[-1][: (axis[-1] - int(offsets[last])) // arrays[-1].shape[1] + 1]
        top, start = divmod(axis[0] - int(offsets[first]), arrays[0].shape[1])
        arrays[0] = arrays[0][top:]
        return end_to_end(tuple(arrays), self.dtype)[start :: axis.step][: len(axis)]


@dataclass(frozen=True, eq=False, repr=False)
class PrivateSource(ClientSource):
    """A Zarr array or an HDF5 dataset that only this process can read, such as one in its memory."""

    def stamp(self) -> Hashable:
        return digest(self)


def digest(source: Source) -> int:
    """A block at a time. On a GPU each block costs a wait, so there they are larger."""
    elements = 1 << 24 if source.is_on_gpu else 1 << 19
    boxes = blocks(whole(source.shape), grow_block((1,) * len(source.shape), source.shape, elements))
    return checksum(map(source.read, boxes))
