"""The matrices of one operand: end to end in one array, or each in its own."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from daskmap.kernels.arrays import address, device_of, moved, namespace_of, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import load, processor
from daskmap.kernels.codegen.ir import Function
from daskmap.kernels.gemm_batch.arguments import Located
from daskmap.kernels.gemm_batch.shapes import Shapes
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
        return Packed(self.data.astype(dtype, order="C"), self.shapes)

    def located(self, dtype: DType) -> Located:
        data, shapes = self.packed(dtype).data, self.shapes
        if (places := shapes.places.get(key := (dtype.itemsize, device_of(data)))) is None:
            table = np.column_stack([shapes.offsets[:-1], shapes.table[:, 1], np.ones(len(shapes), np.int64)])
            places = shapes.places[key] = moved(table * dtype.itemsize, on_gpu(data))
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
    """Whether all have that dtype, and contiguous rows or columns."""

    @classmethod
    def of(cls, arrays: tuple[Array, ...], name: str) -> "Listed":
        """Of plain NumPy arrays, or of CuPy arrays on one device."""
        headers = _cupy_headers(arrays) if arrays and on_gpu(arrays[0]) else _numpy_headers(arrays)
        if (is_wrong := headers[:, _RANK] != 2).any():
            n = int(is_wrong.argmax())
            raise ValueError(f"{name}[{n}] has shape {arrays[n].shape}, so it is not a matrix")
        kinds = headers[:, _DTYPE]
        dtypes = {each.dtype for each in (arrays if (kinds != kinds[:1]).any() else arrays[:1])} or {np.dtype(float)}
        if any(each.kind not in "biufc" for each in dtypes):
            n = next(n for n, each in enumerate(arrays) if each.dtype.kind not in "biufc")
            raise TypeError(f"{name}[{n}] has dtype {arrays[n].dtype}, which is not a number's")
        dtype, extents, places = np.result_type(*dtypes), headers[:, _EXTENTS], headers[:, _PLACE].copy()
        places[:, 1:][extents <= 1] = dtype.itemsize
        is_plain = dtypes == {dtype} and ((places[:, 1] == dtype.itemsize) | (places[:, 2] == dtype.itemsize)).all()
        return cls(arrays, Shapes.of(extents), dtype, places, bool(is_plain))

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
        return Located(0, moved(self.places, self.device is not None), self.arrays)

    def may_overlap(self, other: Array) -> bool:
        reaches = (self.shapes.table - 1) * self.places[:, 1:]
        first, last = (self.places[:, 0] + bound(reaches, 0).sum(axis=1) for bound in (np.minimum, np.maximum))
        return bool(((first < address(other) + other.nbytes) & (last >= address(other))).any())


Matrices = Packed | Listed


def end_to_end(arrays: tuple[Array, ...], dtype: DType) -> Array:
    return namespace_of(arrays[0]).concatenate(arrays, axis=None, dtype=dtype) if arrays else np.empty(0, dtype)


_PLACE, _EXTENTS, _RANK, _DTYPE, _FIELDS = slice(0, 3), slice(3, 5), 5, 6, 7
"""The columns of a table of headers. Arrays whose dtypes differ have different numbers there."""


def _cupy_headers(arrays: tuple[Array, ...]) -> Ints:
    rows = [(x.data.ptr, *(x.strides + x.shape if x.ndim == 2 else (0,) * 4), x.ndim, x.dtype.num) for x in arrays]
    return np.array(rows, np.int64)


def _numpy_headers(arrays: tuple[Array, ...]) -> Ints:
    """Python takes longer to ask an array for these than a small product takes."""
    objects, headers = np.fromiter(arrays, object, len(arrays)), np.zeros((len(arrays), _FIELDS), np.int64)
    load(_header_reader(), processor())(slots([len(arrays), address(objects), address(headers)]))
    return headers


@cache
def _header_reader() -> str:
    """Reads the fields of `PyArrayObject`, whose layout is part of NumPy's stable ABI."""
    code = Function()
    count, objects, headers = code.next_slot(), code.next_slot("ptr"), code.next_slot("ptr")
    with code.loop(0, count) as number:
        array, header = (objects + 8 * number).load("ptr") + object.__basicsize__, headers + 8 * _FIELDS * number
        data, rank, extents, strides, _, dtype = (array + 8 * field for field in range(6))
        header.store(data.load("i64"))
        (header + 8 * _DTYPE).store(dtype.load("i64"))
        (header + 8 * _RANK).store(rank := rank.load("i32").to("sext", "i64"))
        with code.if_less(1, rank):
            (header + 8).store(strides.load("ptr").load("[2 x i64]"))
            (header + 8 * _EXTENTS.start).store(extents.load("ptr").load("[2 x i64]"))
    return str(code)
