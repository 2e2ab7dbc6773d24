"""A region of a Zarr array that is there already, such as one that xarray has made, as a target."""

import itertools
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import FsspecStore, LocalStore, ObjectStore, StorePath

from daskmap.io.files import FileSource
from daskmap.io.remote.filesystems import is_in_memory
from daskmap.io.remote.store import Remote, RemoteWriter
from daskmap.io.remote.window import PendingRequest, run_all, run_in_window
from daskmap.io.zarr.chunks import is_plain, read_plain
from daskmap.io.zarr.targets import Target
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape, blocks, compose, slices_of
from daskmap.program.op import Array
from daskmap.program.program import Variable
from daskmap.program.values import MAX_REQUESTS, Source, Storage


def is_shared(array: Any) -> bool:
    """Return whether it is a Zarr array that workers can write: on a file system, or at a URL."""
    if not isinstance(array, zarr.Array):
        return False
    return isinstance(array.store, LocalStore | FsspecStore | ObjectStore) and not is_in_memory(array.store)


def root_directory(node: Any) -> Path | None:
    """Return the directory of the store of an array or a group, if that is on a file system."""
    return node.store.root.absolute() if isinstance(node.store, LocalStore) else None


def is_read_by(array: Any, sources: Iterable[Source]) -> bool:
    """Return whether one of the sources reads this array, which workers can write."""
    paths = {source.path for source in sources if isinstance(source, FileSource)}
    if directory := root_directory(array):
        return os.path.realpath(directory / array.path) in map(os.path.realpath, paths)
    return Remote.of(array.store, array.path).label in paths


def split_at_first_chunks(region: Box, chunks: Shape) -> Iterator[Box]:
    """Yield parts of the region. Along each axis, a part either starts where a chunk does, or lies within one chunk.

    A grid of chunks from a part's own corner is then that of the array, so that each chunk has one writer.
    """

    def split(axis: range, chunk: int) -> list[range]:
        length = -axis.start % chunk
        return [part for part in (axis[:length], axis[length:]) if part]

    return itertools.product(*map(split, region, chunks))


@dataclass(frozen=True, eq=False, repr=False)
class RegionTarget(Target):
    """A target that is a box of an array. Zarr itself encodes the chunks, and merges any that the box cuts through."""

    array: Any
    """Zarr's AsyncArray."""
    region: Box
    is_remote: bool = field(default=False, kw_only=True)

    @classmethod
    def create(cls, variable: Variable, axes: Axes, array: Any, region: Box, draft_id: str) -> "RegionTarget":
        assert variable.storage
        directory = root_directory(array)
        if directory:  # The workers have working directories of their own.
            store_path = StorePath(LocalStore(directory), array.path)
            label = str(directory / array.path)
        else:
            remote = Remote.of(array.store, array.path)
            store_path = StorePath(RemoteWriter(remote, draft_id))
            label = remote.label
        # Zarr would compare each chunk with the fill value, and skip it if they are equal.
        config: Any = {"write_empty_chunks": True}
        return cls(
            shape=variable.shape,
            dtype=variable.dtype,
            name=array.basename,
            path=label,
            chunks=variable.storage.chunks,
            axes=axes,
            array=zarr.AsyncArray(array.metadata, store_path, config),
            region=region,
            is_remote=not directory,
        )

    @property
    def identity(self) -> Hashable:
        return self.path, self.region

    @property
    def storage(self) -> Storage:
        return Storage.chunked(self.chunks, self.dtype, MAX_REQUESTS if self.is_remote else 1)

    def check(self) -> None:
        if not self.is_remote and not Path(self.path).is_dir():
            raise FileNotFoundError(f"{self.path} is not there. Workers must share a file system with the client.")

    def write(self, box: Box, tile: Array) -> None:
        def make_request(block: Box) -> PendingRequest[None]:
            # Zarr would make the directory again, after a failed write has deleted it.
            self.check()
            return self.array.setitem(self._slices_in_array(block), self._to_stored(tile, box, block))

        run_all(map(make_request, blocks(box, self.chunks)), self.requests)

    def read(self, box: Box) -> Array:
        array = zarr.Array(self.array)
        is_in_order = self.axes == tuple(range(len(box)))
        if self.is_remote or not is_in_order or not is_plain(array):
            return super().read(box)
        return read_plain(array, self.path, compose(self.region, box))

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        async def read_block(block: Box) -> tuple[Box, Array]:
            stored = await self.array.getitem(self._slices_in_array(block))
            return block, self._from_stored(self._to_native(stored))

        return run_in_window(map(read_block, blocks(box, self.chunks)), self.requests)

    def _slices_in_array(self, block: Box) -> Any:
        return slices_of(compose(self.region, self._stored_box(block)))
