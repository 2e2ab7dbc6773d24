"""An HDF5 dataset as a source.

The client may have the file open for writing, with any `libver` and in SWMR mode, and it is flushed before each run.
The file may also be closed after `asarray`, and its file system needs no locks. A virtual dataset goes through the
client, and so cannot stream, while the client has open for writing one of its source files, or its own file with
`libver="latest"`.
"""

import contextlib
import math
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from daskmap.errors import FormatError
from daskmap.io.files import FileSource, Reader
from daskmap.io.hdf5_files import files_open_for_writing, is_at, is_marked_while_open, load_filters, open_file
from daskmap.io.sources import PrivateSource
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.values import Origin, Source, Storage


class _OpenDataset:
    """The user's handle, which stays behind when a source is sent to a worker."""

    def __init__(self, dataset: Any = None) -> None:
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenDataset, ()


@dataclass(frozen=True, eq=False, repr=False)
class Hdf5Source(FileSource):
    """A dataset in a file that the workers open for themselves."""

    dataset: str
    """The dataset's path within the file."""
    handle: _OpenDataset

    @property
    def identity(self) -> Hashable:
        return self.path, self.dataset, self.shape, self.dtype

    def __str__(self) -> str:
        return f"{self.dataset} in {self.path}"

    def check(self) -> None:
        is_flushed = self._flush()
        with self._open_dataset(is_flushed):
            pass

    def stamp(self) -> Hashable:
        self._flush()
        return super().stamp()

    def _flush(self) -> bool:
        """Put this process's writes on disk, where the workers read. Return whether it has the file open to write."""
        dataset = self.handle.dataset
        if dataset and not is_at(dataset.file, self.path):
            raise FormatError(f"{self.path} is no longer the file that h5py has open. Open it again.")
        writers = [file for file in files_open_for_writing() if is_at(file, self.path)]
        for file in writers:
            file.flush()
        return bool(writers)

    @contextlib.contextmanager
    def _open_reader(self) -> Iterator[Reader]:
        # Before the run, `check` has flushed the file, or found that nobody else is in the middle of writing it.
        with self._open_dataset(is_flushed=True) as dataset, load_filters(dataset):
            yield dataset.__getitem__

    @contextlib.contextmanager
    def _open_dataset(self, is_flushed: bool) -> Iterator[Any]:
        if self.handle.dataset:
            yield self._require_unchanged(self.handle.dataset)
        else:
            with open_file(self.path, is_flushed) as file:
                yield self._require_unchanged(file[self.dataset])


@dataclass(frozen=True, eq=False, repr=False)
class VirtualSource(Hdf5Source):
    """A virtual dataset. HDF5 opens the files behind it, and may give the fill value for one that is locked.

    So while the client has one of them open for writing, the client reads the dataset and sends it to the workers.
    """

    file_names: frozenset[str]
    """The base names of the other files behind it."""

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        is_blocked = any(map(self._is_blocked_by, files_open_for_writing()))
        return Origin.CLIENT if is_blocked else Origin.WORKERS

    @property
    def storage(self) -> Storage | None:
        return super().storage if self.origin is Origin.WORKERS else None

    def _is_blocked_by(self, file: Any) -> bool:
        if os.path.basename(file.filename) in self.file_names:
            return True
        return is_at(file, self.path) and is_marked_while_open(file)


def hdf5_source(dataset: Any, name: str | None) -> Source:
    """Return the source for an h5py dataset. One that the workers could not open is read by the client."""
    if not dataset or dataset.shape is None:
        raise ValueError(f"{name or 'the HDF5 dataset'} is in a file that is closed, or has no shape")
    dtype = numeric_dtype(dataset.dtype, name or "the HDF5 dataset")
    path = os.path.abspath(dataset.file.filename)
    if not is_at(dataset.file, path) or dataset.name is None or not math.prod(dataset.shape):
        return PrivateSource(dataset.shape, dtype, name, dataset)
    label = name or dataset.name.rpartition("/")[2]
    chunks = dataset.chunks or (1,) * dataset.ndim
    handle = _OpenDataset(dataset)
    if not dataset.is_virtual:
        return Hdf5Source(dataset.shape, dtype, label, path, chunks, dataset.name, handle)
    names = _virtual_file_names(dataset)
    return VirtualSource(dataset.shape, dtype, label, path, chunks, dataset.name, handle, names)


def _virtual_file_names(dataset: Any) -> frozenset[str]:
    properties = dataset.id.get_create_plist()
    paths = map(properties.get_virtual_filename, range(properties.get_virtual_count()))
    return frozenset(map(os.path.basename, paths))
