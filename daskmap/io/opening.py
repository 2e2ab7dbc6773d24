"""Finds the Source for whatever a user passes: an array of some library, or a path."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.io.dask_arrays import DaskSource
from daskmap.io.hdf5 import hdf5_source
from daskmap.io.libraries import is_instance
from daskmap.io.npy import npy_source
from daskmap.io.other_formats import refuse_other_formats
from daskmap.io.packing import decode_view
from daskmap.io.remote.filesystems import is_in_memory, open_url
from daskmap.io.sources import ArraySource, PrivateSource
from daskmap.io.urls import check_no_storage_options, is_url
from daskmap.io.zarr.arrays import LocalZarrSource, ZarrSource, open_zarr
from daskmap.io.zarr.checkpoints import form_in
from daskmap.io.zarr.chunks import largest_chunk
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.values import Source, View


def array_view(data: Any, name: str | None, decode: bool | None) -> View:
    """Return the expression of a dense array, whose values are unpacked if `decode` says so."""
    return decode_view(View.of(source_for(data, name)), data, decode)


def source_for(data: Any, name: str | None) -> Source:
    """Return the source for a dense array of NumPy, CuPy, Dask, Zarr or h5py, or for what NumPy can convert."""
    what = name or "the array"
    is_dask = is_instance(data, "dask.array", "Array")
    _check_is_dense_array(data, what, is_dask)
    if is_dask:
        if np.isnan(data.shape).any():
            raise ValueError(f"{what} has chunks of unknown size. Call compute_chunk_sizes() on it first.")
        return DaskSource.of(data, numeric_dtype(data.dtype, what), name, _find_file_source)
    if source := _find_file_source(data, name):
        return source
    array = data if on_gpu(data) else np.asarray(data)
    return ArraySource(array.shape, numeric_dtype(array.dtype, what), name, array)


def _check_is_dense_array(data: Any, what: str, is_dask: bool) -> None:
    """Refuse the things that people mistake for a dense array, each with its remedy."""
    sample = data._meta if is_dask else data
    if isinstance(sample, np.ma.MaskedArray):
        raise TypeError(f"{what} is masked, and daskmap has no masks. Call filled() on it first.")
    if hasattr(sample, "nnz"):
        remedy = "Compute it, and give the sparse array itself." if is_dask else "Call todense() on it first."
        raise TypeError(f"{what} is sparse ({type(data).__name__}), where only a dense array will do. {remedy}")
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"{data!r} is not an array. To read a file, use daskmap.load().")
    if is_instance(data, "zarr", "Group") or is_instance(data, "h5py", "Group"):
        raise TypeError(f"{what} is a group. Give one of its arrays: {', '.join(sorted(data.keys())[:10])}")


def _find_file_source(data: Any, name: str | None) -> Source | None:
    """Return the source for a Zarr array or an HDF5 dataset, and None for anything else."""
    if is_instance(data, "zarr", "Array"):
        return _zarr_source(data, name)
    if is_instance(data, "h5py", "Dataset"):
        return hdf5_source(data, name)
    return None


def file_view(path: str, storage_options: Mapping[str, Any] | None, decode: bool | None) -> View:
    """Return the expression of a .npy file, or of a Zarr array at a path or a URL."""
    if "::" in path:  # fsspec would take it for a chain of URLs.
        path = path.removeprefix("file://")
    if is_url(path):
        from daskmap.io.remote.arrays import open_remote_zarr

        return array_view(open_remote_zarr(open_url(path, storage_options)), None, decode)
    check_no_storage_options(path, storage_options)
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return array_view(open_zarr(path, path), None, decode)
    refuse_other_formats(path)
    return View.of(npy_source(path))


def written_source_at(location: str) -> Source:
    """Return the source for an array that daskmap has just written, and that therefore lacks no chunk."""
    source = file_view(location, None, decode=False).value
    assert isinstance(source, Source)
    return replace(source, is_complete=True) if isinstance(source, ZarrSource) else source


def _zarr_source(array: Any, name: str | None) -> Source:
    """Return the source that suits the array's store. One that the workers could not open is read by the client."""
    from zarr.storage import FsspecStore, LocalStore, ObjectStore

    dtype = numeric_dtype(array.dtype, name or "the Zarr array")
    if isinstance(array.store, LocalStore):
        path = os.path.abspath(array.store.root / array.path)
        label = name or Path(path).name
        return LocalZarrSource(
            array.shape, dtype, label, path, largest_chunk(array), form=form_in(array.attrs, array.shape, path)
        )
    if isinstance(array.store, FsspecStore | ObjectStore) and not is_in_memory(array.store):
        from daskmap.io.remote.arrays import RemoteZarrSource
        from daskmap.io.remote.store import Remote

        remote = Remote.of(array.store, array.path)
        label = name or remote.label.rpartition("/")[2]
        chunks = largest_chunk(array)
        form = form_in(array.attrs, array.shape, remote.label)
        return RemoteZarrSource(array.shape, dtype, label, remote.label, chunks, remote, form=form)
    return PrivateSource(array.shape, dtype, name, array)
