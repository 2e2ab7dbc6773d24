"""Puts a written Zarr store in its place.

Until it is whole, it is a hidden directory of chunks with no metadata, which nothing takes for a store.
"""

import json
import os
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from daskmap.io.checkpoints import CHECKPOINT, is_checkpoint
from daskmap.io.stores import Target, remove
from daskmap.program.access import Axes
from daskmap.program.program import Variable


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
