"""The base class of sources in storage, from which each worker reads its own boxes."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.io.staging import assemble_on_gpu
from daskmap.program.box import Box, Shape, Slices, blocks, compose, grow_block, relative_slices, shape_of, slices_of
from daskmap.program.chunks import cropped_chunks
from daskmap.program.op import Array
from daskmap.program.values import Origin, Source, Storage

Reader = Callable[[Slices], Array]

_BLOCKS_IN_AN_ARRAY = 64
_MIN_BLOCK_BYTES = 1 << 12
_MAX_BLOCK_BYTES = 1 << 21


@dataclass(frozen=True, eq=False, repr=False)
class FileSource(Source):
    """An array in storage. It is read a block at a time, so that the memory beside the box is bounded."""

    path: str
    chunks: Shape
    requests: int = field(default=1, kw_only=True)
    """How many requests the plan allows in flight at once. Only remote storage has more than one."""

    origin = Origin.WORKERS
    can_crop = True

    @property
    def identity(self) -> Hashable:
        return self.path, self.shape, self.dtype

    @property
    def storage(self) -> Storage | None:
        return Storage(self.chunks, Storage.chunked(self._block_shape, self.dtype).workspace)

    @property
    def _block_elements(self) -> int:
        """The size of a block: enough to repay a call, yet small beside any budget that the array is streamed in."""
        nbytes = max(self.nbytes // _BLOCKS_IN_AN_ARRAY, _MIN_BLOCK_BYTES)
        return min(nbytes, _MAX_BLOCK_BYTES) // self.dtype.itemsize

    @property
    def _block_shape(self) -> Shape:
        return grow_block(self.chunks, self.shape, self._block_elements)

    def __str__(self) -> str:
        return self.path

    def check(self) -> None:
        with self._open_reader():
            pass

    def stamp(self) -> Hashable:
        if not os.path.isabs(self.path):
            return object()  # Nothing vouches for a remote store.
        folders = os.walk(self.path)
        files = [os.path.join(folder, name) for folder, _, names in folders for name in names]
        stats = map(os.stat, sorted(files) or [self.path])
        states = ((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
        return hash(tuple(states))

    def crop(self, box: Box) -> Source:
        chunks = cropped_chunks(self.chunks, box)
        return CroppedFile(shape_of(box), self.dtype, self.name, self.path, chunks, self, box, serial=self.serial)

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        """Yield blocks that cover `box` once, in any order, each with its elements as a NumPy array of `dtype`.

        An array may have any strides, may be read-only, and is valid only until the next one is asked for. Drop it
        by then, since the plan counts no memory for it. The box is known to be right only once the iterator ends.
        """
        with self._open_reader() as read:
            for block in blocks(box, self._block_shape):
                yield block, self._to_native(read(slices_of(block)))

    def read(self, box: Box) -> Array:
        return self._assemble(box, self.read_blocks(box))

    def read_on_gpu(self, box: Box) -> Array:
        return assemble_on_gpu(box, self.dtype, self.read_blocks(box))

    def _assemble(self, box: Box, parts: Iterable[tuple[Box, Array]]) -> Array:
        tile = self._allocate(shape_of(box))
        for block, elements in parts:
            tile[relative_slices(block, box)] = elements
            del elements
        return tile

    def _to_native(self, elements: Any) -> Array:
        """Return a plain array in this machine's byte order."""
        return np.asarray(elements, self.dtype)

    def _allocate(self, shape: Shape) -> Array:
        return np.empty(shape, self.dtype)

    def _open_reader(self) -> AbstractContextManager[Reader]:
        """Open the file. A format that has its own `read_blocks` and `check` does without this."""
        raise NotImplementedError

    def _require_unchanged(self, array: Any) -> Any:
        """Return the array that was opened again, if it still has this source's shape and dtype."""
        if (array.shape, array.dtype.type) != (self.shape, self.dtype.type):
            raise FormatError(
                f"{self} had shape {self.shape} and dtype {self.dtype} when it was opened, "
                f"and now has {array.shape} and {array.dtype}. Open it again."
            )
        return array


@dataclass(frozen=True, eq=False, repr=False)
class CroppedFile(FileSource):
    """A box of an array in storage.

    A plan does not see where the box lies, so one plan serves every time step of an array.
    """

    file: FileSource
    region: Box

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        return self.file.origin

    @property
    def identity(self) -> Hashable:
        return self.file.identity, self.region

    @property
    def storage(self) -> Storage | None:
        storage = self.file.storage
        return storage.crop(self.region) if storage else None

    def __str__(self) -> str:
        return str(self.file)

    def check(self) -> None:
        self.file.check()

    def stamp(self) -> Hashable:
        return self.file.stamp()

    def crop(self, box: Box) -> Source:
        return self.file.crop(compose(self.region, box))

    def read(self, box: Box) -> Array:
        return self._file_with_requests().read(compose(self.region, box))

    def read_on_gpu(self, box: Box) -> Array:
        return self._file_with_requests().read_on_gpu(compose(self.region, box))

    def _file_with_requests(self) -> FileSource:
        return replace(self.file, requests=self.requests)
