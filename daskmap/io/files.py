"""Sources over files, of which each worker reads its own boxes: Zarr, HDF5 and .npy."""

import contextlib
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.chunks import is_plain, read_plain
from daskmap.io.sources import PrivateSource, numeric_dtype
from daskmap.program.box import Box, Shape, Slices, blocks, grown, shape_of, slices_of, within
from daskmap.program.op import Array
from daskmap.program.values import Origin, Source, Storage

Reader = Callable[[Slices], Array]

CHECKPOINT = {"daskmap": {"format": "checkpoint", "version": 1}}
"""The attributes of a Zarr array or group that is a checkpoint."""


@dataclass(frozen=True, eq=False, repr=False)
class FileSource(Source):
    """Opened afresh for each box, and read a block at a time, so that the memory beside the box is bounded."""

    path: str
    chunks: Shape

    origin = Origin.WORKERS

    @property
    def identity(self) -> Hashable:
        return self.path, self.shape, self.dtype

    @property
    def storage(self) -> Storage:
        return Storage(self.chunks, Storage.chunked(self._block, self.dtype).workspace)

    @property
    def _block_elements(self) -> int:
        """Enough to repay a call, yet small beside any budget that the array is streamed in."""
        return min(max(self.nbytes >> 6, 1 << 12), 1 << 21) // self.dtype.itemsize

    @property
    def _block(self) -> Shape:
        return grown(self.chunks, self.shape, self._block_elements)

    def __str__(self) -> str:
        return self.path

    def check(self) -> None:
        with self._reader():
            pass

    def stamp(self) -> Hashable:
        if not os.path.isabs(self.path):
            return object()  # Nothing vouches for a remote store.
        files = sorted(os.path.join(root, name) for root, _, names in os.walk(self.path) for name in names)
        return hash(
            tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files or [self.path]))
        )

    def read(self, box: Box) -> Array:
        tile = self._empty(shape_of(box))
        with self._reader() as read:
            for block in blocks(box, self._block):
                tile[within(block, box)] = read(slices_of(block))
        return tile

    def _empty(self, shape: Shape) -> Array:
        return np.empty(shape, self.dtype)

    def _reader(self) -> AbstractContextManager[Reader]:
        raise NotImplementedError

    def _unchanged(self, array: Any) -> Any:
        if (array.shape, array.dtype.type) != (self.shape, self.dtype.type):
            raise FormatError(
                f"{self} had shape {self.shape} and dtype {self.dtype} when it was opened, "
                f"and now has {array.shape} and {array.dtype}. Open it again."
            )
        return array


@dataclass(frozen=True, eq=False, repr=False)
class NpySource(FileSource):
    fortran_order: bool

    @property
    def _block(self) -> Shape:
        """One stretch of the file."""
        return (
            grown(self.chunks, self.shape[::-1], self._block_elements)[::-1] if self.fortran_order else super()._block
        )

    def _empty(self, shape: Shape) -> Array:
        return np.empty(shape, self.dtype, "F" if self.fortran_order else "C")

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        first = self._unchanged(_mapped(self.path))
        layout = first.dtype, "r", first.offset, first.shape, "F" if np.isfortran(first) else "C"
        # Pages count as the worker's memory while they are mapped, so each block has a map of its own.
        with open(self.path, "rb") as file:
            yield lambda slices: np.memmap(file, *layout)[slices]  # type: ignore[call-overload]


