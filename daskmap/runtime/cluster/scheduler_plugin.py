"""daskmap's plugin in Dask's scheduler.

Left to itself, Dask answers a worker's death by scheduling the lost tasks again, on their pins, where they wait
for ever. The steward instead stops the run, and keeps its surviving results until the client claims them. It also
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

from daskmap.runtime.cluster.housekeeping import fold_spans, forget_groups, spare_from_dropping
from daskmap.runtime.cluster.keys import PREFIX, run_of
from daskmap.runtime.cluster.status import OFF_GPU_METRIC

_HOLD_SECONDS = 60
"""For which the survivors of a broken run wait for a client that is busy elsewhere."""
_RESTART_SECONDS = 10
"""Within which a nanny is expected to replace its dead worker."""


@dataclass
class _Run:
    client: str
    workers: dict[str, str]
    """The id at each address."""
    need: int = 0
    """Bytes that it may take on each worker."""
    promised: dict[str, int] = field(default_factory=dict)
    """Bytes that it will leave on each."""
    wanted: Collection[Key] = ()
    pending: set[Key] = field(default_factory=set)
    done: int = 0
    stores: frozenset[int] = frozenset()
    """The numbers of its tasks that write to storage."""
    written: list[int] = field(default_factory=list)
    """Those of them that have finished."""
    suspects: list[Key] = field(default_factory=list)
    """The tasks that were with a worker when it died."""
    survivors: list[Key] = field(default_factory=list)


class DaskmapSchedulerPlugin(SchedulerPlugin):
    name = "daskmap"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        self._runs: dict[str, _Run] = {}
        self._broken: dict[str, _Run] = {}
        self._nannied = {address: ws.name for address, ws in scheduler.workers.items() if ws.nanny}
        self._restarting: dict[Any, float] = {}
        self._stopping: list[_Run] = []
        spare_from_dropping(scheduler, self._runs)
        for handler in (self.status, self.who_has, self.admit, self.poll, self.claim):
            scheduler.handlers[f"daskmap_{handler.__name__}"] = handler
        for listener in (self.submitted, self.withdraw):
            scheduler.stream_handlers[f"daskmap_{listener.__name__}"] = listener

    # Questions from clients

    def status(self) -> tuple[list[tuple[Any, ...]], bool]:
        """The fields of a `Survey`."""
        workers = (ws for ws in self._scheduler.workers.values() if ws.status in (Status.running, Status.paused))
        promised = sum((Counter(run.promised) for run in self._runs.values()), Counter[str]())
        reports = [
            (ws.address, ws.server_id, self._settled(ws) + promised[ws.address], ws.memory.unmanaged_old, _is_stuck(ws))
            for ws in workers
        ]
        self._restarting = {name: until for name, until in self._restarting.items() if until > time.monotonic()}
        return reports, bool(self._restarting)

    def who_has(self, keys: Collection[Key]) -> list[tuple[list[str], int]]:
        tasks = map(self._scheduler.tasks.get, keys)
        return [([ws.address for ws in ts.who_has or ()], ts.get_nbytes()) if ts else ([], 0) for ts in tasks]

    def admit(
        self, run: str, client: str, workers: dict[str, str], need: int, promised: dict[str, int], capacity: int
    ) -> tuple[list[tuple[Any, ...]], bool] | None:
        """Reserves memory and gives a survey from just before, unless other runs leave too little."""
        for address in workers.keys() & self._scheduler.workers.keys():
            others = sum(each.need for each in self._runs.values() if address in each.workers)
            if others and self._settled(self._scheduler.workers[address]) + others + need > capacity:
                return None
        status = self.status()
        self._runs[run] = _Run(client, workers, need, promised)
        return status

    def poll(self, run: str) -> tuple[int, list[str]] | None:
        """How many of its tasks are done, and which of its workers are stuck."""
        if not (state := self._runs.get(run)):
            return None
        workers = (self._scheduler.workers.get(address) for address in state.workers)
        return state.done, [ws.address for ws in workers if ws and _is_stuck(ws)]

    def claim(self, run: str, client: str) -> tuple[list[Key], list[int], list[Key]]:
        """Hands over what is left of a broken run: its surviving keys, its finished stores, and the suspects."""
        state = self._broken.get(run) or _Run(client, {})
        survivors = [key for key in state.survivors if (ts := self._scheduler.tasks.get(key)) and ts.state == "memory"]
        self._scheduler.client_desires_keys(survivors, client)
        self.withdraw(run)
        return survivors, state.written, state.suspects

    # Messages from clients, in order with their graphs

    def submitted(
        self, run: str, client: str, workers: dict[str, str], wanted: Collection[Key], stores: Collection[int], **_: Any
    ) -> None:
        state = self._runs.setdefault(run, _Run(client, workers))
        state.stores = frozenset(stores)
        tasks = filter(None, map(self._scheduler.tasks.get, wanted))
        state.wanted, state.pending = wanted, {ts.key for ts in tasks if ts.state not in ("memory", "erred")}
        present = self._scheduler.workers
        if not state.pending:
            self._finish(run)
        elif any(address not in present or present[address].server_id != id for address, id in workers.items()):
            self._stop(self._break(run))

    def withdraw(self, run: str, **_: Any) -> None:
        self._runs.pop(run, None)
        if self._broken.pop(run, None) and (holder := self._scheduler.clients.get(PREFIX + run)):
            self._scheduler.client_releases_keys([ts.key for ts in holder.wants_what], holder.client_key)
            del self._scheduler.clients[holder.client_key]

    # The scheduler's hooks

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if self._runs and (run := run_of(key)) and (state := self._runs.get(run)):
            if finish == "memory":
                state.done += 1
                if key[2] in state.stores:
                    state.written.append(key[2])
            if finish in ("memory", "erred", "forgotten") and key in state.pending:
                state.pending.remove(key)
                if not state.pending:  # Not from within a transition.
                    asyncio.get_running_loop().call_soon(self._finish, run)

    def log_event(self, topic: str, msg: Any) -> None:
        """The only hook that comes after a worker has left and before Dask acts on it."""
        if topic == "all" and isinstance(msg, dict) and msg.get("action") == "remove-worker":
            address, has_died = msg["worker"], not msg["expected"]
            if (name := self._nannied.pop(address, None)) is not None and has_died:
                self._restarting[name] = time.monotonic() + _RESTART_SECONDS
            for run in [run for run, state in self._runs.items() if address in state.workers and state.wanted]:
                self._stopping.append(state := self._break(run))
                state.suspects = list(msg["processing-tasks"]) if has_died else []

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        while self._stopping:
            self._stop(self._stopping.pop())

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if (ws := scheduler.workers[worker]).nanny:
            self._nannied[worker] = ws.name
        self._restarting.pop(ws.name, None)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for run, state in (self._runs | self._broken).items():
            if state.client == client:
                self.withdraw(run)

    def restart(self, scheduler: Scheduler) -> None:
        for run in self._runs | self._broken:
            self.withdraw(run)

    # Inside

    def _settled(self, ws: WorkerState) -> int:
        passing = sum(ts.get_nbytes() for ts in ws.has_what if run_of(ts.key) in self._runs) if self._runs else 0
        elsewhere = ws.metrics.get(OFF_GPU_METRIC, ws.metrics.get("spilled_bytes", {}).get("memory", 0))
        return max(ws.nbytes - elsewhere - passing, 0)

    def _tasks(self, run: str, state: _Run) -> Iterator[TaskState]:
        """The run's own, and those that they read."""
        stack = list(filter(None, map(self._scheduler.tasks.get, state.wanted)))
        seen = set(stack)
        while stack:
            yield (ts := stack.pop())
            if run_of(ts.key) == run:
                stack += ts.dependencies - seen
                seen |= ts.dependencies

    def _break(self, run: str) -> _Run:
        state = self._broken[run] = self._runs.pop(run)
        for ts in self._tasks(run, state):
            if run_of(ts.key) == run:
                ts.has_lost_dependencies = True  # Dask forgets such a task, where it would run another again.
            if run_of(ts.key) and ts.who_has:
                state.survivors.append(ts.key)
        self._scheduler.client_desires_keys(state.survivors, PREFIX + run)
        asyncio.get_running_loop().call_later(_HOLD_SECONDS, self.withdraw, run)
        return state

    def _stop(self, state: _Run) -> None:
        scheduler, unfinished = self._scheduler, list(state.pending)
        if state.client in scheduler.clients:
            scheduler.client_releases_keys(unfinished, state.client)
            scheduler.client_send(state.client, {"op": "cancelled-keys", "keys": unfinished, "reason": "worker lost"})
        self._detach(state.survivors)

    def _finish(self, run: str) -> None:
        if state := self._runs.pop(run, None):
            self._detach(state.wanted)
            fold_spans(self._scheduler)
            forget_groups(self._scheduler)

    def _detach(self, keys: Collection[Key]) -> None:
        """Makes results plain data. Dask would keep the tasks behind them, back to the start of a loop of runs."""
        parents: set[TaskState] = set()
        for ts in filter(None, map(self._scheduler.tasks.get, keys)):
            if ts.state == "memory":
                for parent in ts.dependencies:
                    parent.dependents.discard(ts)
                parents |= ts.dependencies
                ts.dependencies.clear()
                ts.run_spec, ts.has_lost_dependencies = None, False
        orphans: Any = {ts.key: "forgotten" for ts in parents if not ts.dependents and not ts.who_wants}
        self._scheduler.transitions(orphans, stimulus_id=f"daskmap-detach-{time.time()}")


def _is_stuck(ws: WorkerState) -> bool:
    return ws.status == Status.paused and not ws.executing
