"""Dask's tasks for one run, each pinned to its worker."""

import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from daskmap.lowering.graph import Compute, Load, Store, TaskGraph, TaskId, Upload
from daskmap.runtime import actions, parcel
from daskmap.runtime.actions import Call, Calls
from daskmap.runtime.bundle import Bundle
from daskmap.runtime.devices import Devices
from daskmap.runtime.keys import key_of
from daskmap.topology import Device


class Pinned:
    def __init__(self, run: str, devices: Devices, graph: TaskGraph, calls: Calls, given: Mapping[TaskId, Any]) -> None:
        self._run, self._devices, self._graph, self._calls = run, devices, graph, calls
        self._own = {n: task for n, task in enumerate(graph.tasks) if not task.is_given}
        self.made = {**given, **{n: TaskRef(key_of(calls.name(task), run, n)) for n, task in self._own.items()}}
        """For each task: a future, a literal, or a key of this graph."""
        self._tasks: dict[Any, Task] = {}
        self._pins: dict[Any, list[str]] = {}

    def dask_graph(self) -> HighLevelGraph:
        layer = MaterializedLayer(self._tasks, annotations={"workers": self._pins.__getitem__})
        return HighLevelGraph({self._run: layer}, {self._run: set()})

    def place_uploads(self, among: Iterable[TaskId]) -> None:
        """A literal needs a task to become a tile, and so does anything that goes into a GPU."""
        for number in among:
            task, value = self._graph.tasks[number], self.made[number]
            if isinstance(task.work, Upload) and (self._devices.gpu or isinstance(value, DataNode)):
                self._perform(number, task.name, self._calls.of(task), [value])

    def add_each(self, outside: Mapping[Hashable, Any]) -> None:
        for number, task in self._own.items():
            call = self._calls.of(task)
            if task.destination is not None:
                call = Call(partial(parcel.send, self._devices.sends_from_gpus, call.action), call.step)
            arguments = [self.made[each] for each in task.inputs] + [outside[key] for key in call.outside]
            self._perform(number, self._calls.name(task), call, arguments, *map(self.made.get, task.after + task.gates))

    def add_as_one(self, wanted: Collection[TaskId]) -> None:
        bundle, device = Bundle.of(self._graph, self._calls, wanted), next(iter(self._own.values())).device
        # Its number is no task's, so that recovery takes its result for no tile.
        key = key_of("small program", self._run, len(self._graph.tasks))
        setting = self._devices.gpu, self._devices.blas_threads[device]
        self._add(Task(key, bundle, *setting, *map(self.made.get, bundle.given)), device)
        for number in bundle.wanted:
            self._add(Task(self.made[number].key, operator.getitem, TaskRef(key), number), device)

    def download(self, results: Iterable[TaskId]) -> None:
        for number in results:
            self._perform(number, "download", Call(actions.to_host, "a download"), [self.made[number]])

    def _perform(self, number: TaskId, name: str, call: Call, arguments: Sequence[Any], *after: Any) -> None:
        task, key = self._graph.tasks[number], key_of(name, self._run, number)
        threads = self._devices.blas_threads[task.device] if isinstance(task.work, Compute | Load | Store) else None
        setting = call.action, call.step, self._devices.gpu, threads, len(arguments)
        self._add(Task(key, actions.perform, *setting, *arguments, *after), task.device)
        self.made[number] = TaskRef(key)

    def _add(self, task: Task, device: Device) -> None:
        self._tasks[task.key], self._pins[task.key] = task, [self._devices.addresses[device]]
