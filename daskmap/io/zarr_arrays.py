"""A Zarr array as a source."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskmap.errors import FormatError
from daskmap.io.checkpoints import is_checkpoint
from daskmap.io.chunks import is_plain, read_plain
from daskmap.io.files import FileSource, Reader
from daskmap.io.sources import PrivateSource
from daskmap.kernels.checks import numeric_dtype
from daskmap.program.box import Box
from daskmap.program.op import Array
from daskmap.program.values import Source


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
