"""An array that another library reads from a file, as xarray's backends do, as a source."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from daskmap.io.files import FileSource, Reader


@dataclass(frozen=True, eq=False, repr=False)
class IndexedSource(FileSource):
    """An object that takes slices, and that opens its file again on each worker to which it is pickled."""

    array: Any

    @property
    def identity(self) -> Hashable:
        return id(self.array)

    @contextlib.contextmanager
    def _open_reader(self) -> Iterator[Reader]:
        yield self.array.__getitem__
