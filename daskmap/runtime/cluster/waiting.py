"""Waits on a cluster without ever hanging: each wait races a check of the scheduler and the run's workers."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker

from daskmap.errors import DoesNotFit
from daskmap.runtime.cluster.rpc import call_plugin_async, check_running, get_status_async, run_in_loop

_CHECK_SECONDS = 0.5
_STUCK_SECONDS = 30
_GRACE_SECONDS_PER_TASK = 1e-3
"""How long the scheduler may fail to answer while it takes in a graph, for each task of that graph."""

Check = Callable[[], Awaitable[None]]


class Interrupted(Exception):
    """Tasks or data were lost, most likely with a worker."""


def wait_with_checks(client: Client, start: Callable[[], Awaitable[Any]], check: Check) -> Any:
    """Run `start()` in the client's event loop and return its result, calling `check()` now and then meanwhile."""

    async def race() -> Any:
        work = asyncio.ensure_future(start())
        try:
            while True:
                done, _ = await asyncio.wait([work], timeout=_CHECK_SECONDS)
                if done:
                    break
                await check()
            if work.cancelled():
                raise Interrupted
            return work.result()
        except (concurrent.futures.CancelledError, KilledWorker) as error:
            raise Interrupted from error
        finally:
            work.cancel()

    try:
        return run_in_loop(client, race)
    except Interrupted:
        check_running(client)
        raise


async def wait_for_futures(futures: Sequence[Future[Any]]) -> None:
    """Wait until the futures have finished, and raise what any of their tasks raised."""
    # `distributed.wait` needs a current client, and making one current changes Dask's scheduler for all threads.
    await raise_any_error(futures)
    for future in futures:
        if future.status != "finished" and await future.exception():
            break
    await raise_any_error(futures)
    if any(future.status == "cancelled" for future in futures):
        raise Interrupted


async def raise_any_error(futures: Sequence[Future[Any]]) -> None:
    """Raise the exception of the first future that has failed, if any has."""
    for future in futures:
        if future.status == "error":
            await future


@dataclass
class HealthMonitor:
    """Checks on the workers of one run."""

    client: Client
    workers: dict[str, str]
    """The id of the worker at each of the run's addresses."""
    tasks: int = 0
    _stuck_since: float | None = None

    async def check_workers(self) -> None:
        """Raise `Interrupted` if one of the workers has left, and `DoesNotFit` if one has been stuck for long."""
        status = await get_status_async(self.client, self.tasks * _GRACE_SECONDS_PER_TASK)
        if not status.has_all(self.workers.values()):
            raise Interrupted
        stuck = (worker.address for worker in status.workers if worker.is_stuck)
        self._track_stuck([address for address in stuck if address in self.workers])

    async def tasks_done(self, run: str) -> int | None:
        """Return how many of the run's tasks are done, or None if it has ended in any way or has not yet begun."""
        grace = self.tasks * _GRACE_SECONDS_PER_TASK
        reply = await call_plugin_async(self.client, "poll", grace, run=run)
        done, stuck = reply or (None, [])
        self._track_stuck(stuck)
        return done

    def _track_stuck(self, stuck: Sequence[str]) -> None:
        if not stuck:
            self._stuck_since = None
            return
        self._stuck_since = self._stuck_since or time.monotonic()
        if time.monotonic() - self._stuck_since > _STUCK_SECONDS:
            raise DoesNotFit(
                f"Dask has kept worker {stuck[0]} paused for {_STUCK_SECONDS} s, as its process holds too much memory "
                "that is not Dask's data. Restart it, raise its limit, or pass a lower memory=."
            )
