"""daskmap's plugin in Dask's scheduler.

Left to itself, Dask answers a worker's death by scheduling the lost tasks again, on their pins, where they wait
for ever. The plugin instead stops the run, and keeps its surviving results until the client claims them. It also
lets runs share the workers' memory, and cuts finished tiles loose from the tasks that made them.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskmap.runtime.cluster.housekeeping import fold_spans, forget_groups, protect_replicas
from daskmap.runtime.cluster.keys import PREFIX, run_of
from daskmap.runtime.cluster.status import OFF_GPU_METRIC

_HOLD_SECONDS = 60
"""How long the survivors of a broken run wait for a client that is busy elsewhere."""
_RESTART_SECONDS = 10
"""How long a nanny is given to replace its dead worker."""


@dataclass
class _Run:
    """What the scheduler knows of one run."""

    client: str
    workers: dict[str, str]
    """The id of the worker at each of its addresses."""
    need: int = 0
    """The bytes that it may take on each worker."""
    promised: dict[str, int] = field(default_factory=dict)
    """The bytes that it will leave on each worker, by address."""
    wanted: Collection[Key] = ()
    """The keys for which the client holds futures."""
    pending: set[Key] = field(default_factory=set)
    """Those of them that have not finished."""
    done: int = 0
    stores: frozenset[int] = frozenset()
    """The numbers of its tasks that write to storage."""
    written: list[int] = field(default_factory=list)
    """Those of them that have finished."""
    suspects: list[Key] = field(default_factory=list)
    """The tasks that were with a worker when it died."""
    survivors: list[Key] = field(default_factory=list)


class DaskmapSchedulerPlugin(SchedulerPlugin):
    """Tracks each run from its admission to its end, and answers the calls that `rpc.py` makes."""

    name = "daskmap"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        self._runs: dict[str, _Run] = {}
        self._broken: dict[str, _Run] = {}
        self._names_with_nanny = {address: ws.name for address, ws in scheduler.workers.items() if ws.nanny}
        self._restarting: dict[Any, float] = {}
        """For the name of each dead worker that has a nanny, the time until which it is expected back."""
        self._stopping: list[_Run] = []
        protect_replicas(scheduler, self._runs)
        for handler in (self.status, self.who_has, self.admit, self.poll, self.claim):
            scheduler.handlers[f"daskmap_{handler.__name__}"] = handler
        for listener in (self.submitted, self.withdraw):
            scheduler.stream_handlers[f"daskmap_{listener.__name__}"] = listener

    # Questions from clients

    def status(self) -> tuple[list[tuple[Any, ...]], bool]:
        """Return the fields of a `ClusterStatus`, as plain tuples."""
        promised = sum((Counter(run.promised) for run in self._runs.values()), Counter[str]())
        reports = []
        for ws in self._scheduler.workers.values():
            if ws.status in (Status.running, Status.paused):
                held = self._resident_bytes(ws) + promised[ws.address]
                reports.append((ws.address, ws.server_id, held, ws.memory.unmanaged_old, _is_stuck(ws)))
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
        self, run: str, client: str, workers: dict[str, str], need: int, promised: dict[str, int], capacity: int
    ) -> tuple[list[tuple[Any, ...]], bool] | None:
        """Reserve memory for a run, and return the status from just before. Return None if others leave too little."""
        for address in workers.keys() & self._scheduler.workers.keys():
            others = sum(each.need for each in self._runs.values() if address in each.workers)
            ws = self._scheduler.workers[address]
            if others and self._resident_bytes(ws) + others + need > capacity:
                return None
        status = self.status()
        self._runs[run] = _Run(client, workers, need, promised)
        return status

    def poll(self, run: str) -> tuple[int, list[str]] | None:
        """Return how many of a run's tasks are done and which of its workers are stuck, or None for an unknown run."""
        if not (state := self._runs.get(run)):
            return None
        workers = (self._scheduler.workers.get(address) for address in state.workers)
        return state.done, [ws.address for ws in workers if ws and _is_stuck(ws)]

    def claim(self, run: str, client: str) -> tuple[list[Key], list[int], list[Key]]:
        """Hand over what is left of a broken run: its surviving keys, its finished stores, and the suspects."""
        state = self._broken.get(run) or _Run(client, {})
        survivors = [ts.key for ts in self._known_tasks(state.survivors) if ts.state == "memory"]
        self._scheduler.client_desires_keys(survivors, client)
        self.withdraw(run)
        return survivors, state.written, state.suspects

    # Messages from clients, in order with their graphs

    def submitted(
        self, run: str, client: str, workers: dict[str, str], wanted: Collection[Key], stores: Collection[int], **_: Any
    ) -> None:
        """Start to track a run whose graph has arrived. It may have finished, or lost a worker, already."""
        state = self._runs.setdefault(run, _Run(client, workers))
        state.stores = frozenset(stores)
        state.wanted = wanted
        state.pending = {ts.key for ts in self._known_tasks(wanted) if ts.state not in ("memory", "erred")}
        if not state.pending:
            self._finish(run)
        elif not all(self._has_worker(address, worker_id) for address, worker_id in workers.items()):
            self._stop(self._break(run))

    def withdraw(self, run: str, **_: Any) -> None:
        """Forget a run, and release the survivors that were held for it."""
        self._runs.pop(run, None)
        if not self._broken.pop(run, None):
            return
        if holder := self._scheduler.clients.get(PREFIX + run):
            self._scheduler.client_releases_keys([ts.key for ts in holder.wants_what], holder.client_key)
            del self._scheduler.clients[holder.client_key]

    # The scheduler's hooks

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        run = run_of(key) if self._runs else None
        if not run or run not in self._runs:
            return
        state = self._runs[run]
        if finish == "memory":
            state.done += 1
            number = key[2]
            if number in state.stores:
                state.written.append(number)
        if finish in ("memory", "erred", "forgotten") and key in state.pending:
            state.pending.remove(key)
            if not state.pending:  # Finishing starts transitions, which cannot be done from within one.
                asyncio.get_running_loop().call_soon(self._finish, run)

    def log_event(self, topic: str, msg: Any) -> None:
        """Break the runs of a worker that has left.

        This is the only hook that Dask calls after it knows of the loss, but before it reschedules the worker's tasks.
        """
        if topic != "all" or not isinstance(msg, dict) or msg.get("action") != "remove-worker":
            return
        address = msg["worker"]
        has_died = not msg["expected"]
        name = self._names_with_nanny.pop(address, None)
        if name is not None and has_died:
            self._restarting[name] = time.monotonic() + _RESTART_SECONDS
        for run, state in list(self._runs.items()):
            if address in state.workers and state.wanted:
                self._stopping.append(self._break(run))
                state.suspects = list(msg["processing-tasks"]) if has_died else []

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        while self._stopping:
            self._stop(self._stopping.pop())

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        ws = scheduler.workers[worker]
        if ws.nanny:
            self._names_with_nanny[worker] = ws.name
        self._restarting.pop(ws.name, None)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run, state in (self._runs | self._broken).items():
            if state.client == client:
                self.withdraw(run)

    def restart(self, scheduler: Scheduler) -> None:
        for run in self._runs | self._broken:
            self.withdraw(run)

    # Helpers

    def _has_worker(self, address: str, worker_id: str) -> bool:
        ws = self._scheduler.workers.get(address)
        return ws is not None and ws.server_id == worker_id

    def _known_tasks(self, keys: Collection[Key]) -> Iterator[TaskState]:
        return filter(None, map(self._scheduler.tasks.get, keys))

    def _resident_bytes(self, ws: WorkerState) -> int:
        """Return the bytes of data on a worker's device, less what is spilled and what belongs to runs under way."""
        of_runs = 0
        if self._runs:
            of_runs = sum(ts.get_nbytes() for ts in ws.has_what if run_of(ts.key) in self._runs)
        spilled = ws.metrics.get("spilled_bytes", {}).get("memory", 0)
        off_device = ws.metrics.get(OFF_GPU_METRIC, spilled)
        return max(ws.nbytes - off_device - of_runs, 0)

    def _tasks_of(self, run: str, state: _Run) -> Iterator[TaskState]:
        """Yield the run's tasks, and the other tasks that those read directly."""
        stack = list(self._known_tasks(state.wanted))
        seen = set(stack)
        while stack:
            ts = stack.pop()
            yield ts
            if run_of(ts.key) == run:
                stack += ts.dependencies - seen
                seen |= ts.dependencies

    def _break(self, run: str) -> _Run:
        """Mark a run as broken, and hold its surviving results for a while, in the name of a stand-in client."""
        state = self._broken[run] = self._runs.pop(run)
        for ts in self._tasks_of(run, state):
            if run_of(ts.key) == run:
                ts.has_lost_dependencies = True  # Dask forgets such a task, where it would run another again.
            if run_of(ts.key) and ts.who_has:
                state.survivors.append(ts.key)
        self._scheduler.client_desires_keys(state.survivors, PREFIX + run)
        asyncio.get_running_loop().call_later(_HOLD_SECONDS, self.withdraw, run)
        return state

    def _stop(self, state: _Run) -> None:
        """Cancel what a broken run has not finished, and tell its client."""
        unfinished = list(state.pending)
        if state.client in self._scheduler.clients:
            self._scheduler.client_releases_keys(unfinished, state.client)
            message = {"op": "cancelled-keys", "keys": unfinished, "reason": "worker lost"}
            self._scheduler.client_send(state.client, message)
        self._detach(state.survivors)

    def _finish(self, run: str) -> None:
        if state := self._runs.pop(run, None):
            self._detach(state.wanted)
            fold_spans(self._scheduler)
            forget_groups(self._scheduler)

    def _detach(self, keys: Collection[Key]) -> None:
        """Turn results into plain data. Dask would keep the tasks behind them, back to the start of a loop of runs."""
        parents: set[TaskState] = set()
        for ts in self._known_tasks(keys):
            if ts.state == "memory":
                for parent in ts.dependencies:
                    parent.dependents.discard(ts)
                parents |= ts.dependencies
                ts.dependencies.clear()
                ts.run_spec = None
                ts.has_lost_dependencies = False
        orphans: Any = {ts.key: "forgotten" for ts in parents if not ts.dependents and not ts.who_wants}
        self._scheduler.transitions(orphans, stimulus_id=f"daskmap-detach-{time.time()}")


def _is_stuck(ws: WorkerState) -> bool:
    """Return whether the worker is paused for want of memory, and runs no task that might free some."""
    return ws.status == Status.paused and not ws.executing
