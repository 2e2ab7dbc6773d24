"""Finds the Source for whatever a user passes: an array of some library, or a path."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.hdf5 import hdf5_source
from daskmap.io.lazy import DaskSource
from daskmap.io.npy import npy_source
from daskmap.io.sources import ArraySource
from daskmap.io.zarr_arrays import open_zarr, zarr_source
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.values import Source

_OTHER_FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc"), "Open it with h5py, and give a dataset to asarray()."),
    **dict.fromkeys((".txt", ".csv", ".dat"), "If it lists a sparse tensor's entries, name it .tns."),
    **dict.fromkeys((".bz2", ".xz", ".zst"), "Unpack it first."),
    ".zip": "If it is a Zarr store, unzip it, or open it with zarr and give the array to asarray().",
    ".npz": "Open it with numpy.load, and give an array to asarray().",
}


def _is(data: Any, module: str, kind: str) -> bool:
    """A library that is not imported has made no arrays."""
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], kind))


def _file_source(data: Any, name: str | None) -> Source | None:
    if _is(data, "zarr", "Array"):
        return zarr_source(data, name)
    return hdf5_source(data, name) if _is(data, "h5py", "Dataset") else None


def source_for(data: Any, name: str | None) -> Source:
    what, is_dask = name or "the array", _is(data, "dask.array", "Array")
    if isinstance(data._meta if is_dask else data, np.ma.MaskedArray):
        raise TypeError(f"{what} is masked, and daskmap has no masks. Call filled() on it first.")
    if hasattr(data._meta if is_dask else data, "nnz"):
        remedy = "Compute it, and give the sparse array itself." if is_dask else "Call todense() on it first."
        raise TypeError(f"{what} is sparse ({type(data).__name__}), where only a dense array will do. {remedy}")
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"{data!r} is not an array. To read a file, use daskmap.load().")
    if _is(data, "zarr", "Group") or _is(data, "h5py", "Group"):
        raise TypeError(f"{what} is a group. Give one of its arrays: {', '.join(sorted(data.keys())[:10])}")
    if is_dask:
        if np.isnan(data.shape).any():
            raise ValueError(f"{what} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        return DaskSource.of(data, numeric_dtype(data.dtype, what), name, _file_source)
    if source := _file_source(data, name):
        return source
    array = data if on_gpu(data) else np.asarray(data)
    return ArraySource(array.shape, numeric_dtype(array.dtype, what), name, array)


def source_at(location: str | os.PathLike[str]) -> Source:
    if "://" in (path := os.fsdecode(location)):
        return zarr_source(open_zarr(path), None)
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(path):
        return zarr_source(open_zarr(path), None)
    if (advice := _OTHER_FORMATS.get(Path(path).suffix.lower())) and os.path.exists(path):
        raise FormatError(f"load() reads .npy, .tns, .ttx, .mtx and Zarr, and {path} is none of those. {advice}")
    return npy_source(path)
