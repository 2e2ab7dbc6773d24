"""Computed sparse and semi-sparse tensors."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from daskmap.api.arguments import densify_error
from daskmap.kernels.arrays import namespace_of, on_gpu
from daskmap.kernels.transfer import to_device
from daskmap.ops.sparse.entries import is_compact
from daskmap.program.op import Array, DType
from daskmap.program.pattern import Order, Pattern
from daskmap.runtime.free_memory import check_client_memory


class SparseArray:
    """A dense block of values at each of some places along its sparse axes. Made by computing a sparse Tensor.

    If all its axes are sparse, the blocks are single numbers, and it is in coordinate format.
    """

    def __init__(self, pattern: Pattern, data: Array, sparse_axes: Order) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError("a SparseArray comes from compute(). For an input, use scipy.sparse.coo_array.")
        self._pattern, self._data, self._sparse_axes = pattern, data, sparse_axes

    @property
    def sparse_axes(self) -> tuple[int, ...]:
        return self._sparse_axes

    @property
    def data(self) -> Array:
        """The blocks. Its later axes are the dense ones, in order."""
        return self._data

    @data.setter
    def data(self, values: Array) -> None:
        self._data[...] = values

    @cached_property
    def coords(self) -> NDArray[np.int64]:
        """A row for each sparse axis and a column for each block, from 0 and in lexicographic order."""
        coords = self._pattern.coords.astype(np.int64)
        coords.flags.writeable = False
        return coords

    @property
    def _stored(self) -> list[int]:
        return [*self.sparse_axes, *(axis for axis in range(self.ndim) if axis not in self.sparse_axes)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self._pattern.extents + self.data.shape[1:])[n] for n in np.argsort(self._stored))

    @property
    def ndim(self) -> int:
        return len(self.sparse_axes) + self.data.ndim - 1

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The values that it stores, any zeros among them included."""
        return self.data.size

    def __repr__(self) -> str:
        facts = f"shape={self.shape} dtype={self.dtype} nnz={self.nnz} sparse_axes={self.sparse_axes}"
        return f"<daskmap.SparseArray {facts}>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        is_all_sparse = self.ndim == len(self.sparse_axes) > 0
        if is_all_sparse or not is_compact(self._pattern.extents, self.data.shape[1:], self.nnz):
            raise densify_error(self.shape)
        if copy is False:
            raise ValueError("a SparseArray cannot become a NumPy array without a copy")
        return np.asarray(self.todense(), dtype)

    def todense(self) -> Array:
        """On the device of `data`."""
        if not on_gpu(self.data):
            check_client_memory(math.prod(self.shape) * self.dtype.itemsize, "Use tocoo() instead.")
        dense = namespace_of(self.data).zeros(self.shape, self.dtype)
        places = (np.zeros(len(self.data), np.int8), *self._pattern.coords)
        dense.transpose(self._stored)[None][tuple(to_device(each, on_gpu(dense)) for each in places)] = self.data
        return dense

    def tocoo(self) -> "SparseArray":
        """With every axis sparse, on the host: `coords` has shape (ndim, nnz), and `data` (nnz,)."""
        data = to_device(self.data, gpu=False)
        if data.ndim == 1:
            return SparseArray(self._pattern, data, self.sparse_axes)
        count, *block = data.shape
        rows = [np.repeat(row, math.prod(block)) for row in self._pattern.coords]
        rows += [np.tile(row.ravel(), count) for row in np.indices(block)]
        coords = [rows[n] for n in np.argsort(self._stored)]
        return SparseArray(*Pattern.of(coords, data.ravel(), self.shape), tuple(range(self.ndim)))
