"""What the sources over files share. Each worker reads its own boxes."""

import os
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.program.box import Box, Shape, Slices, blocks, grown, shape_of, slices_of, within
from daskmap.program.op import Array
from daskmap.program.values import Origin, Source, Storage

Reader = Callable[[Slices], Array]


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
    def storage(self) -> Storage | None:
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
        states = map(os.stat, files or [self.path])
        return hash(tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states))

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
