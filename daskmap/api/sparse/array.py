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
    """A dense block of values at each of some coordinates along its sparse axes. Made by computing a sparse Tensor.

    If all its axes are sparse, the blocks are single numbers, and it is in coordinate format. `daskmap.asarray` takes
    it as an input again.

    Examples
    --------
    >>> import scipy.sparse
    >>> t = scipy.sparse.coo_array([[0, 0], [1, 2], [0, 0], [0, 3]])
    >>> y = dm.ttm(t, np.ones((2, 3)), mode=1).compute()
    >>> y
    <daskmap.SparseArray shape=(4, 3) dtype=float64 nnz=6 sparse_axes=(0,)>
    >>> y.coords
    array([[1, 3]])
    >>> y.data
    array([[3., 3., 3.],
           [3., 3., 3.]])
    """

    def __init__(self, pattern: Pattern, data: Array, sparse_axes: Order) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError("a SparseArray comes from compute(). For an input, use scipy.sparse.coo_array.")
        self._pattern = pattern
        self._data = data
        self._sparse_axes = sparse_axes

    @property
    def sparse_axes(self) -> tuple[int, ...]:
        """The axes along which only some coordinates have a block. The blocks span the other axes."""
        return self._sparse_axes

    @property
    def data(self) -> Array:
        """The array of the blocks. Its first axis counts them, and its later axes are the dense ones, in order."""
        return self._data

    @data.setter
    def data(self, values: Array) -> None:
        self._data[...] = values

    @cached_property
    def coords(self) -> NDArray[np.int64]:
        """The coordinates from 0: a row for each sparse axis and a column for each block, in lexicographic order."""
        coords = self._pattern.coords.astype(np.int64)
        coords.flags.writeable = False
        return coords

    @property
    def _storage_order(self) -> list[int]:
        """The axes as they are stored: the sparse ones, and then the dense ones."""
        dense_axes = [axis for axis in range(self.ndim) if axis not in self.sparse_axes]
        return [*self.sparse_axes, *dense_axes]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, sparse or dense."""
        stored_shape = self._pattern.extents + self.data.shape[1:]
        return tuple(stored_shape[position] for position in np.argsort(self._storage_order))

    @property
    def ndim(self) -> int:
        """The number of axes, sparse and dense."""
        return len(self.sparse_axes) + self.data.ndim - 1

    @property
    def dtype(self) -> DType:
        """The NumPy type of the values."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of values that it stores, any zeros among them included."""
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
        """Return it as a dense array, on the device of `data`.

        Returns
        -------
        array
            A NumPy or a CuPy array, with zeros where nothing is stored.

        Raises
        ------
        DoesNotFit
            If a NumPy array would be too large for this process.

        Examples
        --------
        >>> import scipy.sparse
        >>> y = (2 * dm.asarray(scipy.sparse.eye_array(2))).compute()
        >>> y.todense()
        array([[2., 0.],
               [0., 2.]])
        """
        if not on_gpu(self.data):
            check_client_memory(math.prod(self.shape) * self.dtype.itemsize, "Use tocoo() instead.")
        dense = namespace_of(self.data).zeros(self.shape, self.dtype)
        # An extra axis of extent 1 gives the index an array, even if no axis is sparse.
        target = dense.transpose(self._storage_order)[None]
        coords = (np.zeros(len(self.data), np.int8), *self._pattern.coords)
        index = tuple(to_device(row, on_gpu(dense)) for row in coords)
        target[index] = self.data
        return dense

    def tocoo(self) -> "SparseArray":
        """Return it in coordinate format, with every axis sparse, on the host.

        Returns
        -------
        SparseArray
            Its `coords` have shape `(ndim, nnz)`, and its `data` has shape `(nnz,)`.

        Examples
        --------
        >>> import scipy.sparse
        >>> t = scipy.sparse.coo_array([[0, 0], [1, 2]])
        >>> coo = dm.ttm(t, np.ones((2, 3)), mode=1).compute().tocoo()
        >>> scipy.sparse.coo_array((coo.data, tuple(coo.coords)), coo.shape).toarray()
        array([[0., 0., 0.],
               [3., 3., 3.]])
        """
        data = to_device(self.data, gpu=False)
        if data.ndim == 1:
            return SparseArray(self._pattern, data, self.sparse_axes)
        block_count, *block_shape = data.shape
        rows = [np.repeat(row, math.prod(block_shape)) for row in self._pattern.coords]
        rows += [np.tile(row.ravel(), block_count) for row in np.indices(block_shape)]
        coords = [rows[position] for position in np.argsort(self._storage_order)]
        pattern, values = Pattern.of(coords, data.ravel(), self.shape)
        return SparseArray(pattern, values, tuple(range(self.ndim)))
