"""Keeps a Ledger on each worker while a measured run lasts."""

from typing import Any

from distributed import Worker, WorkerPlugin

from daskmap.lowering.graph import TaskId
from daskmap.runtime.ledger import Ledger


class Meter(WorkerPlugin):
    """Watches the worker's own state machine, so it sees what happened and not what was meant to."""

    def __init__(self, run: str, resident: dict[Any, TaskId]) -> None:
        self.name = f"daskmap-meter-{run}"
        self._run, self._resident = run, resident
        self.ledger = Ledger()

    def setup(self, worker: Worker) -> None:
        self._data = worker.data
        for key in self._resident.keys() & self._data.keys():
            self.ledger.hold(key, self._data[key])

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        ours = isinstance(key, tuple) and key[0].endswith(self._run)
        if not ours and key not in self._resident:
            return
        if finish == "memory" and start != "memory":
            task, value = key[1] if ours else self._resident[key], self._data[key]
            self.ledger.hold(key, value)
            if start == "flight":
                self.ledger.received[task] += getattr(value, "nbytes", 0)
            else:
                self.ledger.ran.add(task)
        elif finish in ("released", "forgotten"):
            self.ledger.drop(key)


def read_ledger(name: str, dask_worker: Worker) -> Ledger:
    meter = dask_worker.plugins[name]
    assert isinstance(meter, Meter)
    return meter.ledger
