"""Puts a written Zarr store in its place at a URL, where nothing can be renamed.

A new store is written in place, and gets its metadata last. One that replaces another is staged under a hidden
prefix within it, and copied on the server once it is whole. Meanwhile a marker object says that the chunks there
are daskmap's, so that a later write may delete them if this process is killed.

Before any work, the client checks that the bucket exists, and that it may list, write and delete there. Before it
writes the metadata, it checks that all chunks are there.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

from daskmap.errors import DaskmapError
from daskmap.io.remote.arrays import RemoteTarget
from daskmap.io.remote.nodes import RemoteNode
from daskmap.io.remote.store import Remote, join_keys
from daskmap.io.remote.uploads import new_draft_id
from daskmap.io.remote.window import run_all, run_one
from daskmap.io.zarr.drafts import Draft
from daskmap.io.zarr.nodes import is_member_name
from daskmap.io.zarr.targets import NewTarget, Target, array_metadata
from daskmap.program.access import Axes
from daskmap.program.program import Variable
from daskmap.program.values import MAX_REQUESTS

_MARKER = ".daskmap-writing-"
_STAGING = ".daskmap-staged-"
"""The draft's id follows each of these."""

_METADATA_KEY = re.compile(r"(\d+/)?(zarr\.json|\.zarray|\.zattrs)")
_CHUNK_KEY = re.compile(r"(\d+/)?c([./]\d+)*|\d+([./]\d+)*")
"""These match the keys of an array of Zarr 2 or 3, or of a member of a checkpoint. Nothing else is deleted."""


