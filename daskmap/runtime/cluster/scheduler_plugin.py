"""daskmap's plugin in Dask's scheduler.

The tasks of a run need each other, and Dask does not know that. So when one of them fails, is cancelled or loses its
worker, the plugin stops them all. It also publishes the tiles that they leave, and lets runs share the workers' memory.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import WorkerState

from daskmap.lowering.graph import TaskId
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.keys import run_of, run_of_task
from daskmap.runtime.cluster.status import OFF_GPU_METRIC

_HOLD_SECONDS = 60
"""How long the record of a stopped run waits for a client that is busy elsewhere."""
_RESTART_SECONDS = 10
"""How long a nanny is given to replace its dead worker."""
_POLL_SECONDS = 0.2
_RUNS_BETWEEN_TRIMS = 64


@dataclass
class _Run:
    """What the scheduler knows of one run."""

    client: str
    addresses: set[str]
    need: int = 0
    """The bytes that it may take on each worker."""
    promised: dict[str, int] = field(default_factory=dict)
    """The bytes that it will leave on each worker, by address."""
    pending: set[Key] = field(default_factory=set)
    """Its Dask tasks that have not ended."""
    has_failed: bool = False
    unwanted: set[Key] = field(default_factory=set)
    """The tiles that the client dropped before they were made."""
    tasks_done: dict[str, int] = field(default_factory=dict)
    """How many tasks of its graph each worker has run."""
    written: list[TaskId] = field(default_factory=list)
    """Its stores that have ended."""
    announced: dict[str, Collection[TaskId]] = field(default_factory=dict)
    """The tasks of its graph that each worker last said that it was running."""
    death: tuple[Collection[TaskId], list[Key]] | None = None
    """If a worker died: the tasks that it had announced, and the Dask tasks that it had."""


class DaskmapSchedulerPlugin(SchedulerPlugin):
    """Tracks each run from its admission to its end, and answers clients and workers."""

    name = "daskmap"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        dask_internals.check_scheduler(scheduler)
        self._scheduler = scheduler
        self._runs: dict[str, _Run] = {}
        self._stopped: dict[str, _Run] = {}
        self._run_count = 0
        self._names_with_nanny = {address: ws.name for address, ws in scheduler.workers.items() if ws.nanny}
        self._restarting: dict[Any, float] = {}
        """For the name of each dead worker that has a nanny, the time until which it is expected back."""
        self._background: set[asyncio.Task[None]] = set()
        dask_internals.add_handlers(
            scheduler, self.status, self.who_has, self.admit, self.poll, self.claim, self.announce
        )
        dask_internals.add_listeners(scheduler, self.withdraw, self.drop_tile)
        dask_internals.add_listeners(
            scheduler, self.progress, self.wrote, self.finished, self.gave_up, self.link_failed
        )

    # Questions from clients

    def status(self) -> tuple[list[tuple[Any, ...]], bool]:
        """Return the fields of a `ClusterStatus`, as plain tuples."""
        promised = sum((Counter(run.promised) for run in self._runs.values()), Counter[str]())
        reports = []
        for ws in self._scheduler.workers.values():
            if ws.status in (Status.running, Status.paused):
                held = self._resident_bytes(ws) + promised[ws.address]
                # Dask takes the tiles within a running task for unmanaged memory.
                unmanaged = max(ws.memory.unmanaged_old - self._reserved_bytes(ws.address), 0)
                is_stuck = ws.status == Status.paused and not ws.executing
                reports.append((ws.address, ws.server_id, held, unmanaged, is_stuck))
                self._restarting.pop(ws.name, None)  # Not when it joins, since it takes no work for a moment.
        now = time.monotonic()
        self._restarting = {name: until for name, until in self._restarting.items() if until > now}
        return reports, bool(self._restarting)

    def who_has(self, keys: Collection[Key]) -> list[tuple[list[str], int]]:
        """Return, for each key, the addresses of the workers that hold it, and its size in bytes."""
        places: list[tuple[list[str], int]] = []
        for ts in map(self._scheduler.tasks.get, keys):
            if ts:
                places.append(([ws.address for ws in ts.who_has or ()], ts.get_nbytes()))
            else:
                places.append(([], 0))
        return places

    def admit(
        self, run: str, client: str, addresses: Collection[str], need: int, promised: dict[str, int], capacity: int
    ) -> tuple[list[tuple[Any, ...]], bool] | None:
        """Reserve memory for a run, and return the status from just before. Return None if others leave too little."""
        for address in self._scheduler.workers.keys() & addresses:
            others = self._reserved_bytes(address)
            if need and others and self._resident_bytes(self._scheduler.workers[address]) + others + need > capacity:
                return None
        status = self.status()
        self._runs[run] = _Run(client, set(addresses), need, promised)
        return status

    def poll(self, run: str) -> tuple[int, list[str]] | None:
        """Return how many of a run's tasks are done and which of its workers are stuck, or None for an unknown run."""
        if not (state := self._runs.get(run)):
            return None
        workers = filter(None, map(self._scheduler.workers.get, state.addresses))
        stuck = [ws.address for ws in workers if ws.address not in state.tasks_done and _cannot_start(ws, run)]
        return sum(state.tasks_done.values()), stuck

    def claim(self, run: str) -> tuple[list[TaskId], tuple[Collection[TaskId], list[Key]] | None]:
        """End a run that has been interrupted. Return its finished stores, and what is known of a worker's death."""
        self._stop(run)
        state = self._stopped.pop(run, None)
        return (state.written, state.death) if state else ([], None)

    # Messages from clients, in order with their graphs

    def withdraw(self, run: str, **_: Any) -> None:
        """Stop a run, and forget it."""
        self.claim(run)

    def drop_tile(self, key: Key, client: str) -> None:
        """Release a tile, which may not have been made yet."""
        if state := self._runs.get(run_of(key) or ""):
            state.unwanted.add(key)
        dask_internals.release(self._scheduler, [key], client)

    # Messages from workers

    def progress(self, run: str, worker: str, tasks_done: int) -> None:
        if state := self._runs.get(run):
            state.tasks_done[worker] = tasks_done

    def wrote(self, run: str, worker: str, number: TaskId) -> None:
        if state := self._runs.get(run) or self._stopped.get(run):
            state.written.append(number)

    def announce(self, run: str, worker: str, numbers: Collection[TaskId]) -> None:
        """Note the tasks that a worker is about to run, which are the suspects if it dies."""
        if state := self._runs.get(run):
            state.announced[worker] = numbers

    def finished(self, run: str, worker: str, tasks_done: int, sizes: Collection[tuple[Key, int]]) -> None:
        """Publish the keys that a device has left, if they are still wanted. This comes before its task's end."""
        self.progress(run, worker, tasks_done)
        state = self._runs.get(run)
        wanted = {key: nbytes for key, nbytes in sizes if state and key not in state.unwanted}
        if state and worker in self._scheduler.workers:
            dask_internals.publish(self._scheduler, worker, wanted, state.client)
        dask_internals.discard(self._scheduler, worker, [key for key, _ in sizes if key not in wanted])

    def gave_up(self, run: str, worker: str) -> None:
        """Stop a run that a worker cannot go on with, through no fault of the program."""
        self._stop(run)

    def link_failed(self, worker: str, peer: str) -> None:
        """Stop the runs that may have lost a message between two workers."""
        if runs := [run for run, state in self._runs.items() if {worker, peer} <= state.addresses]:
            self._in_background(self._stop_once_heard_from(peer, runs))

    # The scheduler's hooks

    def update_graph(
        self, scheduler: Scheduler, *, client: str, keys: set[Key], annotations: Mapping[str, Any], **_: Any
    ) -> None:
        if not (run := run_of_task(next(iter(keys), None))):
            return
        addresses = {address for key in keys for address in annotations["workers"][key]}
        state = self._runs[run] = self._runs.get(run) or self._stopped.get(run) or _Run(client, addresses)
        state.pending = set(keys)
        if run in self._stopped or not addresses <= scheduler.workers.keys():
            asyncio.get_running_loop().call_soon(self._stop, run)
        self._run_count += 1
        if self._run_count % _RUNS_BETWEEN_TRIMS == 0:
            dask_internals.trim_history(scheduler)

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        run = run_of_task(key) if self._runs else None
        if not run or run not in self._runs or key not in self._runs[run].pending:
            return
        state = self._runs[run]
        later = asyncio.get_running_loop().call_soon  # No transition can be started from within one.
        if finish in ("memory", "erred"):
            state.pending.remove(key)
        if finish == "memory":
            # If the task stayed known and its worker died, Dask would run it again without its peers.
            later(dask_internals.release, self._scheduler, [key], state.client)
            if not state.pending and not state.has_failed:
                del self._runs[run]
        elif finish in ("erred", "released", "forgotten"):
            state.has_failed = True
            later(self._stop, run)

    def log_event(self, topic: str, msg: Any) -> None:
        """Note a worker's death."""
        departure = dask_internals.departure_in(topic, msg)
        if not departure:
            return
        address = departure.address
        name = self._names_with_nanny.pop(address, None)
        if departure.is_expected:
            return
        if name is not None:
            self._restarting[name] = time.monotonic() + _RESTART_SECONDS
        for state in self._runs.values():
            if address in state.addresses:
                state.death = state.announced.get(address, ()), departure.tasks

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        for run, state in list(self._runs.items()):
            if worker in state.addresses:
                self._stop(run)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        if ws.nanny:
            self._names_with_nanny[worker] = ws.name

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run, state in (self._runs | self._stopped).items():
            if state.client == client:
                self.withdraw(run)

    def restart(self, scheduler: Scheduler) -> None:
        self._runs.clear()
        self._stopped.clear()

    # Helpers

    def _reserved_bytes(self, address: str) -> int:
        return sum(state.need for state in self._runs.values() if address in state.addresses)

    def _resident_bytes(self, ws: WorkerState) -> int:
        """Return the bytes of data on a worker's device, less what is spilled and what belongs to runs under way."""
        of_runs = 0
        if self._runs:
            of_runs = sum(ts.get_nbytes() for ts in ws.has_what if run_of(ts.key) in self._runs)
        spilled = ws.metrics.get("spilled_bytes", {}).get("memory", 0)
        off_device = ws.metrics.get(OFF_GPU_METRIC, spilled)
        return max(ws.nbytes - off_device - of_runs, 0)

    def _stop(self, run: str) -> None:
        """Cancel what a run has not finished, and have its workers drop what they hold for it."""
        if not (state := self._runs.pop(run, None)):
            return
        self._stopped[run] = state
        asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._stopped.pop, run, None)
        dask_internals.cancel(self._scheduler, state.pending, state.client)
        # Uploads and pieces may be waiting on a worker that Dask never gave its task.
        addresses = state.addresses & self._scheduler.workers.keys()
        self._in_background(dask_internals.call_workers(self._scheduler, addresses, "close_run", run=run))

    async def _stop_once_heard_from(self, address: str, runs: Collection[str]) -> None:
        """Stop the runs when the worker proves to be alive. If it is dead or frozen, its removal stops them."""
        ws = self._scheduler.workers.get(address)
        await asyncio.sleep(_POLL_SECONDS)
        last_seen = ws and ws.last_seen
        while ws and ws.status != Status.closed and ws.last_seen == last_seen:
            await asyncio.sleep(_POLL_SECONDS)
        for run in runs:
            self._stop(run)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _cannot_start(ws: WorkerState, run: str) -> bool:
    """Return whether the worker is paused, and runs nothing but other runs that have had to wait."""
    return ws.status == Status.paused and all(
        ts in ws.long_running and run_of_task(ts.key) not in (None, run) for ts in ws.executing
    )
