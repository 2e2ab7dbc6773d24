"""Makes Tensors of the lazy arrays that xarray opens.

Such an array is a stack of wrappers: caches, indexers and decoders, around the array of a backend. Each wrapper that is
known here becomes lazy steps, so that the workers read the stored values, and decode them as part of the next step.
Whatever is not known is left to xarray's own code, on the workers.

Zarr goes through daskmap's own reader. A netCDF file in memory, or behind a file object, is read by the client.
Variables of strings, dates and objects are not Tensors: xarray reads them on the client when they are needed.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from xarray.backends.netCDF4_ import BaseNetCDF4Array
from xarray.backends.scipy_ import ScipyArrayWrapper
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.core import indexing

from daskmap.api.inputs import asarray
from daskmap.api.tensor import Tensor, view_of
from daskmap.io.indexed import IndexedSource
from daskmap.io.opening import source_for
from daskmap.io.packing import mask, rescale
from daskmap.io.sources import PrivateSource
from daskmap.io.urls import is_url, redact
from daskmap.io.zarr.arrays import ZarrSource
from daskmap.kernels.checks import is_numeric, numeric_dtype
from daskmap.program.box import Shape
from daskmap.program.values import View

_TRANSPARENT_WRAPPERS = ("ImplicitToExplicitIndexingAdapter", "MemoryCachedArray", "CopyOnWriteArray")
_CONVERTING_WRAPPERS = ("BoolTypeArray", "NativeEndiannessArray")
"""These are private to xarray, so they go by their names. One that is renamed is then only slower."""


def is_lazy(array: Any) -> bool:
    """Return whether it is one of xarray's wrappers."""
    return isinstance(array, indexing.ExplicitlyIndexed | indexing.ImplicitToExplicitIndexingAdapter)


def tensor_of(array: Any, chunks: Shape) -> Tensor:
    """Return the Tensor of a lazy array of numbers. `chunks` stand in for those of a file that does not tell."""
    kind = type(array).__name__
    inner: Any = getattr(array, "array", None)
    if isinstance(array, ZarrArrayWrapper):
        return _read_zarr(array.get_array())
    if isinstance(array, indexing.NumpyIndexingAdapter):
        return asarray(inner)
    if is_lazy(inner) and is_numeric(inner.dtype):
        if kind in _TRANSPARENT_WRAPPERS:
            return tensor_of(inner, chunks)
        if kind in _CONVERTING_WRAPPERS:
            return tensor_of(inner, chunks).astype(array.dtype)
        if kind == "LazilyIndexedArray":
            return _index_each_axis(tensor_of(inner, chunks), array.key.tuple)
        if kind == "_ElementwiseFunctionArray" and (decoder := lazy_decoder(array.func)):
            return decoder(tensor_of(inner, chunks))
    return _read_through_xarray(array, chunks)


def lazy_decoder(function: Callable[..., Any]) -> Callable[[Tensor], Tensor] | None:
    """Return the lazy form of one of xarray's functions that mask and scale, or None for any other function."""
    if not isinstance(function, partial) or function.args:
        return None
    name = f"{function.func.__module__}.{getattr(function.func, '__name__', '')}"
    match name, function.keywords:
        case "xarray.coding.variables._apply_mask", {
            "encoded_fill_values": fill_values,
            "decoded_fill_value": replacement,
            "dtype": dtype,
            **others,
        } if not others and is_numeric(np.dtype(dtype)):
            native = numeric_dtype(dtype, name)
            return lambda tensor: Tensor(mask(view_of(tensor), fill_values, replacement, native))
        case "xarray.coding.variables._scale_offset_decoding", {
            "scale_factor": scale_factor,
            "add_offset": add_offset,
            "dtype": dtype,
            **others,
        } if not others:
            native = numeric_dtype(dtype, name)
            return lambda tensor: Tensor(rescale(view_of(tensor), scale_factor, add_offset, native))
        case "numpy.asarray", {"dtype": dtype}:
            return lambda tensor: tensor.astype(dtype)
    return None


def _index_each_axis(tensor: Tensor, key: Sequence[Any]) -> Tensor:
    """Apply an outer index, whose entries are integers, slices and arrays of one dimension."""
    for axis in reversed(range(len(key))):
        entry = key[axis]
        extent = tensor.shape[axis]
        if not (isinstance(entry, slice) and range(extent)[entry] == range(extent)):
            tensor = tensor[(*[slice(None)] * axis, entry)]
    return tensor


def _read_zarr(array: Any) -> Tensor:
    """Return a Tensor of the stored values, which stays readable when the store is appended to."""
    source = source_for(array, None)
    return Tensor(View.of(replace(source, may_grow=True) if isinstance(source, ZarrSource) else source))


def _read_through_xarray(array: Any, chunks: Shape) -> Tensor:
    """Return a Tensor whose boxes the array itself reads: on the workers, unless its file is in this process."""
    dtype = numeric_dtype(array.dtype, "the variable")
    name = getattr(array, "variable_name", None)
    sliceable = indexing.ImplicitToExplicitIndexingAdapter(array, indexing.BasicIndexer)
    path = type(array).__name__
    if isinstance(array, BaseNetCDF4Array | ScipyArrayWrapper):
        path = path_of(array.datastore)
        chunks = _netcdf_chunks(array)
    if not path or not all(array.shape):
        return Tensor(View.of(PrivateSource(array.shape, dtype, name, sliceable)))
    if len(chunks) != len(array.shape):
        chunks = (1,) * len(array.shape)
    within_extents = tuple(map(min, chunks, array.shape))
    return Tensor(View.of(IndexedSource(array.shape, dtype, name, path, within_extents, sliceable)))


def path_of(datastore: Any) -> str:
    """Return the path or the URL of an open netCDF file. It is empty for one in memory, or behind a file object."""
    arguments = getattr(datastore._manager, "_args", ())
    if not arguments or not isinstance(arguments[0], str | os.PathLike):
        return ""
    path = os.fsdecode(arguments[0])
    if is_url(path):
        return redact(path)
    return os.path.abspath(path) if os.path.exists(path) else ""


def _netcdf_chunks(array: Any) -> Shape:
    """Return the chunks of a netCDF variable. A contiguous one can be read anywhere, so its chunks are elements."""
    chunks = None
    if isinstance(array, BaseNetCDF4Array):
        variable = array.get_array()
        chunks = variable.chunking() if "chunking" in dir(type(variable)) else variable.chunks
    return tuple(chunks) if isinstance(chunks, list | tuple) else (1,) * len(array.shape)
