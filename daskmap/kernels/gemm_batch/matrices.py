"""The matrices of one operand: end to end in one array, or each in its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import address, device_of, namespace_of, on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.kernels.gemm_batch import headers
from daskmap.kernels.gemm_batch.arguments import Located
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous
from daskmap.program.items import Ints
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Packed:
    data: Array
    """Flat. Each matrix is in row-major order."""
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

    def packed(self, dtype: DType) -> "Packed":
        if self.data.dtype == dtype and self.data.flags.c_contiguous:
            return self
        return Packed(contiguous(self.data, dtype), self.shapes)

    def located(self, dtype: DType) -> Located:
        data, shapes = self.packed(dtype).data, self.shapes
        if (places := shapes.places.get(key := (dtype.itemsize, device_of(data)))) is None:
            table = np.column_stack([shapes.offsets[:-1], shapes.table[:, 1], np.ones(len(shapes), np.int64)])
            places = shapes.places[key] = to_device(table * dtype.itemsize, on_gpu(data))
        return Located(address(data), places, data)

    def may_overlap(self, other: Array) -> bool:
        return namespace_of(other).may_share_memory(self.data, other)


@dataclass(frozen=True, slots=True)
class Listed:
    arrays: tuple[Array, ...]
    shapes: Shapes
    dtype: DType
    places: Ints
    """The address and the two strides of each."""
    is_plain: bool
    """Whether all have that dtype, and strides that the kernel can read."""

    @classmethod
    def of(cls, arrays: tuple[Array, ...], name: str) -> "Listed":
        """Of plain NumPy arrays, or of CuPy arrays on one device."""
        found = (headers.of_cupy if arrays and on_gpu(arrays[0]) else headers.of_numpy)(arrays)
        examined = arrays[:1] if found.are_alike else arrays
        check_matrices(examined, name)
        dtypes = {each.dtype for each in examined} or {np.dtype(float)}
        dtype = np.result_type(*dtypes)
        return cls(arrays, Shapes.of(found.extents), dtype, found.places, found.are_dense and dtypes == {dtype})

    @property
    def device(self) -> int | None:
        return device_of(self.arrays[0]) if self.arrays else None

    def __getitem__(self, number: int) -> Array:
        return self.arrays[number]

    def packed(self, dtype: DType) -> Packed:
        return Packed(end_to_end(self.arrays, dtype), self.shapes)

    def located(self, dtype: DType) -> Located:
        if not (self.is_plain and dtype == self.dtype):
            return self.packed(dtype).located(dtype)
        return Located(0, to_device(self.places, self.device is not None), self.arrays)

    def may_overlap(self, other: Array) -> bool:
        reaches = (self.shapes.table - 1) * self.places[:, 1:]
        first, last = (self.places[:, 0] + bound(reaches, 0).sum(axis=1) for bound in (np.minimum, np.maximum))
        return bool(((first < address(other) + other.nbytes) & (last >= address(other))).any())


Matrices = Packed | Listed


def check_matrices(arrays: Sequence[Array], name: str) -> None:
    for n, each in enumerate(arrays):
        if each.ndim != 2:
            raise ValueError(f"{name}[{n}] has shape {each.shape}, so it is not a matrix")
        numeric_dtype(each.dtype, f"{name}[{n}]")


def end_to_end(arrays: tuple[Array, ...], dtype: DType) -> Array:
    if not arrays:
        return np.empty(0, dtype)
    if on_gpu(arrays[0]):
        arrays = tuple(convert(each, dtype) for each in arrays)
    return namespace_of(arrays[0]).concatenate(arrays, axis=None, dtype=dtype)
