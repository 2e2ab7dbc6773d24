"""Sources over the arrays of this process.

A store that only the client can read, such as one in its memory, is read here and sent to the workers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.arrays import address, allocation_of, on_gpu
from daskmap.kernels.checksum import checksum
from daskmap.kernels.gemm_batch.matrices import ListedMatrices, concatenate_flat
from daskmap.program.box import Box, blocks, compose, grow_block, shape_of, slices_of, whole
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
    cropped_from: tuple[Source, Box] | None = None
    """The source and the box of which it is a crop. The user holds that source's array, and not this view of it."""
    fingerprint: int | None = None
    """For a bare operand, a checksum of its elements when the expression was built."""

    origin = Origin.CLIENT
    can_crop = True
    has_excerpts = True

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
        if self.nbytes > _MAX_COPIED_BYTES:
            return self
        return replace(self, array=self.array.copy(), cropped_from=None)

    def stamp(self) -> Hashable:
        if self.array.flags.f_contiguous:
            # Reading in the order of memory is several times faster.
            return digest(replace(self, shape=self.shape[::-1], array=self.array.T))
        return digest(self)

    def crop(self, box: Box) -> Source:
        array = self.array[slices_of(box)]
        return replace(self, shape=shape_of(box), array=array, cropped_from=(self, box), fingerprint=None)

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

    region: Box | None = None
    """The box of the array that it stands for, if it has been cropped."""

    can_crop = True

    @property
    def identity(self) -> Hashable:
        return id(self.array), self.region

    def stamp(self) -> Hashable:
        return digest(self)

    def crop(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), region=self._in_array(box))

    def read(self, box: Box) -> Array:
        return super().read(self._in_array(box))

    def _in_array(self, box: Box) -> Box:
        return box if self.region is None else compose(self.region, box)


def digest(source: Source) -> int:
    """Return a checksum of the source's elements, which are read a block at a time."""
    elements = _DIGEST_BLOCK_ON_GPU if source.is_on_gpu else _DIGEST_BLOCK_ON_CPU
    block_shape = grow_block((1,) * len(source.shape), source.shape, elements)
    boxes = blocks(whole(source.shape), block_shape)
    return checksum(map(source.read, boxes))
