"""Sources over the arrays of this process."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.arrays import address, allocation_of, on_gpu
from daskmap.kernels.checksum import checksum
from daskmap.kernels.gemm_batch.matrices import ListedMatrices, concatenate_flat
from daskmap.program.box import Box, blocks, grow_block, shape_of, slices_of, whole
from daskmap.program.op import Array
from daskmap.program.values import ClientSource, Origin, Source

_MAX_COPIED_BYTES = 1 << 20
"""A snapshot copies an array of at most this many bytes, and only refers to a larger one."""
_DIGEST_BLOCK_ON_CPU = 1 << 19
_DIGEST_BLOCK_ON_GPU = 1 << 24
"""The elements that a digest reads at once. On a GPU each block costs a wait, so there they are larger."""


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
        _, nbytes = allocation_of(self.array)
        return nbytes

    def snapshot(self) -> Source:
        return replace(self, array=self.array.copy()) if self.nbytes <= _MAX_COPIED_BYTES else self

    def stamp(self) -> Hashable:
        if self.array.flags.f_contiguous:
            # Reading in the order of memory is several times faster.
            return digest(replace(self, shape=self.shape[::-1], array=self.array.T))
        return digest(self)

    def crop(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), array=self.array[slices_of(box)])

    def read(self, box: Box) -> Array:
        return self.array[(*slices_of(box), ...)].astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class ListSource(Source):
    """References to NumPy or CuPy matrices, read as if they lay end to end."""

    matrices: ListedMatrices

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
        if self.nbytes > _MAX_COPIED_BYTES:
            return self
        return ArraySource(self.shape, self.dtype, self.name, self.read(whole(self.shape)))

    def stamp(self) -> Hashable:
        return digest(self)

    def read(self, box: Box) -> Array:
        (axis,) = box
        if not axis:
            return np.empty(0, self.dtype)
        offsets = self.matrices.shapes.offsets
        first, last = (np.searchsorted(offsets, [axis[0], axis[-1]], "right") - 1).tolist()
        arrays = list(self.matrices.arrays[first : last + 1])
        # Of the first and the last matrix, only the rows that the box touches are copied.
        last_row = (axis[-1] - int(offsets[last])) // arrays[-1].shape[1]
        arrays[-1] = arrays[-1][: last_row + 1]
        first_row, first_column = divmod(axis[0] - int(offsets[first]), arrays[0].shape[1])
        arrays[0] = arrays[0][first_row:]
        joined = concatenate_flat(tuple(arrays), self.dtype)
        return joined[first_column :: axis.step][: len(axis)]


@dataclass(frozen=True, eq=False, repr=False)
class PrivateSource(ClientSource):
    """A Zarr array or an HDF5 dataset that only this process can read, such as one in its memory."""

    def stamp(self) -> Hashable:
        return digest(self)


def digest(source: Source) -> int:
    """Return a checksum of the source's elements, which are read a block at a time."""
    elements = _DIGEST_BLOCK_ON_GPU if source.is_on_gpu else _DIGEST_BLOCK_ON_CPU
    block_shape = grow_block((1,) * len(source.shape), source.shape, elements)
    boxes = blocks(whole(source.shape), block_shape)
    return checksum(map(source.read, boxes))
