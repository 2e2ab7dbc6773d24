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
from daskmap.io.sparse.inputs import Frozen, Referred
from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import device_of, is_sparse, namespace, on_gpu
from daskmap.kernels.checks import check_current, check_writable, numeric_dtype, plain_array
from daskmap.kernels.sparse import multiply
from daskmap.kernels.sparse.choice import Features, Method, chosen, forced, method_named
from daskmap.kernels.sparse.tile import Operand, Tile
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.ops.sparse.entries import Sparse
from daskmap.program.box import Shape
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array, DType


class Ttm:
    """`ttm` on a NumPy or CuPy matrix, with the sparse tensor laid out once for that mode."""

    def __init__(self, t: TensorLike, mode: int, *, method: str | None = None) -> None:
        """`t` is a sparse input or a `SparseArray`. Its values are taken as they are now."""
        sparse = sparse_of(t) if is_sparse(t) else view_of(t)
        self._method = method_named(method)
        if not isinstance(sparse, Sparse) or not isinstance(sparse.entries, Frozen | Referred):
            raise TypeError("t must be a sparse array, a loaded file or a SparseArray. For any other, use daskmap.ttm.")
        self._shape, self._mode = sparse.shape, normalize_axis_index(mode, len(sparse.shape), "mode")
        if self._mode not in sparse.sparse_axes:
            raise ValueError(f"axis {self._mode} is dense, so there is no layout to prepare. Use daskmap.ttm.")
        self._kept = tuple(axis for axis in sparse.sparse_axes if axis != self._mode)
        order, contents = tuple(sparse.axes[axis] for axis in (*self._kept, self._mode)), sparse.entries.contents
        self._pattern, _ = contents.pattern.transposed(order)
        self._fibres, self._heads = self._pattern.fibres(len(self._kept))

        # The values and the factor both get an axis for each dense one of the result.
        dense = [axis for axis in range(len(self._shape)) if axis not in self._kept]
        self._place = 1 + dense.index(self._mode)
        blocks = (1 + sparse.axes[axis] - len(order) for axis in dense if axis != self._mode)
        self._values = np.expand_dims(contents.values_by(order).transpose(0, *blocks), self._place)
        self._on_devices: dict[tuple[int | None, DType, bool], tuple[Tile, Array, Array]] = {}

    @property
    def fibres(self) -> int:
        """That are not empty. The result has a block for each."""
        return len(self._fibres)

    def __repr__(self) -> str:
        return f"<Ttm along mode {self._mode} of shape {self._shape}, with {format_count(self.fibres, 'fibre')}>"

    def method_for(self, u: Array) -> str:
        """The kernel that a call with this matrix takes."""
        return forced(self._method, self._working(u)) or chosen(self._features(u), on_gpu(u))

    def _working(self, u: Array) -> DType:
        return working_dtype(np.result_type(self._values.dtype, u.dtype))

    def _features(self, u: Array) -> Features:
        row_bytes = math.prod(self._values.shape[1:]) * u.shape[1] * self._working(u).itemsize
        return Features.of(self._pattern, self._fibres, len(u), row_bytes)

    def __call__(self, u: Array, *, out: SparseArray | Array | None = None) -> SparseArray:
        """The result is on the device of `u`. `out` is an earlier result, or an array like its `data`."""
        u = plain_array(u, "u", "; or use daskmap.ttm")
        numeric_dtype(u.dtype, "u")
        check_factor(u.shape, self._shape, self._mode)
        check_current(device_of(u))
        method, working = Method(self.method_for(u)), self._working(u)
        tile, values, columns = self._tables(u, working, method is Method.COORDINATE)
        block = [u.shape[1] if axis == self._place else 1 for axis in range(1, values.ndim)]
        operands = [Operand(values), Operand(u.reshape(len(u), *block), columns)]

        dtype, shape = np.result_type(self._values.dtype, u.dtype), np.broadcast_shapes(values.shape[1:], tuple(block))
        if out is None:
            made = multiply(method, tile, operands, working)
            return SparseArray(self._heads, convert(made, dtype), self._kept)
        target = self._target(out, u, (self.fibres, *shape), dtype)
        if target.flags.c_contiguous and dtype == working and not namespace(on_gpu(u)).may_share_memory(target, u):
            multiply(method, tile, operands, working, target)
        else:
            copy(multiply(method, tile, operands, working), target)
        return out if isinstance(out, SparseArray) else SparseArray(self._heads, out, self._kept)

    def _tables(self, u: Array, dtype: DType, has_rows: bool) -> tuple[Tile, Array, Array]:
        if (key := (device_of(u), dtype, has_rows)) not in self._on_devices:
            gpu, fibres = on_gpu(u), self._fibres
            rows = to_device(fibres.rows, gpu) if has_rows else None
            tile = Tile(fibres.entries, to_device(fibres.ends, gpu), rows, 0, False)
            values = to_device(np.ascontiguousarray(self._values, dtype), gpu)
            self._on_devices[key] = tile, values, to_device(self._pattern.coords[-1], gpu)
        return self._on_devices[key]

    def _target(self, out: Any, u: Array, shape: Shape, dtype: DType) -> Array:
        if isinstance(out, SparseArray):
            if out.sparse_axes != self._kept or not out._pattern.matches(self._heads):
                raise ValueError("out has other fibres than this product. Give one of its own earlier results.")
            out = out.data
        out = plain_array(out, "out", "; or an earlier result")
        if (out.dtype, device_of(out)) != (dtype, device_of(u)):
            raise TypeError(f"out must be an earlier result or an array, of dtype {dtype} and on the device of u")
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, and the result's data has {shape}")
        check_writable(out)
        return out
