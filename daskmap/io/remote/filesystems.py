"""Opens fsspec's file systems as Zarr stores, set up for many requests in flight."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Mapping
from typing import Any

from daskmap.io.libraries import is_instance
from daskmap.io.urls import redact
from daskmap.program.values import MAX_REQUESTS

_to_close: set[Any] = set()
"""The file systems that have made a request in this process."""


def open_url(url: str, storage_options: Mapping[str, Any] | None) -> Any:
    """Return Zarr's store for the URL. This makes no request."""
    from zarr.storage import FsspecStore

    try:
        return FsspecStore.from_url(url, dict(storage_options or {}))
    except ImportError as error:
        advice = ' `pip install "daskmap[s3]"` does that.' if "s3fs" in str(error) else ""
        message = f"{redact(url)} needs a package on the client and the workers: {str(error).rstrip('.')}.{advice}"
        raise ImportError(message) from None


def apply_s3_defaults(store: Any) -> Any:
    """Return a store for the same objects. One on S3 gets the defaults below, unless the user has set them."""
    from zarr.storage import FsspecStore

    if not is_s3(store):
        return store
    options = dict(store.fs.storage_options)
    options["asynchronous"] = True
    # A remembered listing would say that a chunk written since is missing.
    options["use_listings_cache"] = False
    # Otherwise s3fs asks for each chunk's size before it reads the chunk.
    options.setdefault("max_concurrency", 1)
    # botocore keeps only ten connections.
    given_config = options.get("config_kwargs") or {}
    options["config_kwargs"] = {"max_pool_connections": MAX_REQUESTS} | given_config
    filesystem = type(store.fs)(*store.fs.storage_args, **options)
    return FsspecStore(filesystem, store.read_only, store.path, store.allowed_exceptions)


def close_at_exit(store: Any) -> None:
    """Have the store's connections closed when the process ends. Otherwise aiohttp logs each one that is open."""
    if (is_s3(store) or _is_http(store)) and store.fs not in _to_close:
        _to_close.add(store.fs)
        atexit.register(_close, store.fs, asyncio.get_running_loop(), os.getpid())


def _close(filesystem: Any, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    async def close_session() -> None:
        session = await filesystem.set_session()
        await session.close()

    # A forked child has no thread that runs the loop.
    if os.getpid() == pid and loop.is_running():
        with contextlib.suppress(Exception):
            asyncio.run_coroutine_threadsafe(close_session(), loop).result(timeout=1)


def should_retry(store: Any, error: Exception) -> bool:
    """Return whether the error may be transient, and the store's own library has not tried hard enough."""
    if is_s3(store):
        # s3fs retries broken connections. botocore retries a status only within a quota, which one window can use up.
        response = getattr(error.__cause__, "response", None) or {}
        return _is_transient(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    if _is_http(store):
        import aiohttp

        if isinstance(error, aiohttp.ClientResponseError):
            return _is_transient(error.status)
        return isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
    return False


def _is_transient(status: int) -> bool:
    return status in (408, 429, 500, 502, 503, 504)


def is_s3(store: Any) -> bool:
    """Return whether the store makes its requests through s3fs."""
    return is_instance(getattr(store, "fs", None), "s3fs", "S3FileSystem")


def _is_http(store: Any) -> bool:
    return is_instance(getattr(store, "fs", None), "fsspec.implementations.http", "HTTPFileSystem")


def is_in_memory(store: Any) -> bool:
    """Return whether an FsspecStore or an ObjectStore keeps its data in this process, where workers cannot see it."""
    layer = store
    while layer is not None:
        if is_instance(layer, "fsspec.implementations.memory", "MemoryFileSystem"):
            return True
        if is_instance(layer, "obstore.store", "MemoryStore"):
            return True
        # Wrappers, caches and archives each keep what they wrap under one of these names.
        inner = (getattr(layer, name, None) for name in ("sync_fs", "fs", "of", "store"))
        layer = next((each for each in inner if each is not None and each is not layer), None)
    return False
