"""A client's calls to daskmap's scheduler plugin. Each ends within a time-out, whatever has become of the scheduler."""

import asyncio
import pkgutil
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from daskmap.errors import DaskmapError
from daskmap.release import VERSION
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.scheduler_plugin import DaskmapSchedulerPlugin
from daskmap.runtime.cluster.session import session_of
from daskmap.runtime.cluster.status import ClusterStatus

_CUT_OFF = "the client has lost its scheduler, and with it the cluster's tiles"


def check_running(client: Client) -> None:
    """Raise `DaskmapError` unless the client is connected to its scheduler."""
    if client.status == "connecting":
        raise DaskmapError(_CUT_OFF)
    if client.status != "running":
        raise DaskmapError(f"the client is {client.status}, so nothing can run on it, and its tiles are gone")


async def run_at(client: Any, worker: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on the worker at this address, or on the scheduler if that is None."""
    if worker:
        results = await client.run(function, *arguments, workers=[worker])
        return results[worker]
    return await client.run_on_scheduler(function, *arguments)


async def version_at(client: Client, worker: str | None) -> str | None:
    """Return the version of daskmap on a worker or on the scheduler, or None if it has none.

    The function that is called there is of Python's standard library, so it does not need daskmap.
    """
    try:
        return await run_at(client, worker, pkgutil.resolve_name, "daskmap:__version__")
    except ImportError:
        return None


async def check_version(client: Client, worker: str | None) -> None:
    """Raise `DaskmapError` unless a worker, or the scheduler, has the client's version of daskmap."""
    if (version := await version_at(client, worker)) != VERSION:
        place = f"worker {worker}" if worker else "the scheduler"
        found = f"daskmap {version}" if version else "no daskmap"
        raise DaskmapError(f"{place} has {found}, and the client has {VERSION}. `daskmap doctor` lists all such.")


async def call_plugin_async(client: Client, method: str, grace: float = 0, /, **arguments: Any) -> Any:
    """Call a method of the scheduler plugin from the client's event loop, registering the plugin first if need be.

    The time-out is longer by `grace` seconds, for a scheduler that has been given much to do.
    """
    check_running(client)
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")) + grace
    try:
        async with asyncio.timeout(seconds):
            session = session_of(client)
            if session.plugin_connection is not dask_internals.connection_of(client):
                await check_version(client, None)
                await client.register_plugin(DaskmapSchedulerPlugin())
                session.plugin_connection = dask_internals.connection_of(client)
            return await dask_internals.call_scheduler(client, method, **arguments)
    except TimeoutError:
        raise DaskmapError(
            f"the scheduler has not answered for {seconds:.0f} s (distributed.comm.timeouts.connect)"
        ) from None
    except OSError as error:
        raise DaskmapError(_CUT_OFF) from error


def run_in_loop(client: Client, start: Callable[[], Awaitable[Any]]) -> Any:
    """Run `start()` in the client's event loop and return its result. Cancel it if this thread is interrupted."""
    check_running(client)
    tasks = []

    async def tracked() -> Any:
        tasks.append(asyncio.current_task())
        return await start()

    try:
        return client.sync(tracked)
    except KeyboardInterrupt:
        for task in filter(None, tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)
        raise


def call_plugin(client: Client, method: str, /, **arguments: Any) -> Any:
    """Call a method of the scheduler plugin, and wait for its result."""
    return run_in_loop(client, lambda: call_plugin_async(client, method, **arguments))


async def get_status_async(client: Client, grace: float = 0) -> ClusterStatus:
    """Ask the scheduler for the status of its workers, from the client's event loop."""
    return ClusterStatus.of(await call_plugin_async(client, "status", grace))


def get_status(client: Client) -> ClusterStatus:
    """Ask the scheduler for the status of its workers."""
    return run_in_loop(client, lambda: get_status_async(client))
