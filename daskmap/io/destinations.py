"""Finds where a result is to be written: at a path, or at a URL."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskmap.io.remote.filesystems import is_in_memory, open_url
from daskmap.io.urls import check_no_storage_options, is_url, redact
from daskmap.io.zarr.drafts import Draft
from daskmap.io.zarr.local_drafts import LocalDraft


@dataclass(frozen=True, repr=False)
class Destination:
    """The place at which a Zarr store is to be written. It prints without credentials."""

    location: str
    """An absolute path or a URL."""
    storage_options: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> "Destination":
        location = os.fsdecode(given).removeprefix("file://")
        if not location:
            raise ValueError("'' is not a path or a URL")
        if is_url(location):
            return cls(location, storage_options)
        check_no_storage_options(location, storage_options)
        return cls(str(Path(location).expanduser().resolve()))

    def __str__(self) -> str:
        return redact(self.location)

    @property
    def is_remote(self) -> bool:
        return is_url(self.location)

    @property
    def is_in_memory(self) -> bool:
        return self.is_remote and is_in_memory(open_url(self.location, self.storage_options))

    @property
    def directory(self) -> Path | None:
        """The directory that holds the store, if it is on a file system."""
        return None if self.is_remote else Path(self.location).parent

    def create_draft(self, overwrite: bool, stop_uploads: Callable[[str], None], is_checkpoint: bool = False) -> Draft:
        """Check that a store may be written here, and return its draft."""
        if not self.is_remote:
            return LocalDraft(Path(self.location), overwrite, is_checkpoint)
        from daskmap.io.remote.drafts import RemoteDraft
        from daskmap.io.remote.store import Remote

        if self.location.startswith(("http://", "https://")):
            raise ValueError(f"{self} cannot be written, since plain HTTP has no way to list or copy objects")
        remote = Remote.of(open_url(self.location, self.storage_options))
        return RemoteDraft(remote, overwrite, is_checkpoint, stop_uploads)
