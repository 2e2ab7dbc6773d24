"""The metadata of the arrays and groups of a Zarr hierarchy, in either version of the format."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskmap.io.packing import ZARR_2_DIMENSIONS

Metadata = dict[str, Any]
"""The contents of a file of metadata. It is empty where there is none."""


@dataclass(frozen=True, slots=True)
class StoredArray:
    """What a dataset knows of one of its arrays."""

    shape: tuple[int, ...]
    dimension_names: tuple[str | None, ...] | None
    attributes: Metadata


class Node(ABC):
    """A place in storage, which may hold an array or a group."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def parent(self) -> "Node | None": ...

    @abstractmethod
    def children(self) -> Iterator["Node"]: ...

    @abstractmethod
    def read(self, key: str) -> bytes | None: ...

    @abstractmethod
    def write(self, key: str, contents: bytes) -> None:
        """Replace a file, atomically."""

    def metadata(self, key: str = "zarr.json") -> Metadata:
        """Return what a file holds, or nothing if it is not a JSON object."""
        try:
            return _as_object(json.loads(self.read(key) or b"{}"))
        except (ValueError, RecursionError):
            return {}

    def group_format(self) -> int | None:
        """Return the version of Zarr of the group that is here, if there is one."""
        if self.metadata().get("node_type") == "group":
            return 3
        return None if self.read(".zgroup") is None else 2

    def array(self) -> StoredArray | None:
        """Return the array that is here, if there is one."""
        metadata = self.metadata()
        if metadata:
            attributes = _as_object(metadata.get("attributes"))
            names = metadata.get("dimension_names")
        else:
            metadata = self.metadata(".zarray")
            attributes = self.metadata(".zattrs") if metadata else {}
            names = attributes.pop(ZARR_2_DIMENSIONS, None)
        shape = metadata.get("shape")
        if not isinstance(shape, list):
            return None
        has_names = isinstance(names, list) and len(names) == len(shape)
        return StoredArray(tuple(shape), tuple(names or ()) if has_names else None, attributes)


def _as_object(value: Any) -> Metadata:
    return value if isinstance(value, dict) else {}


def is_member_name(name: str) -> bool:
    """Return whether an entry of a store could be a member of a group: it is neither metadata nor hidden."""
    return name != "zarr.json" and not name.startswith(".")


@dataclass(frozen=True)
class LocalNode(Node):
    """A directory."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def parent(self) -> Node | None:
        return LocalNode(self.path.parent) if self.path.name else None

    def children(self) -> Iterator[Node]:
        entries = self.path.iterdir() if self.path.is_dir() else ()
        return (LocalNode(each) for each in entries if is_member_name(each.name))

    def read(self, key: str) -> bytes | None:
        try:
            return (self.path / key).read_bytes()
        except OSError:
            return None

    def write(self, key: str, contents: bytes) -> None:
        partial_path = self.path / f".{uuid.uuid4().hex}.partial"
        partial_path.write_bytes(contents)
        partial_path.replace(self.path / key)
