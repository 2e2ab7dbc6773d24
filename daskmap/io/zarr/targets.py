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

from daskmap.io.files import FileSource
from daskmap.io.zarr.chunks import require_chunks
from daskmap.kernels.arrays import permute
from daskmap.kernels.transfer import to_device
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, blocks, relative_slices, slices_of
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import Array, DType
from daskmap.program.program import Variable


@dataclass(frozen=True, eq=False, repr=False)
class Target(FileSource):
    """An array in storage that a run writes, and may read back.

    Its boxes are the tensor's. The array in storage has the tensor's `axes`, as a View does.
    """

    axes: Axes

    def write(self, box: Box, tile: Array) -> None:
        """Store the tile, which may be on a GPU. `box` is made of whole chunks."""
        raise NotImplementedError

    def _stored_box(self, box: Box) -> Box:
        return tuple(range(1) if axis is None else box[axis] for axis in self.axes)

    def _to_stored(self, tile: Array, box: Box, block: Box) -> Array:
        """Return a block of the tile on the host, with the axes and the dtype that it has in storage."""
        elements = to_device(tile[(*relative_slices(block, box), ...)], gpu=False)
        # A sum in half precision arrives in float32.
        elements = elements.astype(self.dtype, copy=False)
        return permute(elements, self.axes).view(_stored_dtype(self.dtype))

    def _from_stored(self, elements: Array) -> Array:
        tensor_axes = axes_with(range(len(self.shape)), self.axes)
        return permute(np.asarray(elements).view(self.dtype), tensor_axes)


@dataclass(frozen=True, eq=False, repr=False)
class NewTarget(Target):
    """A target that is a whole array, whose metadata is written only after its chunks."""

    metadata_files: dict[str, bytes]
    """The files of its metadata, by their names. The last makes it an array."""

    def _async_array(self, store: Any) -> Any:
        import zarr

        # Zarr would skip a chunk that equals the fill value, and so lose the signs of complex zeros.
        config: Any = {"write_empty_chunks": True}
        *_, metadata = self.metadata_files.values()
        return zarr.AsyncArray(json.loads(metadata), zarr.storage.StorePath(store), config)


@dataclass(frozen=True, eq=False, repr=False)
class LocalTarget(NewTarget):
    """A target in a directory that the workers share with the client."""

    @classmethod
    def create(cls, path: Path, variable: Variable, axes: Axes | None = None, **options: Any) -> "LocalTarget":
        """Make the directory for the chunks. `options` are those of `zarr.create_array`."""
        assert variable.storage
        axes = tuple(range(len(variable.shape))) if axes is None else axes
        metadata = array_metadata(variable, axes, **options)
        path.mkdir(exist_ok=True)
        chunks = variable.storage.chunks
        return cls(variable.shape, variable.dtype, path.name, str(path), chunks, axes, metadata)

    def write(self, box: Box, tile: Array) -> None:
        import zarr

        encoded: dict[str, Any] = {}
        array = zarr.Array(self._async_array(zarr.storage.MemoryStore(encoded)))
        for block in blocks(box, self.chunks):
            array[slices_of(self._stored_box(block))] = self._to_stored(tile, box, block)
            self._save_chunk(*encoded.popitem())

    def _save_chunk(self, key: str, chunk: Any) -> None:
        """Write an encoded chunk's file, atomically."""
        # Zarr's own store would make the directory again, after a cancelled run has deleted it.
        path = Path(self.path, key)
        partial_path = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            for folder in reversed(Path(key).parents[:-1]):
                Path(self.path, folder).mkdir(exist_ok=True)
            partial_path.write_bytes(chunk.as_numpy_array())
            partial_path.replace(path)
        except FileNotFoundError:
            message = f"{self.path} is not there. Workers must share a file system with the client."
            raise FileNotFoundError(message) from None

    def check(self) -> None:
        os.stat(self.path)

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        import zarr

        self.check()
        array = zarr.Array(self._async_array(zarr.storage.LocalStore(self.path, read_only=True)))
        for block in blocks(box, self._block_shape):
            stored = self._stored_box(block)
            require_chunks(array, self.path, stored)
            yield block, self._from_stored(array[slices_of(stored)])


def _stored_dtype(dtype: DType) -> DType:
    """Return the dtype in storage. Zarr has no bfloat16, so its bits are stored as uint16."""
    return np.dtype(np.uint16) if is_bfloat16(dtype) else dtype


def array_metadata(variable: Variable, axes: Axes, **options: Any) -> dict[str, bytes]:
    """Return the metadata of an array with these axes of the variable. `options` are those of `zarr.create_array`."""
    import zarr

    assert variable.storage
    shape = tuple(1 if axis is None else variable.shape[axis] for axis in axes)
    chunks = tuple(1 if axis is None else variable.storage.chunks[axis] for axis in axes)
    files: dict[str, Any] = {}
    defaults: dict[str, Any] = {"chunks": chunks, "zarr_format": 3}
    zarr.create_array(files, shape=shape, dtype=_stored_dtype(variable.dtype), **defaults | options)
    return {name: files[name].to_bytes() for name in (".zattrs", ".zarray", "zarr.json") if name in files}


def remove_directory(directory: Path) -> None:
    """Delete a directory in which workers may still be writing. It is renamed first, which makes them stop."""
    renamed = directory.with_name(f"{directory.name}.deleted")
    with contextlib.suppress(OSError):
        directory.rename(renamed)
    shutil.rmtree(renamed, ignore_errors=True)
