"""Sources over users' arrays and functions."""

import itertools
import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.simple import checked
from daskmap.program.box import Box, Layout, Slices, shape_of, slices_of
from daskmap.program.op import Array, DType
from daskmap.program.values import Origin, Source


def numeric_dtype(given: Any, what: str) -> DType:
    dtype = np.dtype(given)
    if dtype.kind not in "biufc":
        raise TypeError(f"{what} has dtype {dtype}; daskmap takes bool, integers, floats and complex numbers")
    return np.dtype(dtype.type)  # In the machine's byte order.


@dataclass(frozen=True, eq=False, repr=False)
class ArraySource(Source):
    """A reference to a NumPy or CuPy array, read afresh at each run."""

    array: Array

    @property
    def origin(self) -> Origin:
        return Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        address = self.array.data.ptr if on_gpu(self.array) else self.array.ctypes.data
        return address, self.shape, self.array.strides, self.array.dtype

    def cropped(self, box: Box) -> Source:
        return replace(self, shape=shape_of(box), array=self.array[slices_of(box)])

    def read(self, box: Box) -> Array:
        return self.array[(*slices_of(box), ...)].astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class FunctionSource(Source):
    function: Callable[[Slices], Array]
    offsets: tuple[int, ...]

    @property
    def origin(self) -> Origin:
        return Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return id(self.function), self.shape, self.dtype, self.offsets

    def cropped(self, box: Box) -> Source:
        offsets = tuple(offset + axis.start for offset, axis in zip(self.offsets, box, strict=True))
        return replace(self, shape=shape_of(box), offsets=offsets)

    def read(self, box: Box) -> Array:
        slices = tuple(slice(at + axis.start, at + axis.stop) for at, axis in zip(self.offsets, box, strict=True))
        made = self.function(slices)
        maker = f"from_function({getattr(self.function, '__name__', 'f')}), given {slices},"
        return checked(made if on_gpu(made) else np.asarray(made), shape_of(box), self.dtype, maker)


@dataclass(frozen=True, eq=False, repr=False)
class DaskSource(Source):
    """A dask.array. If it is persisted on the cluster, the runtime finds its chunks and treats them as tiles."""

    array: Any

    @property
    def origin(self) -> Origin:
        return Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return self.array.name

    def part(self, box: Box) -> Any:
        return self.array[slices_of(box)] if box else self.array


def chunk_layout(array: Any) -> Layout:
    """A dask.array's non-empty chunks as tiles, all on device 0."""
    cuts = tuple(tuple(dict.fromkeys(map(int, itertools.accumulate(axis, initial=0)))) for axis in array.chunks)
    return Layout(cuts, ((0,),) * math.prod(len(axis) - 1 for axis in cuts), tuple(range(len(cuts))))


def source_for(data: Any, name: str | None) -> Source:
    what = name or "the array"
    dask_array = sys.modules.get("dask.array")
    is_dask = dask_array is not None and isinstance(data, dask_array.Array)
    if isinstance(data._meta if is_dask else data, np.ma.MaskedArray):
        raise TypeError(f"{what} is masked, and daskmap has no masks. Call filled() on it first.")
    if hasattr(data._meta if is_dask else data, "nnz"):
        raise TypeError(f"{what} is sparse ({type(data).__name__}), and daskmap takes only dense arrays")
    if is_dask:
        if np.isnan(data.shape).any():
            raise ValueError(f"{what} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        # A dask.array can be assigned to in place; copy() only takes the graph as it stands now.
        return DaskSource(tuple(map(int, data.shape)), numeric_dtype(data.dtype, what), name, data.copy())
    array = data if on_gpu(data) else np.asarray(data)
    return ArraySource(array.shape, numeric_dtype(array.dtype, what), name, array)
