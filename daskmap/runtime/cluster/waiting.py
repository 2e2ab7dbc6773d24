"""Waits on a cluster without ever hanging: each wait races a check of the scheduler and the run's workers."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.client import _wait

from daskmap.errors import DoesNotFit
from daskmap.runtime.cluster.rpc import call_plugin_async, check_running, get_status_async, run_in_loop

_INTERVAL = 0.5
_STUCK_SECONDS = 30
_SECONDS_A_TASK = 1e-3
"""For which the scheduler may be deaf while it takes in a graph."""

Check = Callable[[], Awaitable[None]]


class Interrupted(Exception):
    """Tasks or data were lost, most likely with a worker."""


def wait_with_checks(client: Client, start: Callable[[], Awaitable[Any]], check: Check) -> Any:
    """Runs `start()` in the client's event loop, and `check()` now and then until it ends."""

    async def race() -> Any:
        work = asyncio.ensure_future(start())
        try:
            while not (await asyncio.wait([work], timeout=_INTERVAL))[0]:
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
    """Raises what a task raised."""
    if not any(future.status == "error" for future in futures):
        # `distributed.wait` needs a current client, and making one current changes Dask's scheduler for all threads.
        await _wait(futures)
    await raise_any_error(futures)


async def raise_any_error(futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        if future.status == "error":
            await future


@dataclass
class HealthMonitor:
    """Checks on the workers of one run."""

    client: Client
    workers: dict[str, str]
    """The id at each address."""
    tasks: int = 0
    _stuck_since: float | None = None

    async def check_workers(self) -> None:
        present = await get_status_async(self.client, self.tasks * _SECONDS_A_TASK)
        if not present.has_all(self.workers.values()):
            raise Interrupted
        self._note([each.address for each in present.workers if each.is_stuck and each.address in self.workers])

    async def tasks_done(self, run: str) -> int | None:
        """None if the scheduler has no such run: it has ended, one way or another, or not yet begun."""
        done, stuck = await call_plugin_async(self.client, "poll", self.tasks * _SECONDS_A_TASK, run=run) or (None, [])
        self._note(stuck)
        return done

    def _note(self, stuck: Sequence[str]) -> None:
        self._stuck_since = (self._stuck_since or time.monotonic()) if stuck else None
        if self._stuck_since and time.monotonic() - self._stuck_since > _STUCK_SECONDS:
            raise DoesNotFit(
                f"Dask has kept worker {stuck[0]} paused for {_STUCK_SECONDS} s, as its process holds too much memory "
                "that is not Dask's data. Restart it, raise its limit, or pass a lower memory=."
            )
