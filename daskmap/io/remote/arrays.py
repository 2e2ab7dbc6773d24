"""Zarr arrays at a URL, which are read and written with many requests in flight.

The client reads the metadata once for each run. A worker reads it only after it finds a chunk missing, to check that
the array still exists.
"""

import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import zarr
from zarr.storage import MemoryStore, StorePath

from daskmap.errors import FormatError
from daskmap.io.remote.store import Remote, RemoteReader
from daskmap.io.remote.window import PendingRequest, run_all, run_in_window, run_one
from daskmap.io.zarr.arrays import ZarrSource, open_zarr
from daskmap.io.zarr.chunks import split_by_chunk
from daskmap.io.zarr.targets import NewTarget
from daskmap.program.box import Box, blocks, slices_of
from daskmap.program.op import Array
from daskmap.program.values import MAX_REQUESTS, Storage


def open_remote_zarr(store: Any) -> Any:
    """Open the array at the root of an FsspecStore for reading."""
    remote = Remote.of(store)
    try:
        metadata = open_zarr(StorePath(RemoteReader(remote)), remote.label).metadata
    except FormatError:
        run_one(remote.check_bucket())
        raise
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store.with_read_only(True))))


@dataclass
class _LatestMetadata:
    """What the client read before the run. It goes to the workers with the source, so that they need not ask."""

    metadata: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class RemoteZarrSource(ZarrSource):
    """A Zarr array at a URL, which is read with one request for each chunk."""

    remote: Remote
    latest: _LatestMetadata = field(default_factory=_LatestMetadata)

    @property
    def identity(self) -> Hashable:
        # Two servers may have buckets of one name.
        return super().identity, self.remote.identity

    @property
    def storage(self) -> Storage:
        return Storage.chunked(self.chunks, self.dtype, MAX_REQUESTS)

    def check(self) -> None:
        self.latest.metadata = self._open(StorePath(RemoteReader(self.remote))).metadata

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        if self.latest.metadata is None:
            self.check()
        metadata = self.latest.metadata
        reader = RemoteReader(self.remote, self._needs_every_chunk(metadata.attributes))
        array = zarr.AsyncArray(metadata, StorePath(reader))

        async def read_block(block: Box) -> tuple[Box, Array]:
            return block, self._to_native(await array.getitem(slices_of(block)))

        with self._note_decoding_errors():
            yield from run_in_window(map(read_block, split_by_chunk(array, box)), self.requests)
        if reader.has_missed:
            self._check_still_there(metadata.zarr_format)

    def _check_still_there(self, zarr_format: int) -> None:
        """Raise if the array or its bucket has gone. A missing chunk then does not stand for the fill value."""
        if run_one(self.remote.get("zarr.json" if zarr_format == 3 else ".zarray")) is None:
            raise FormatError(f"{self.path} was deleted while it was being read")


@dataclass(frozen=True, eq=False, repr=False)
class RemoteTarget(NewTarget):
    """A target at a URL, which is written with one upload for each chunk."""

    remote: Remote
    draft_id: str
    """It names the uploads that must stop if the write is given up."""

    @property
    def identity(self) -> Hashable:
        return self.path, self.draft_id

    @property
    def storage(self) -> Storage:
        return Storage.chunked(self.chunks, self.dtype, MAX_REQUESTS)

    def write(self, box: Box, tile: Array) -> None:
        def make_request(block: Box) -> PendingRequest[None]:
            # This runs in the task's own thread, which is the one that may use the GPU.
            return self._write_chunk(block, self._to_stored(tile, box, block))

        run_all(map(make_request, blocks(box, self.chunks)), self.requests)

    async def _write_chunk(self, block: Box, elements: Array) -> None:
        encoded: dict[str, Any] = {}
        array = self._async_array(MemoryStore(encoded))
        await array.setitem(slices_of(self._stored_box(block)), elements)
        (key,) = encoded
        await self.remote.upload(self.draft_id, key, encoded.pop(key).to_bytes())

    def check(self) -> None:
        if run_one(self.remote.get("zarr.json")) is None:
            raise FormatError(f"{self.path} is no longer a Zarr array")

    def stamp(self) -> Hashable:
        objects = run_one(self.remote.list_objects())
        return hash(json.dumps(objects, sort_keys=True, default=str))

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        array = self._async_array(RemoteReader(self.remote, needs_every_chunk=True))

        async def read_block(block: Box) -> tuple[Box, Array]:
            stored = await array.getitem(slices_of(self._stored_box(block)))
            return block, self._from_stored(stored)

        return run_in_window(map(read_block, blocks(box, self.chunks)), self.requests)
