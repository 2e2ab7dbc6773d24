"""An HDF5 dataset as a source."""

import contextlib
import math
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from daskmap.errors import FormatError
from daskmap.io.files import FileSource, Reader
from daskmap.io.sources import PrivateSource
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.values import Source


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
