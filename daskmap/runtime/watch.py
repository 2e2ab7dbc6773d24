"""Waits on a cluster without ever hanging on a dead worker.

A task pinned to a worker that has left waits for ever, and Dask raises nothing. So each wait races a check that
the run's workers are still there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import CancelledError
from typing import Any

import distributed
from distributed import Client, Future, KilledWorker

from daskmap.errors import DaskmapError, WorkerLost

_INTERVAL = 0.5


def lost(addresses: Collection[str], when: str) -> WorkerLost:
    return WorkerLost(f"worker {', '.join(sorted(addresses))} left the cluster {when}")


def watched(client: Client, addresses: Collection[str], start: Callable[[], Awaitable[Any]]) -> Any:
    """Run `start()` in the client's event loop."""

    async def check() -> None:
        if client.status != "running":
            raise DaskmapError(f"the client is {client.status}: it was closed, or has lost its scheduler")
        if gone := set(addresses) - set(await client.nthreads()):
            raise lost(gone, "before the work was done")

    async def race() -> Any:
        with client.as_current():
            work = asyncio.ensure_future(start())
        try:
            while not (await asyncio.wait([work], timeout=_INTERVAL))[0]:
                await check()
            return work.result()
        except KilledWorker as error:
            raise lost([error.last_worker.address], f"while it ran {error.task}") from error
        except (CancelledError, asyncio.CancelledError, OSError) as error:
            await asyncio.sleep(_INTERVAL)  # The scheduler may not have noticed yet.
            await check()
            if isinstance(error, OSError):
                raise
            raise DaskmapError("tasks or data that the run needs were cancelled") from error
        finally:
            work.cancel()

    return client.sync(race)


def wait_for(client: Client, addresses: Collection[str], futures: Sequence[Future[Any]]) -> None:
    """Raises what a task raised."""

    async def settle() -> None:
        await distributed.wait(futures)
        for future in futures:
            if future.status == "error":
                await future

    if any(future.status != "finished" for future in futures):
        watched(client, addresses, settle)
