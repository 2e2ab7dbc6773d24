"""Zarr arrays that the workers write.

Until it is whole, such an array is a hidden directory of chunks with no metadata, which nothing takes for a store.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from daskmap.io.files import CHECKPOINT, FileSource, Reader, is_checkpoint
from daskmap.kernels.arrays import arranged, moved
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


def destination(location: str | os.PathLike[str]) -> Path:
    if "://" in (text := os.fsdecode(location)) or not text:
        raise ValueError(f"{text!r} is not a path. Workers write Zarr to a file system that they share.")
    return Path(text).expanduser().resolve()


class Draft:
    """A store in the making, which takes its place when the `with` block ends without an error."""

    def __init__(self, location: str | os.PathLike[str], overwrite: bool, is_checkpoint: bool = False) -> None:
        self.path = destination(location)
        self._overwrite, self._attributes = overwrite, CHECKPOINT if is_checkpoint else {}
        self._staging = self._hidden("partial")
        self._targets: list[Target] = []
        self._check_replaceable()
        _check_groups_above(self.path)

    def target(self, variable: Variable, axes: Axes, member: str = "") -> Target:
        """The array itself, or a `member` of a group."""
        self._targets.append(Target.at(self._staging / member, variable, axes, attributes=self._attributes))
        return self._targets[-1]

    def finished(self) -> list[Target]:
        return [
            replace(each, path=str(self.path / Path(each.path).relative_to(self._staging))) for each in self._targets
        ]

    def __enter__(self) -> "Draft":
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._staging.mkdir()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._commit()
        finally:
            remove(self._staging)

    def _hidden(self, what: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{what}-{uuid.uuid4().hex[:12]}")

    def _check_replaceable(self) -> bool:
        """Whether there is a store to replace. Nothing else is ever deleted."""
        path = self.path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return False
        metadata = _metadata(path)
        if self._attributes:
            members = (each for each in path.iterdir() if each.name != "zarr.json" and not each.name.startswith("."))
            for each in (path, *(members if metadata.get("node_type") == "group" else ())):
                if not is_checkpoint(_metadata(each).get("attributes", {}), each):
                    raise FileExistsError(f"{each} exists and is not a checkpoint, so a checkpoint will not replace it")
        elif metadata.get("node_type") != "array" and not (path / ".zarray").exists():
            raise FileExistsError(f"{path} exists and is not a Zarr array, so it will not be replaced")
        elif not self._overwrite:
            raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
        return True

    def _commit(self) -> None:
        for torn in self._staging.rglob("*.partial"):  # Left by a worker that died as it wrote.
            torn.unlink()
        group = {"zarr_format": 3, "node_type": "group", "attributes": self._attributes}
        files = {str(self._staging): json.dumps(group).encode()} | {each.path: each.metadata for each in self._targets}
        for directory, metadata in files.items():
            Path(directory, "zarr.json").write_bytes(metadata)
        old = self._hidden("replaced")
        try:
            if self._check_replaceable():
                self.path.rename(old)
            self._staging.rename(self.path)
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
        remove(old)


def _metadata(node: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((node / "zarr.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _check_groups_above(path: Path) -> None:
    for group in path.parents:
        if (group / ".zgroup").exists():
            raise ValueError(f"{group} is a Zarr 2 group, which would not see the Zarr 3 array that daskmap writes")
        if not (metadata := _metadata(group)):
            return
        if metadata.get("consolidated_metadata"):
            raise ValueError(f"{group} is a Zarr group with consolidated metadata, which a new array would make stale")


def remove(directory: Path) -> None:
    """Workers may still be writing there. They stop once the name is gone."""
    doomed = directory.with_name(f"{directory.name}.deleted")
    with contextlib.suppress(OSError):
        directory.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