def _mapped(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        cause = "it is shorter than its header says" if "greater than file size" in str(error) else error
        raise FormatError(f"{path} is not a whole .npy file of numbers: {cause}") from None


def npy_source(path: str) -> Source:
    array = _mapped(path)
    dtype = numeric_dtype(array.dtype, path)
    return NpySource(array.shape, dtype, Path(path).name, path, (1,) * array.ndim, bool(np.isfortran(array)))


@dataclass(frozen=True, eq=False, repr=False)
class ZarrSource(FileSource):
    store: Any
    """The path, or for a remote array its StorePath."""

    def read(self, box: Box) -> Array:
        try:
            if isinstance(self.store, str) and is_plain(array := self._unchanged(open_zarr(self.store))):
                return read_plain(array, self.store, box)
            return super().read(box)
        except (RuntimeError, ValueError, EOFError) as error:  # Each codec has its own.
            error.add_note(f"A chunk of {self.store} cannot be decoded.")
            raise

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        yield self._unchanged(open_zarr(self.store)).__getitem__


def open_zarr(store: Any) -> Any:
    import zarr

    if isinstance(store, str) and os.path.isabs(store):
        os.stat(store)
    try:
        node = zarr.open(store, mode="r")
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{store} is not a finished Zarr array: {error}") from None
    is_checkpoint(node.attrs, store)
    if not isinstance(node, zarr.Array):
        members = ", ".join(sorted(node.keys())[:10]) or "nothing"
        raise FormatError(f"{store} is a Zarr group. Give the path of an array in it; it holds {members}.")
    return node


def is_checkpoint(attributes: Mapping[str, Any], place: object) -> bool:
    """Raises for one of a later version."""
    mark, ours = attributes.get("daskmap"), CHECKPOINT["daskmap"]
    if not isinstance(mark, dict) or mark.get("format") != ours["format"]:
        return False
    if (version := mark.get("version")) != ours["version"]:
        raise FormatError(f"{place} is a checkpoint of version {version}; this daskmap reads 1. Upgrade daskmap.")
    return True


def zarr_source(array: Any, name: str | None) -> Source:
    from zarr.storage import FsspecStore, LocalStore, ObjectStore

    dtype = numeric_dtype(array.dtype, name or "the Zarr array")
    if isinstance(array.store, LocalStore):
        path = store = os.path.abspath(array.store.root / array.path)
    elif isinstance(array.store, FsspecStore | ObjectStore) and "memory" not in repr(array.store).lower():
        path, store = str(array.store_path), array.store_path
    else:
        return PrivateSource(array.shape, dtype, name, array)
    chunks = tuple(max(min(length, extent), 1) for length, extent in zip(array.chunks, array.shape, strict=True))
    return ZarrSource(array.shape, dtype, name or Path(path).name, path, chunks, store)


class _OpenDataset:
    """The user's handle, which stays behind when a source is sent to a worker."""

    def __init__(self, dataset: Any = None) -> None:
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenDataset, ()


@dataclass(frozen=True, eq=False, repr=False)
class Hdf5Source(FileSource):
    dataset: str
    handle: _OpenDataset

    @property
    def identity(self) -> Hashable:
        return self.path, self.dataset, self.shape, self.dtype

    def __str__(self) -> str:
        return f"{self.dataset} in {self.path}"

    def check(self) -> None:
        self._flush()
        super().check()

    def stamp(self) -> Hashable:
        self._flush()
        return super().stamp()

    def _flush(self) -> None:
        """After it, the workers read at the path what the user's handle reads."""
        if dataset := self.handle.dataset:
            if not _is_at(dataset.file, self.path):
                raise FormatError(f"{self.path} is no longer the file that h5py has open. Open it again.")
            if dataset.file.mode != "r":
                dataset.file.flush()

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        import h5py

        if self.handle.dataset:
            yield self._unchanged(self.handle.dataset).__getitem__
            return
        try:
            file = h5py.File(self.path, rdcc_nbytes=0)
        except BlockingIOError:  # The client has it open for writing, and has flushed it.
            file = h5py.File(self.path, rdcc_nbytes=0, locking=False)
        with file:
            yield self._unchanged(file[self.dataset]).__getitem__


def _is_at(file: Any, path: str) -> bool:
    """The file may have been replaced, or the working directory changed, since it was opened."""
    if file.driver != "sec2" or not os.path.exists(path):
        return False
    return os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))


def hdf5_source(dataset: Any, name: str | None) -> Source:
    if not dataset or dataset.shape is None:
        raise ValueError(f"{name or 'the HDF5 dataset'} is in a file that is closed, or has no shape")
    dtype = numeric_dtype(dataset.dtype, name or "the HDF5 dataset")
    path, chunks = os.path.abspath(dataset.file.filename), dataset.chunks or (1,) * dataset.ndim
    if not _is_at(dataset.file, path) or dataset.name is None or not math.prod(dataset.shape):
        return PrivateSource(dataset.shape, dtype, name, dataset)
    label = name or dataset.name.rpartition("/")[2]
    return Hdf5Source(dataset.shape, dtype, label, path, chunks, dataset.name, _OpenDataset(dataset))
