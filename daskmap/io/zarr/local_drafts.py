"""Puts a written Zarr store in its place on a file system.

Until it is whole, it is a hidden directory of chunks with no metadata, which nothing takes for a store.
"""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Self

from daskmap.io.zarr.drafts import Draft, Metadata, check_group_above, is_member_name, parse_metadata
from daskmap.io.zarr.targets import LocalTarget, Target, remove_directory
from daskmap.program.access import Axes
from daskmap.program.program import Variable


class LocalDraft(Draft):
    """A store that is written in a hidden directory beside its path, and then renamed."""

    def __init__(self, path: Path, overwrite: bool, is_checkpoint: bool = False) -> None:
        super().__init__(str(path), overwrite, is_checkpoint)
        self._path = path
        self._staging = self._hidden_path("partial")
        self._check_replaceable()
        _check_groups_above(path)

    def _create_target(self, variable: Variable, axes: Axes, member: str) -> Target:
        path = self._staging / member
        return LocalTarget.create(path, variable, axes, attributes=self._attributes)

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
        return self._path.with_name(f".{self._path.name}.{purpose}-{uuid.uuid4().hex[:12]}")

    def _check_replaceable(self) -> bool:
        """Return whether there is a store to replace. Raise if something is there that must not be deleted."""
        path = self._path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return False
        entries = path.iterdir() if path.is_dir() else ()
        members = (each for each in entries if is_member_name(each.name))
        self._check_may_replace(
            _read_metadata(path),
            is_zarr_2=(path / ".zarray").exists(),
            members=((each, _read_metadata(each)) for each in members),
        )
        return True

    def _commit(self) -> None:
        for partial_chunk in self._staging.rglob("*.partial"):  # Left by a worker that died as it wrote.
            partial_chunk.unlink()
        for member, metadata in self._metadata_files().items():
            (self._staging / member / "zarr.json").write_bytes(metadata)
        old = self._hidden_path("replaced")
        try:
            if self._check_replaceable():
                self._path.rename(old)
            self._staging.rename(self._path)
        finally:
            if old.exists() and not self._path.exists():
                old.rename(self._path)
        remove_directory(old)


def _read_metadata(node: Path) -> Metadata:
    try:
        return parse_metadata((node / "zarr.json").read_bytes())
    except OSError:
        return {}


def _check_groups_above(path: Path) -> None:
    for group in path.parents:
        metadata = _read_metadata(group)
        check_group_above(group, metadata, is_zarr_2=(group / ".zgroup").exists())
        if not metadata:
            return
