"""Zarr arrays that the workers write, chunk by chunk."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.io.files import FileSource, Reader
from daskmap.kernels.arrays import arranged
from daskmap.kernels.transfer import moved
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Slices, blocks, slices_of, within
from daskmap.program.op import Array
from daskmap.program.program import Variable


@dataclass(frozen=True, eq=False, repr=False)
class Target(FileSource):
    """Its boxes are the tensor's. The array in storage has the tensor's `axes`, as a View does."""

    metadata: bytes
    axes: Axes

    @classmethod
    def at(cls, path: Path, variable: Variable, axes: Axes | None = None, **options: Any) -> "Target":
        import zarr

        assert variable.storage
        axes, chunks = tuple(range(len(variable.shape))) if axes is None else axes, variable.storage.chunks
        extents, lengths = ([1 if axis is None else each[axis] for axis in axes] for each in (variable.shape, chunks))
        files: dict[str, Any] = {}
        zarr.create_array(files, shape=extents, chunks=tuple(lengths), dtype=variable.dtype, zarr_format=3, **options)
        path.mkdir(exist_ok=True)
        return cls(variable.shape, variable.dtype, path.name, str(path), chunks, files["zarr.json"].to_bytes(), axes)

    def write(self, box: Box, tile: Array) -> None:
        """`box` is made of whole chunks."""
        import zarr

        encoded: dict[str, Any] = {}
        array = self._array(zarr.storage.MemoryStore(encoded))
        for block in blocks(box, self.chunks):
            array[self._stored(slices_of(block))] = arranged(moved(tile[(*within(block, box), ...)], False), self.axes)
            self._save(*encoded.popitem())

    def _save(self, key: str, chunk: Any) -> None:
        """Zarr's own store would make the directory again, after a cancelled run has deleted it."""
        path = Path(self.path, key)
        torn = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            for folder in reversed(Path(key).parents[:-1]):
                Path(self.path, folder).mkdir(exist_ok=True)
            torn.write_bytes(chunk.as_numpy_array())
            torn.replace(path)
        except FileNotFoundError:
            message = f"{self.path} is not there. Workers must share a file system with the client."
            raise FileNotFoundError(message) from None

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Reader]:
        import zarr

        os.stat(self.path)  # Zarr reads a missing chunk as zeros.
        array = self._array(zarr.storage.LocalStore(self.path, read_only=True))
        back = axes_with(range(len(self.shape)), self.axes)
        yield lambda slices: arranged(np.asarray(array[self._stored(slices)]), back)

    def _stored(self, slices: Slices) -> Slices:
        return tuple(slice(None) if axis is None else slices[axis] for axis in self.axes)

    def _array(self, store: Any) -> Any:
        import zarr

        # Zarr would skip a chunk that equals the fill value, and so lose the signs of complex zeros.
        place = zarr.storage.StorePath(store)
        return zarr.Array(zarr.AsyncArray(json.loads(self.metadata), place, {"write_empty_chunks": True}))


def remove(directory: Path) -> None:
    """Workers may still be writing there. They stop once the name is gone."""
    doomed = directory.with_name(f"{directory.name}.deleted")
    with contextlib.suppress(OSError):
        directory.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
