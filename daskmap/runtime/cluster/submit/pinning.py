"""Dask's tasks for one run, each pinned to its worker."""

import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from daskmap.lowering.graph import Compute, Load, Store, TaskGraph, TaskId, Upload
from daskmap.runtime.cluster import serialize
from daskmap.runtime.cluster.keys import key_of
from daskmap.runtime.cluster.submit.bundle import Bundle
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.runtime.interpreter import Binder, Instruction, execute, to_host
from daskmap.topology import Device


class PinnedGraph:
    """Collects the Dask tasks of a run, and the worker of each."""

    def __init__(
        self, run: str, devices: Devices, graph: TaskGraph, binder: Binder, given: Mapping[TaskId, Any]
    ) -> None:
        self._run = run
        self._devices = devices
        self._graph = graph
        self._binder = binder
        self._to_run = {number: task for number, task in enumerate(graph.tasks) if not task.is_given}
        self.references = dict(given)
        """How Dask finds each task's value: a future, a literal, or a key of this graph."""
        for number, task in self._to_run.items():
            self.references[number] = TaskRef(key_of(binder.name(task), run, number))
        self._tasks: dict[Any, Task] = {}
        self._pins: dict[Any, list[str]] = {}

    def dask_graph(self) -> HighLevelGraph:
        layer = MaterializedLayer(self._tasks, annotations={"workers": self._pins.__getitem__})
        return HighLevelGraph({self._run: layer}, {self._run: set()})

    def place_uploads(self, among: Iterable[TaskId]) -> None:
        """Add a task for each of these uploads that needs one: a literal, or anything that goes into a GPU."""
        for number in among:
            task = self._graph.tasks[number]
            value = self.references[number]
            if isinstance(task.work, Upload) and (self._devices.gpu or isinstance(value, DataNode)):
                self._add_instruction(task.name, self._binder.bind(number, task), [value])

    def add_each(self, outside: Mapping[Hashable, Any]) -> None:
        """Add a Dask task for each task of the graph."""
        for number, task in self._to_run.items():
            instruction = self._binder.bind(number, task)
            if task.destination is not None:
                send = partial(serialize.send, self._devices.sends_from_gpus, instruction.action)
                instruction = replace(instruction, action=send)
            inputs = [self.references[each] for each in task.inputs] + [outside[key] for key in instruction.outside]
            waits_for = [self.references.get(each) for each in task.after + task.control_deps]
            self._add_instruction(self._binder.name(task), instruction, inputs, waits_for)

    def add_as_one(self, wanted: Collection[TaskId]) -> None:
        """Add one Dask task for the whole graph, and one that takes out each wanted value."""
        bundle = Bundle.of(self._run, self._graph, self._binder, wanted)
        device = next(iter(self._to_run.values())).device
        # Its number is no task's, so that recovery takes its result for no tile.
        key = key_of("small program", self._run, len(self._graph.tasks))
        inputs = [self.references.get(number) for number in bundle.given]
        self._add(Task(key, bundle, self._devices.gpu, self._devices.blas_threads[device], *inputs), device)
        for number in bundle.wanted:
            self._add(Task(self.references[number].key, operator.getitem, TaskRef(key), number), device)

    def download(self, results: Iterable[TaskId]) -> None:
        """Add tasks that copy these results from their GPUs to the hosts."""
        for number in results:
            instruction = Instruction(number, to_host, (number,), "a download")
            self._add_instruction("download", instruction, [self.references[number]])

    def _add_instruction(
        self, name: str, instruction: Instruction, inputs: Sequence[Any], waits_for: Sequence[Any] = ()
    ) -> None:
        task = self._graph.tasks[instruction.number]
        key = key_of(name, self._run, instruction.number)
        threads = self._devices.blas_threads[task.device] if isinstance(task.work, Compute | Load | Store) else None
        gpu = self._devices.gpu
        dask_task = Task(
            key, execute, instruction.action, instruction.step, gpu, threads, len(inputs), *inputs, *waits_for
        )
        self._add(dask_task, task.device)
        self.references[instruction.number] = TaskRef(key)

    def _add(self, task: Task, device: Device) -> None:
        self._tasks[task.key] = task
        self._pins[task.key] = [self._devices.addresses[device]]