class RemoteDraft(Draft):
    """A store at a URL, which is written in place if it is new, and staged if it replaces another."""

    def __init__(
        self, remote: Remote, overwrite: bool, is_checkpoint: bool, stop_uploads: Callable[[str], None]
    ) -> None:
        """Check the location, and that it may be written. `stop_uploads` stops a draft's uploads on all workers."""
        super().__init__(RemoteNode(remote), overwrite, is_checkpoint)
        self._remote = remote
        self._stop_uploads = stop_uploads
        self._id = new_draft_id()
        self._marker = _MARKER + self._id
        self._staging = ""
        """The prefix under which the chunks are written. It is empty for a store that is written in place."""
        run_one(remote.check_bucket())
        self._check_replaceable(self._list_keys())
        self._check_groups_above()
        self._check_permissions()

    def _create_target(self, variable: Variable, axes: Axes, member: str, zarr_options: dict[str, Any]) -> NewTarget:
        assert variable.storage
        remote = self._remote.child(join_keys(self._staging, member))
        return RemoteTarget(
            shape=variable.shape,
            dtype=variable.dtype,
            name=member or self.location.rpartition("/")[2],
            path=join_keys(self.location, member),
            chunks=variable.storage.chunks,
            metadata_files=array_metadata(variable, axes, **zarr_options),
            axes=axes,
            remote=remote,
            draft_id=self._id,
        )

    def final_targets(self) -> list[Target]:
        targets: list[Target] = []
        for member, target in self._targets.items():
            assert isinstance(target, RemoteTarget)
            targets.append(replace(target, remote=self._remote.child(member)))
        return targets

    def __enter__(self) -> Self:
        keys = self._list_keys()
        self._check_replaceable(keys)
        self._staging = _STAGING + self._id if keys else ""
        if not self._staging:
            run_one(self._remote.put(self._marker, b""))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._discard()
            return
        try:
            keys = self._list_keys()
            self._check_whole(keys)
            if self._staging:
                self._check_replaceable(keys)
            self._write_metadata(self._staging)
        except BaseException:
            self._discard()
            raise
        if self._staging:
            self._replace_old_store(keys)
        self._tell_groups_above()
        self._tidy_up()

    # Checks

    def _check_replaceable(self, keys: Collection[str]) -> None:
        visible = [key for key in keys if not _is_hidden(key)]
        if not visible or _is_unfinished(keys):
            return
        names = {key.partition("/")[0] for key in visible if is_member_name(key)}
        self._check_may_replace(RemoteNode(self._remote.child(name)) for name in sorted(names))

    def _check_permissions(self) -> None:
        """Make one request of each kind that the write will need, so that none is refused after the work is done."""
        probe = f"{_STAGING}{self._id}/probe"
        run_one(self._remote.put(probe, b"daskmap"))
        try:
            if self._overwrite:
                run_one(self._remote.copy(probe, f"{probe}-copy"))
                self._delete([f"{probe}-copy"])
        finally:
            self._delete([probe])

    def _check_whole(self, keys: Collection[str]) -> None:
        """Raise unless every chunk is there, and no other writer has been at work."""
        if not self._staging and not self._is_only_writer(keys):
            raise DaskmapError(f"something else has written to {self.location} during this write")
        found = len(self._written_chunks(keys))
        expected = sum(map(_count_chunks, self._targets.values()))
        if found != expected:
            raise DaskmapError(
                f"the workers wrote {expected} chunks to {self.location}, and the client finds {found} there. "
                "The URL must lead to the same place for all of them."
            )

    def _written_chunks(self, keys: Collection[str]) -> list[str]:
        """Return the keys of this draft's chunks, without the staging prefix."""
        return [key for key in _keys_under(self._staging, keys) if _CHUNK_KEY.fullmatch(key)]

    def _is_only_writer(self, keys: Collection[str]) -> bool:
        markers = [key for key in keys if key.startswith(_MARKER)]
        return markers == [self._marker] and not _has_metadata(keys)

    # Committing

    def _write_metadata(self, prefix: str) -> None:
        """Write the members' metadata, and then the root's, which makes the store visible."""
        *others, last = [(join_keys(prefix, key), contents) for key, contents in self._metadata_files().items()]
        run_all((self._remote.put(*each) for each in others), MAX_REQUESTS)
        run_one(self._remote.put(*last))

    def _replace_old_store(self, keys: Collection[str]) -> None:
        """Copy the staged store over the old one.

        The old metadata goes first and the new comes last, so that nothing opens a mixture of the two stores.
        """
        chunks = self._written_chunks(keys)
        try:
            run_one(self._remote.put(self._marker, b""))
            self._delete(filter(_METADATA_KEY.fullmatch, keys))
            self._delete(set(filter(_CHUNK_KEY.fullmatch, keys)).difference(chunks))
            copies = (self._remote.copy(join_keys(self._staging, key), key) for key in chunks)
            run_all(copies, MAX_REQUESTS)
            self._write_metadata("")
        except BaseException as error:
            staged = self._remote.child(self._staging)
            error.add_note(f"The new store is whole at {staged}, but could not be copied to {self.location}.")
            raise

    # Cleaning up

    def _tidy_up(self) -> None:
        """Delete the marker and the staged copy, and those that earlier writes have left."""
        with self._warn_of_leftovers():
            self._delete(filter(_is_hidden, self._list_keys()) if self._staging else [self._marker])

    def _discard(self) -> None:
        self._stop_uploads(self._id)
        with self._warn_of_leftovers():
            keys = self._list_keys()
            if self._staging:
                self._delete(key for key in keys if key.startswith(self._staging))
                return
            if self._is_only_writer(keys):
                self._delete(filter(_METADATA_KEY.fullmatch, keys))
                self._delete(filter(_CHUNK_KEY.fullmatch, keys))
            self._delete([self._marker])

    @contextlib.contextmanager
    def _warn_of_leftovers(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"daskmap has left objects at {self.location}, which the next write there deletes: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _list_keys(self) -> Collection[str]:
        return run_one(self._remote.list_objects()).keys()

    def _delete(self, keys: Iterable[str]) -> None:
        run_all(map(self._remote.delete, keys), MAX_REQUESTS)


def _is_hidden(key: str) -> bool:
    return key.startswith((_MARKER, _STAGING))


def _is_unfinished(keys: Collection[str]) -> bool:
    """Return whether the keys are what a write has left that was cut off, and nothing else."""
    has_marker = any(key.startswith(_MARKER) for key in keys)
    return has_marker and all(map(_is_deletable, keys)) and not _has_metadata(keys)


def _is_deletable(key: str) -> bool:
    return _is_hidden(key) or bool(_CHUNK_KEY.fullmatch(key) or _METADATA_KEY.fullmatch(key))


def _has_metadata(keys: Collection[str]) -> bool:
    return "zarr.json" in keys or ".zarray" in keys


def _keys_under(prefix: str, keys: Iterable[str]) -> list[str]:
    start = f"{prefix}/" if prefix else ""
    return [key.removeprefix(start) for key in keys if key.startswith(start)]


def _count_chunks(target: Target) -> int:
    axes = zip(target.shape, target.chunks, strict=True)
    return math.prod(-(-extent // length) for extent, length in axes)
