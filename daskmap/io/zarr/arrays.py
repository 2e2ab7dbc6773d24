"""A Zarr array on a file system as a source, and what all Zarr sources share.

Its chunk grid may be rectilinear, if Zarr's `array.rectilinear_chunks` is set on the client. daskmap writes every
chunk, so one that is missing from scratch, a checkpoint or the store in a `Run`'s results raises `FormatError`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from daskmap.errors import FormatError
from daskmap.io.files import FileSource
from daskmap.io.symmetry import Form
from daskmap.io.zarr.checkpoints import is_checkpoint
from daskmap.io.zarr.chunks import is_plain, is_regular, read_plain, read_plain_blocks, require_chunks, split_by_chunk
from daskmap.program.box import Box, blocks, slices_of
from daskmap.program.op import Array

_RECTILINEAR = "array.rectilinear_chunks"
"""The setting without which Zarr refuses to open an array that has a rectilinear chunk grid."""


def _allows_rectilinear() -> bool:
    import zarr

    return bool(zarr.config.get(_RECTILINEAR, False))


@dataclass(frozen=True, eq=False, repr=False)
class ZarrSource(FileSource):
    """What local and remote Zarr arrays share. Each is opened again before it is read."""

    is_complete: bool = field(default=False, kw_only=True)
    """Whether daskmap has just written every chunk, so that a missing one is a fault and not the fill value."""
    allows_rectilinear: bool = field(default_factory=_allows_rectilinear, kw_only=True)
    """The client's setting, which the workers may lack."""
    may_grow: bool = field(default=False, kw_only=True)
    """Whether the array may be appended to once it is open, as xarray's may. The source keeps its first shape."""
    form: Form | None = field(default=None, kw_only=True)
    """That of the symmetric tensor which it stores, if it is such a checkpoint."""

    def _open(self, store: Any) -> Any:
        import zarr

        if self.allows_rectilinear and not _allows_rectilinear():
            zarr.config.set({_RECTILINEAR: True})
        array = open_zarr(store, self.path)
        return array if self.may_grow and self._is_start_of(array) else self._require_unchanged(array)

    def _is_start_of(self, array: Any) -> bool:
        if (array.ndim, array.dtype.type) != (len(self.shape), self.dtype.type):
            return False
        return all(now >= before for now, before in zip(array.shape, self.shape, strict=True))

    def _needs_every_chunk(self, attributes: Mapping[str, Any]) -> bool:
        return self.is_complete or is_checkpoint(attributes, self.path)

    @contextlib.contextmanager
    def _note_decoding_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, EOFError) as error:  # Each codec has its own.
            error.add_note(f"A chunk of {self.path} cannot be decoded.")
            raise


@dataclass(frozen=True, eq=False, repr=False)
class LocalZarrSource(ZarrSource):
    """A Zarr array in a directory that the workers can reach."""

    def check(self) -> None:
        self._open(self.path)

    def read(self, box: Box) -> Array:
        array = self._open_for(box)
        with self._note_decoding_errors():
            if is_plain(array):
                return read_plain(array, self.path, box)
            return self._assemble(box, self._read_through_zarr(array, box))

    def read_blocks(self, box: Box) -> Iterator[tuple[Box, Array]]:
        array = self._open_for(box)
        with self._note_decoding_errors():
            if is_plain(array):
                yield from read_plain_blocks(array, self.path, box)
            else:
                yield from self._read_through_zarr(array, box)

    def _open_for(self, box: Box) -> Any:
        array = self._open(self.path)
        if self._needs_every_chunk(array.attrs):
            require_chunks(array, self.path, box)
        return array

    def _read_through_zarr(self, array: Any, box: Box) -> Iterator[tuple[Box, Array]]:
        parts = blocks(box, self._block_shape) if is_regular(array) else split_by_chunk(array, box)
        for block in parts:
            yield block, self._to_native(array[slices_of(block)])


def open_zarr(store: Any, label: str) -> Any:
    """Open the array at a local path or a StorePath for reading. Errors call it `label`."""
    import zarr

    if isinstance(store, str):
        os.stat(store)
        store = zarr.storage.LocalStore(store, read_only=True)  # Zarr would take a name with :: in it for a URL.
    try:
        node = zarr.open(store, mode="r")
        is_checkpoint(node.attrs, label)  # This refuses a checkpoint of a later version.
    except FormatError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        AssertionError,
        RecursionError,
    ) as error:
        raise FormatError(f"{label} is not a finished Zarr array: {error}") from None
    except TimeoutError:
        raise TimeoutError(f"cannot open {label}: no answer in time") from None
    if not isinstance(node, zarr.Array):
        members = ", ".join(sorted(node.keys())[:10]) or "nothing"
        raise FormatError(f"{label} is a Zarr group. Give the path of an array in it; it holds {members}.")
    if is_regular(node) and node.size and not all(node.chunks):
        raise FormatError(f"{label} is not a finished Zarr array: its chunks have the shape {node.chunks}")
    return node
