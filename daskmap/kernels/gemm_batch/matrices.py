"""Holds the matrices of one operand of a batch, which lie end to end in one array or each in an array of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import address, device_of, namespace_of, on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.gemm_batch import headers
from daskmap.kernels.gemm_batch.arguments import Locations
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class PackedMatrices:
    """Matrices that lie end to end in one flat array, each in row-major order."""

    data: Array
    shapes: Shapes

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def device(self) -> int | None:
        return device_of(self.data)

    def __getitem__(self, number: int) -> Array:
        start, stop = self.shapes.offsets[number : number + 2].tolist()
        return self.data[start:stop].reshape(self.shapes.at(number))

    def pack(self, dtype: DType) -> "PackedMatrices":
        """Return the matrices in a contiguous array of that dtype. They are copied only if need be."""
        if self.data.dtype == dtype and self.data.flags.c_contiguous:
            return self
        return PackedMatrices(contiguous_copy(self.data, dtype), self.shapes)

    def locate(self, dtype: DType) -> Locations:
        """Return where a kernel of that dtype finds the matrices. They are copied if it cannot read them in place."""
        data = self.pack(dtype).data
        shapes = self.shapes
        key = dtype.itemsize, device_of(data)
        if (places := shapes.places.get(key)) is None:
            row_strides = shapes.table[:, 1]
            column_strides = np.ones(len(shapes), np.int64)
            table = np.column_stack([shapes.offsets[:-1], row_strides, column_strides])
            places = shapes.places[key] = to_device(table * dtype.itemsize, on_gpu(data))
        return Locations(address(data), places, data)

    def may_overlap(self, other: Array) -> bool:
        """Return whether the matrices may share memory with an array, to judge by their bounds."""
        return namespace_of(other).may_share_memory(self.data, other)


@dataclass(frozen=True, slots=True)
class ListedMatrices:
    """Matrices that each have an array of their own. It has the same methods as `PackedMatrices`."""

    arrays: tuple[Array, ...]
    shapes: Shapes
    dtype: DType
    """The dtype to which those of all the arrays promote."""
    places: Ints
    """The address, the row stride and the column stride of each matrix."""
    is_plain: bool
    """Whether all have that dtype, and strides that the kernel can read."""

    @classmethod
    def of(cls, arrays: tuple[Array, ...], name: str) -> "ListedMatrices":
        """Describe plain NumPy arrays, or CuPy arrays on one device. Errors call the operand `name`."""
        gpu = bool(arrays) and on_gpu(arrays[0])
        found = headers.read_cupy(arrays) if gpu else headers.read_numpy(arrays)
        examined = arrays[:1] if found.are_alike else arrays
        check_matrices(examined, name)
        dtypes = {each.dtype for each in examined} or {np.dtype(float)}
        dtype = np.result_type(*dtypes)
        is_plain = found.are_dense and dtypes == {dtype}
        return cls(arrays, Shapes.of(found.extents), dtype, found.places, is_plain)

    @property
    def device(self) -> int | None:
        return device_of(self.arrays[0]) if self.arrays else None

    def __getitem__(self, number: int) -> Array:
        return self.arrays[number]

    def pack(self, dtype: DType) -> PackedMatrices:
        """Return a copy of the matrices, end to end in an array of that dtype."""
        return PackedMatrices(concatenate_flat(self.arrays, dtype), self.shapes)

    def locate(self, dtype: DType) -> Locations:
        """Return where a kernel of that dtype finds the matrices. They are copied if it cannot read them in place."""
        if not (self.is_plain and dtype == self.dtype):
            return self.pack(dtype).locate(dtype)
        places = to_device(self.places, gpu=self.device is not None)
        return Locations(0, places, self.arrays)

    def may_overlap(self, other: Array) -> bool:
        """Return whether any matrix may share memory with a contiguous array, to judge by their bounds."""
        starts = self.places[:, 0]
        # A negative stride reaches to addresses below that of the first element.
        reaches = (self.shapes.table - 1) * self.places[:, 1:]
        lowest = starts + np.minimum(reaches, 0).sum(axis=1)
        highest = starts + np.maximum(reaches, 0).sum(axis=1)
        overlaps = (lowest < address(other) + other.nbytes) & (highest >= address(other))
        return bool(overlaps.any())


@dataclass(frozen=True, slots=True)
class Submatrices:
    """Parts of row-major matrices that lie in one flat array, which has a row to spare at its end."""

    data: Array
    shapes: Shapes
    places: Ints
    """The offset, the row stride and the column stride of each part, in bytes."""
    device_places: Array
    """The same table, on the device of the data."""

    def __getitem__(self, number: int) -> Array:
        rows, columns = self.shapes.at(number)
        start, row_length, _ = (self.places[number] // self.data.itemsize).tolist()
        return submatrix(self.data, start, row_length, rows, columns)

    def locate(self, dtype: DType) -> Locations:
        """Return where a kernel finds the parts. It must have the dtype of the data."""
        return Locations(address(self.data), self.device_places, self.data)


Matrices = PackedMatrices | ListedMatrices
Operand = Matrices | Submatrices


def submatrix(flat: Array, start: int, row_length: int, rows: int, columns: int) -> Array:
    """Return a view of a part of a row-major matrix that lies in a flat array."""
    return flat[start : start + rows * row_length].reshape(rows, row_length)[:, :columns]


def check_matrices(arrays: Sequence[Array], name: str) -> None:
    """Raise unless each array has two axes and a numeric dtype."""
    for number, array in enumerate(arrays):
        if array.ndim != 2:
            raise ValueError(f"{name}[{number}] has shape {array.shape}, so it is not a matrix")
        numeric_dtype(array.dtype, f"{name}[{number}]")


def concatenate_flat(arrays: tuple[Array, ...], dtype: DType) -> Array:
    """Return a flat array of that dtype, with the elements of each array in turn."""
    if not arrays:
        return np.empty(0, dtype)
    if on_gpu(arrays[0]):
        arrays = tuple(convert(each, dtype) for each in arrays)
    return namespace_of(arrays[0]).concatenate(arrays, axis=None, dtype=dtype)
