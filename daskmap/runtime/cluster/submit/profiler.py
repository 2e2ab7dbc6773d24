"""Keeps a `WorkerTrace` on each worker while a measured run lasts."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from distributed import Client, Worker, WorkerPlugin
from distributed.metrics import time

from daskmap.errors import DaskmapError
from daskmap.lowering.graph import TaskId
from daskmap.runtime.cluster.keys import profiler_name, run_of
from daskmap.runtime.cluster.submit.submission import Submission
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_with_checks
from daskmap.runtime.trace import Measurement, WorkerTrace, measure


class ProfilerPlugin(WorkerPlugin):
    """Watches the worker's own state machine, so it sees what happened and not what was meant to."""

    def __init__(self, run: str, resident: dict[Any, TaskId], is_gpu: bool) -> None:
        self.name = profiler_name(run)
        self._run, self._resident = run, resident
        self.trace = WorkerTrace(is_gpu=is_gpu)

    def setup(self, worker: Worker) -> None:
        self._data, self._clock_offset = worker.data, worker.scheduler_delay
        self._began: dict[Any, float] = {}
        for key in self._resident.keys() & self._data.keys():
            self.trace.hold(key, self._data[key])

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        ours = run_of(key) == self._run
        if not ours and key not in self._resident:
            return
        if finish in ("executing", "flight"):
            self._began[key] = time() + self._clock_offset
        elif finish == "memory" and start != "memory":
            task, value = key[2] if ours else self._resident[key], self._data[key]
            if isinstance(value, dict):
                return  # It is a bundle, whose tasks have recorded themselves.
            self.trace.hold(key, value)
            if key in self._began and task not in self.trace.ran:
                self.trace.times[task] = self._began.pop(key), time() + self._clock_offset
            if start == "flight":
                self.trace.received[task] += getattr(value, "nbytes", 0)
            else:
                self.trace.ran.add(task)
        elif finish in ("released", "forgotten"):
            self.trace.drop(key)

    def record_bundled(
        self, values: Mapping[TaskId, Any], number: TaskId, start: float, dropped: Sequence[TaskId]
    ) -> None:
        """Record a task that ran inside a bundle, where the worker's state machine cannot see it."""
        stop = time() + self._clock_offset
        self.trace.times[number] = stop - (perf_counter() - start), stop
        self.trace.ran.add(number)
        self.trace.hold(number, values[number])
        for each in dropped:
            self.trace.drop(each)


def _read_trace(name: str, dask_worker: Worker) -> WorkerTrace:
    plugin = dask_worker.plugins[name]
    assert isinstance(plugin, ProfilerPlugin)
    return plugin.trace


class Profiler:
    """Registers a run's ProfilerPlugin and reads its traces. It starts after the uploads, and before the graph."""

    def __init__(self, client: Client, submission: Submission) -> None:
        self._client, self._submission = client, submission
        self._plugin = ProfilerPlugin(submission.run, submission.given_keys, submission.devices.gpu)

    def start(self) -> None:
        self._on_workers(partial(self._client.register_plugin, self._plugin))

    def read(self) -> Measurement:
        devices, workers = self._submission.devices, list(self._submission.monitor.workers)
        traces = self._on_workers(partial(self._client.run, _read_trace, self._plugin.name, workers=workers))
        by_device = {devices.by_address[address]: trace for address, trace in traces.items() if address in workers}
        return measure(by_device, self._submission.graph, devices.topology)

    def close(self) -> None:
        with contextlib.suppress(Interrupted, DaskmapError, ValueError):  # It may never have reached some worker.
            self._on_workers(
                partial(self._client.unregister_worker_plugin, self._plugin.name), HealthMonitor(self._client, {})
            )

    def _on_workers(self, start: Callable[[], Any], monitor: HealthMonitor | None = None) -> Any:
        try:
            return wait_with_checks(self._client, start, (monitor or self._submission.monitor).check_workers)
        except OSError as error:
            raise Interrupted from error
