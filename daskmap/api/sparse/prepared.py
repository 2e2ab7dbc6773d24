"""A sparse tensor, laid out once and multiplied often."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from daskmap.api.sparse.array import SparseArray
from daskmap.api.sparse.tensor import sparse_of
from daskmap.api.sparse.ttm import check_factor
from daskmap.api.tensor import TensorLike, view_of
from daskmap.formatting import format_count
from daskmap.io.sparse.inputs import FrozenEntries, ReferencedEntries
from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import device_of, is_sparse, namespace, on_gpu
from daskmap.kernels.checks import check_current, check_writable, numeric_dtype, plain_array
from daskmap.kernels.sparse import multiply
from daskmap.kernels.sparse.choice import Features, Method, choose_method, forced_method, parse_method
from daskmap.kernels.sparse.tile import Operand, SparseTile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array, DType


class Ttm:
    """The eager form of `daskmap.ttm`, with the sparse tensor laid out once for one mode.

    Call it with a NumPy or CuPy matrix, and it runs where that matrix is.

    Parameters
    ----------
    t : sparse array, sparse Tensor or SparseArray
        The tensor, whose values are taken as they are now. A Tensor must be an input, as from `daskmap.load`, and not
        the result of an operation.
    mode : int
        The sparse axis to multiply along.
    method : {"hierarchical", "unfolded", "coordinate"}, optional
        The kernel. By default one is picked for each matrix.

    Examples
    --------
    >>> import scipy.sparse
    >>> from daskmap.prepared import Ttm
    >>> product = Ttm(scipy.sparse.coo_array([[0, 0], [1, 2], [0, 4]]), mode=1)
    >>> product
    <Ttm along mode 1 of shape (3, 2), with 2 fibres>
    >>> product(np.array([[1], [10]])).todense()
    array([[ 0],
           [21],
           [40]])
    """

    def __init__(self, t: TensorLike, mode: int, *, method: str | None = None) -> None:
        sparse = sparse_of(t) if is_sparse(t) else view_of(t)
        self._method = parse_method(method)
        if not isinstance(sparse, Sparse) or not isinstance(sparse.entries, FrozenEntries | ReferencedEntries):
            raise TypeError("t must be a sparse array, a loaded file or a SparseArray. For any other, use daskmap.ttm.")
        self._shape = sparse.shape
        self._mode = normalize_axis_index(mode, len(sparse.shape), "mode")
        if self._mode not in sparse.sparse_axes:
            raise ValueError(f"axis {self._mode} is dense, so there is no layout to prepare. Use daskmap.ttm.")

        # Sorted with the mode last, the entries of each fibre are neighbours.
        self._kept_axes = tuple(axis for axis in sparse.sparse_axes if axis != self._mode)
        order = tuple(sparse.axes[axis] for axis in (*self._kept_axes, self._mode))
        contents = sparse.entries.contents
        self._pattern, _ = contents.pattern.transpose(order)
        self._fibres, self._result_pattern = self._pattern.fibres(len(self._kept_axes))

        # The values and the factor both get an axis for each dense one of the result.
        dense_axes = [axis for axis in range(len(self._shape)) if axis not in self._kept_axes]
        self._rank_axis = 1 + dense_axes.index(self._mode)
        """The axis of the result's data that runs along the factor's columns."""
        block_axes = [1 + sparse.axes[axis] - len(order) for axis in dense_axes if axis != self._mode]
        values = contents.values_by(order).transpose(0, *block_axes)
        self._values = np.expand_dims(values, self._rank_axis)
        self._tables_on_devices: dict[tuple[int | None, DType, bool], tuple[SparseTile, Array, Array]] = {}

    @property
    def fibres(self) -> int:
        """The number of fibres along the mode that are not empty. The result has a block for each."""
        return len(self._fibres)

    def __repr__(self) -> str:
        return f"<Ttm along mode {self._mode} of shape {self._shape}, with {format_count(self.fibres, 'fibre')}>"

    def method_for(self, u: Array) -> str:
        """Return the name of the kernel that a call with this matrix takes.

        Parameters
        ----------
        u : NumPy or CuPy array
            The matrix. Only its shape, dtype and device count.

        Returns
        -------
        {"hierarchical", "unfolded", "coordinate"}
            Any dtype but float32 and float64 unfolds, whatever `method` was given.

        Examples
        --------
        >>> import scipy.sparse
        >>> from daskmap.prepared import Ttm
        >>> product = Ttm(scipy.sparse.eye_array(3, dtype=int), mode=1, method="coordinate")
        >>> print(product.method_for(np.ones((3, 2), "float64")))
        coordinate
        >>> print(product.method_for(np.ones((3, 2), "int64")))
        unfolded
        """
        return forced_method(self._method, self._working_dtype(u)) or choose_method(self._features(u), on_gpu(u))

    def __call__(self, u: Array, *, out: SparseArray | Array | None = None) -> SparseArray:
        """Multiply the tensor by a matrix along the mode.

        Parameters
        ----------
        u : NumPy or CuPy array, shape (t.shape[mode], rank)
            The matrix.
        out : SparseArray or array, optional
            Where to put the values: an earlier result, or an array like its `data`.

        Returns
        -------
        SparseArray
            The product, on the device of `u`. It is dense along the mode.

        Examples
        --------
        >>> import scipy.sparse
        >>> from daskmap.prepared import Ttm
        >>> product = Ttm(scipy.sparse.coo_array([[0, 0], [1, 2]]), mode=1)
        >>> y = product(np.ones((2, 3)))
        >>> product(np.full((2, 3), 10.0), out=y).data
        array([[30., 30., 30.]])
        """
        u = plain_array(u, "u", "; or use daskmap.ttm")
        numeric_dtype(u.dtype, "u")
        check_factor(u.shape, self._shape, self._mode)
        check_current(device_of(u))
        method = Method(self.method_for(u))
        working = self._working_dtype(u)
        tile, values, columns = self._tables(u, working, has_rows=method is Method.COORDINATE)
        row_shape = tuple(u.shape[1] if axis == self._rank_axis else 1 for axis in range(1, values.ndim))
        operands = [Operand(values), Operand(u.reshape(len(u), *row_shape), columns)]

        dtype = np.result_type(self._values.dtype, u.dtype)
        if out is None:
            data = multiply(method, tile, operands, working)
            return SparseArray(self._result_pattern, convert(data, dtype), self._kept_axes)

        block_shape = np.broadcast_shapes(values.shape[1:], row_shape)
        target = self._check_out(out, u, (self.fibres, *block_shape), dtype)
        suits_the_kernel = target.flags.c_contiguous and dtype == working
        if suits_the_kernel and not namespace(on_gpu(u)).may_share_memory(target, u):
            multiply(method, tile, operands, working, target)
        else:
            copy(multiply(method, tile, operands, working), target)
        if isinstance(out, SparseArray):
            return out
        return SparseArray(self._result_pattern, out, self._kept_axes)

    def _working_dtype(self, u: Array) -> DType:
        return working_dtype(np.result_type(self._values.dtype, u.dtype))

    def _features(self, u: Array) -> Features:
        """Return the figures from which the decision tree picks a kernel."""
        row_elements = math.prod(self._values.shape[1:]) * u.shape[1]
        row_bytes = row_elements * self._working_dtype(u).itemsize
        return Features.of(self._pattern, self._fibres, len(u), row_bytes)

    def _tables(self, u: Array, dtype: DType, has_rows: bool) -> tuple[SparseTile, Array, Array]:
        """Return the fibres, the values and their coordinates along the mode, copied once to the device of `u`."""
        key = (device_of(u), dtype, has_rows)
        if key not in self._tables_on_devices:
            gpu = on_gpu(u)
            rows = to_device(self._fibres.rows, gpu) if has_rows else None
            ends = to_device(self._fibres.ends, gpu)
            tile = SparseTile(self._fibres.entries, ends, rows, first_row=0, has_empty=False)
            values = to_device(np.ascontiguousarray(self._values, dtype), gpu)
            columns = to_device(self._pattern.coords[-1], gpu)
            self._tables_on_devices[key] = (tile, values, columns)
        return self._tables_on_devices[key]

    def _check_out(self, out: Any, u: Array, shape: Shape, dtype: DType) -> Array:
        """Return the array of `out`, after checking that the result's data can be written to it."""
        if isinstance(out, SparseArray):
            if out.sparse_axes != self._kept_axes or not out._pattern.matches(self._result_pattern):
                raise ValueError("out has other fibres than this product. Give one of its own earlier results.")
            out = out.data
        out = plain_array(out, "out", "; or an earlier result")
        if out.dtype != dtype or device_of(out) != device_of(u):
            raise TypeError(f"out must be an earlier result or an array, of dtype {dtype} and on the device of u")
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, and the result's data has {shape}")
        check_writable(out)
        return out
