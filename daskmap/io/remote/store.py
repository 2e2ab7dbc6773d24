"""Requests to a remote store. Each ends within a time-out, and its errors name the store but no credentials.

This module imports Zarr, so the others import it only once they meet a URL.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import zarr
from zarr.abc.store import ByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import FsspecStore, WrapperStore

from daskmap.io.remote.filesystems import apply_s3_defaults, close_at_exit, is_s3, should_retry
from daskmap.io.remote.uploads import upload
from daskmap.io.urls import redact
from daskmap.io.zarr.chunks import missing_chunk

T = TypeVar("T")

_DEFAULT_TIMEOUT = 300
"""Seconds for one request with all its retries, unless Zarr's `async.timeout` is set."""
_RETRY_DELAYS = (0.2, 0.8, 3.2, 12.8)
"""The longest waits, in seconds, before the retries that the file system does not make itself."""
_LISTING_TIMEOUTS = 10
"""A listing takes a request for each thousand objects, so it gets this many times the time-out."""


@dataclass(frozen=True, repr=False)
class Remote:
    """The objects under one prefix. It holds the credentials, and takes them to the workers."""

    store: Any
    """Zarr's FsspecStore or ObjectStore. Only the first can be listed, and copy and delete objects."""
    prefix: str
    """The path within the store, which may be empty."""
    label: str
    """The URL without its credentials."""
    timeout: float

    @classmethod
    def of(cls, store: Any, prefix: str = "") -> "Remote":
        if isinstance(store, FsspecStore):
            label = join_keys(store.fs.unstrip_protocol(store.path), prefix)
        else:
            label = join_keys(str(store), prefix)
        timeout = zarr.config.get("async.timeout", None) or _DEFAULT_TIMEOUT
        return cls(apply_s3_defaults(store), prefix, redact(label), timeout)

    def __str__(self) -> str:
        return self.label

    @property
    def identity(self) -> Hashable:
        """This is equal only for the same objects. Labels are not enough: two servers may have buckets of one name."""
        if isinstance(self.store, FsspecStore):
            return self.store.fs, self._path("")
        return id(self.store), self.prefix

    def child(self, name: str) -> "Remote":
        """Return the objects under a name within this prefix."""
        prefix = join_keys(self.prefix, name)
        return Remote(self.store, prefix, join_keys(self.label, name), self.timeout)

    def parent(self) -> "Remote | None":
        """Return the prefix above this one, or None at the top of the bucket."""
        path = self._path("").rpartition("/")[0]
        if not path:
            return None
        store = FsspecStore(self.store.fs, path=path)
        return Remote(store, prefix="", label=self.label.rpartition("/")[0], timeout=self.timeout)

    async def get(self, key: str, byte_range: ByteRequest | None = None) -> Buffer | None:
        """Return an object or a part of it, or None if the server says that there is no such object."""
        prototype = zarr.core.buffer.cpu.buffer_prototype
        path = join_keys(self.prefix, key)
        return await self._request(f"read {key}", lambda: self.store.get(path, prototype, byte_range))

    async def put(self, key: str, contents: bytes) -> None:
        async def send() -> None:
            if isinstance(self.store, FsspecStore):
                await self._make_folder_for(key)
                await self.store.fs._pipe_file(self._path(key), contents)
            else:
                await self.store.set(join_keys(self.prefix, key), zarr.core.buffer.cpu.Buffer.from_bytes(contents))

        await self._request(f"write {key}", send)

    async def upload(self, draft_id: str, key: str, contents: bytes) -> None:
        """Write a chunk, unless the write that it belongs to has been given up."""
        await upload(draft_id, self, partial(self.put, key, contents))

    async def copy(self, source: str, key: str) -> None:
        """Copy an object on the server."""

        async def send() -> None:
            await self._make_folder_for(key)
            await self.store.fs._cp_file(self._path(source), self._path(key))

        await self._request(f"copy to {key}", send)

    async def delete(self, key: str) -> None:
        await self._request(f"delete {key}", lambda: self.store.fs._rm_file(self._path(key)))

    async def list_objects(self) -> dict[str, dict[str, Any]]:
        """Return the size, the time and so on of each object by its key. One at the prefix itself has the key ""."""
        filesystem = self.store.fs
        root = self._path("")
        filesystem.invalidate_cache()
        find = partial(filesystem._find, root, detail=True)
        found = await self._request("list objects", find, _LISTING_TIMEOUTS * self.timeout)
        return {
            path.removeprefix(root).removeprefix("/"): details
            for path, details in found.items()
            # Consoles make an empty object whose name ends in a slash, to stand for a folder.
            if not path.endswith("/")
        }

    async def list_names(self) -> list[str]:
        """Return the names of the objects and the prefixes that are right under this one."""
        self.store.fs.invalidate_cache()
        paths = await self._request("list objects", partial(self.store.fs._ls, self._path(""), detail=False))
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    async def check_bucket(self) -> None:
        """Raise if the S3 bucket does not exist. To a reader, that looks just like a missing object."""
        if not is_s3(self.store):
            return
        bucket = self.store.path.partition("/")[0]
        head_bucket = partial(self.store.fs._call_s3, "head_bucket", Bucket=bucket)
        try:
            await self._request("find the bucket", head_bucket)
        except FileNotFoundError:
            raise FileNotFoundError(f"the bucket of {self.label} does not exist") from None
        except PermissionError:
            pass  # The credentials may reach no further than the array's own prefix.

    def _path(self, key: str) -> str:
        return join_keys(self.store.path, self.prefix, key)

    async def _make_folder_for(self, key: str) -> None:
        """Make the key's folder on a file system that fsspec has to wrap, such as SFTP. Object stores have none."""
        if hasattr(self.store.fs, "sync_fs"):
            await self.store.fs._makedirs(self._path(key).rpartition("/")[0], exist_ok=True)

    async def _request(self, action: str, send: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        """Send a request, with retries and a time-out. Its errors say "cannot `action` at" the label."""
        close_at_exit(self.store)
        seconds = timeout or self.timeout
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                return await self._send_with_retries(send)
        except Exception as error:
            kind = _error_type(error)
            reason = f"no answer in {seconds:g} s" if deadline.expired() else f"{type(error).__name__}: {error}"
        # Raised out here, it has no link to the library's error, which may hold credentials and may not pickle.
        raise kind(f"cannot {action} at {self.label}: {redact(reason)}")

    async def _send_with_retries(self, send: Callable[[], Awaitable[T]]) -> T:
        for delay in _RETRY_DELAYS:
            try:
                return await send()
            except Exception as error:
                if not should_retry(self.store, error):
                    raise
            # Requests that failed together should not come back together.
            await asyncio.sleep(random.SystemRandom().uniform(delay / 2, delay))
        return await send()


def join_keys(*parts: str) -> str:
    """Join the parts that are not empty with single slashes."""
    return "/".join(part.rstrip("/") for part in parts if part)


def _error_type(error: Exception) -> type[OSError]:
    kinds = (PermissionError, FileNotFoundError, TimeoutError)
    return next((kind for kind in kinds if isinstance(error, kind)), OSError)


class RemoteReader(WrapperStore[Any]):
    """The store through which Zarr reads one box, or the metadata, from a Remote."""

    def __init__(self, remote: Remote, needs_every_chunk: bool = False) -> None:
        super().__init__(remote.store)
        self.has_missed = False
        """Whether it has found any object to be missing."""
        self._remote = remote
        self._needs_every_chunk = needs_every_chunk
        self._shard_indices: dict[str, asyncio.Future[Buffer | None]] = {}

    def __str__(self) -> str:
        return self._remote.label

    __repr__ = __str__

    @property
    def read_only(self) -> bool:
        return True

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if isinstance(byte_range, SuffixByteRequest):
            # Zarr asks for the index at the end of a shard again for each chunk in it.
            if key not in self._shard_indices:
                self._shard_indices[key] = asyncio.ensure_future(self._remote.get(key, byte_range))
            contents = await self._shard_indices[key]
        else:
            contents = await self._remote.get(key, byte_range)
        if contents is None:
            if self._needs_every_chunk:
                raise missing_chunk(self._remote, key)
            self.has_missed = True
        return contents

    def get_ranges(self, *arguments: Any, **options: Any) -> Any:
        """Read parts of a shard, as later versions of Zarr do."""
        # WrapperStore's method would bypass `get`, and Store's calls it.
        base: Any = Store
        return base.get_ranges(self, *arguments, **options)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        async for name in self._store.list_dir(join_keys(self._remote.prefix, prefix)):
            yield name


class RemoteWriter(WrapperStore[Any]):
    """The store through which Zarr writes chunks to a Remote, and reads those that it has to merge."""

    def __init__(self, remote: Remote, draft_id: str) -> None:
        super().__init__(remote.store)
        self._remote = remote
        self._draft_id = draft_id

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        return await self._remote.get(key, byte_range)

    def get_ranges(self, *arguments: Any, **options: Any) -> Any:
        base: Any = Store
        return base.get_ranges(self, *arguments, **options)

    async def set(self, key: str, value: Buffer) -> None:
        await self._remote.upload(self._draft_id, key, value.to_bytes())
