"""Puts a written Zarr store in its place on a file system.

Until it is whole, it is a hidden directory of chunks with no metadata, which nothing takes for a store.
"""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from daskmap.io.zarr.drafts import Draft
from daskmap.io.zarr.nodes import LocalNode
from daskmap.io.zarr.targets import LocalTarget, NewTarget, Target, remove_directory
from daskmap.program.access import Axes
from daskmap.program.program import Variable

_MAX_QUOTED_CHARACTERS = 40
"""A hidden directory has so much of the store's name in its own, which must stay within 255 bytes."""


class LocalDraft(Draft):
    """A store that is written in a hidden directory beside its path, and then renamed."""

    def __init__(self, path: Path, overwrite: bool, is_checkpoint: bool = False) -> None:
        super().__init__(LocalNode(path), overwrite, is_checkpoint)
        self._path = path
        self._staging = self._hidden_path("partial")
        self._check_replaceable()
        self._check_groups_above()

    def _create_target(self, variable: Variable, axes: Axes, member: str, zarr_options: dict[str, Any]) -> NewTarget:
        path = self._staging / member
        return LocalTarget.create(path, variable, axes, **zarr_options)

    def final_targets(self) -> list[Target]:
        targets = self._targets.items()
        return [replace(target, path=str(self._path / member)) for member, target in targets]

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._staging.mkdir()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._commit()
        finally:
            remove_directory(self._staging)

    def _hidden_path(self, purpose: str) -> Path:
        name = self._path.name[:_MAX_QUOTED_CHARACTERS]
        return self._path.with_name(f".{name}.{purpose}-{uuid.uuid4().hex[:12]}")

    def _check_replaceable(self) -> bool:
        """Return whether there is a store to replace. Raise if something is there that must not be deleted."""
        path = self._path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return False
        self._check_may_replace(self._node.children())
        return True

    def _commit(self) -> None:
        for partial_chunk in self._staging.rglob("*.partial"):  # Left by a worker that died as it wrote.
            partial_chunk.unlink()
        for key, metadata in self._metadata_files().items():
            (self._staging / key).write_bytes(metadata)
        old = self._hidden_path("replaced")
        try:
            if self._check_replaceable():
                self._path.rename(old)
            self._staging.rename(self._path)
        finally:
            if old.exists() and not self._path.exists():
                old.rename(self._path)
        self._tell_groups_above()
        remove_directory(old)
