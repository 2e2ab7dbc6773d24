"""A client's calls to the steward. Each ends within a time-out, whatever has become of the scheduler."""

import asyncio
import pkgutil
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from daskmap.errors import DaskmapError
from daskmap.release import VERSION
from daskmap.runtime.steward import Steward
from daskmap.runtime.survey import Survey

_CUT_OFF = "the client has lost its scheduler, and with it the cluster's tiles"
_registered: weakref.WeakKeyDictionary[Client, Any] = weakref.WeakKeyDictionary()


def check_running(client: Client) -> None:
    if client.status == "connecting":
        raise DaskmapError(_CUT_OFF)
    if client.status != "running":
        raise DaskmapError(f"the client is {client.status}, so nothing can run on it, and its tiles are gone")


async def run_at(client: Any, worker: str | None, *call: Any) -> Any:
    """A function with its arguments, on a worker or else on the scheduler."""
    return (await client.run(*call, workers=[worker]))[worker] if worker else await client.run_on_scheduler(*call)


async def version_at(client: Client, worker: str | None) -> str | None:
    """Of daskmap. The function that it calls there is Python's own."""
    try:
        return await run_at(client, worker, pkgutil.resolve_name, "daskmap:__version__")
    except ImportError:
        return None


async def check_version(client: Client, worker: str | None) -> None:
    if (theirs := await version_at(client, worker)) != VERSION:
        place = f"worker {worker}" if worker else "the scheduler"
        found = f"daskmap {theirs}" if theirs else "no daskmap"
        raise DaskmapError(f"{place} has {found}, and the client has {VERSION}. `daskmap doctor` lists all such.")


async def answer(client: Client, question: str, grace: float = 0, /, **arguments: Any) -> Any:
    """In the client's event loop. `grace` is for a scheduler that has been given much to do."""
    check_running(client)
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")) + grace
    try:
        async with asyncio.timeout(seconds):
            if _registered.get(client) is not client.scheduler_comm:  # A new connection may be to a new scheduler.
                await check_version(client, None)
                await client.register_plugin(Steward())
                _registered[client] = client.scheduler_comm
            return await getattr(client.scheduler, f"daskmap_{question}")(**arguments)
    except TimeoutError:
        raise DaskmapError(
            f"the scheduler has not answered for {seconds:.0f} s (distributed.comm.timeouts.connect)"
        ) from None
    except OSError as error:
        raise DaskmapError(_CUT_OFF) from error


def call(client: Client, start: Callable[[], Awaitable[Any]]) -> Any:
    """Runs `start()` in the client's event loop, and cancels it if this thread is interrupted."""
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


def ask(client: Client, question: str, /, **arguments: Any) -> Any:
    return call(client, lambda: answer(client, question, **arguments))


async def surveyed(client: Client, grace: float = 0) -> Survey:
    return Survey.of(await answer(client, "survey", grace))


def survey(client: Client) -> Survey:
    return call(client, lambda: surveyed(client))


def tell(client: Client, message: str, /, **arguments: Any) -> None:
    """It arrives after the graphs that the client has submitted. The scheduler adds which client it is from."""
    if client.status == "running":
        client._send_to_scheduler({"op": f"daskmap_{message}", **arguments})
