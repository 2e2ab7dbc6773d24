"""Hands one task graph to Dask, with every task pinned to its worker."""

import uuid
from collections.abc import Collection, Sequence
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef
from distributed import Client, Future

from daskmap.lowering.graph import Compute, Load, TaskGraph, TaskId
from daskmap.program.program import Program
from daskmap.runtime import actions, inputs
from daskmap.runtime.discovery import Devices


class Submission:
    def __init__(
        self, client: Client, devices: Devices, program: Program, graph: TaskGraph, resident: dict[TaskId, Future[Any]]
    ) -> None:
        """Sends the client's data ahead."""
        self.run = uuid.uuid4().hex
        """In every key: Dask leaves a key that it knows where it is, whatever the new pin says."""
        self.addresses = frozenset(devices.addresses[task.device] for task in graph.tasks)
        self._client, self._devices, self._program, self._graph = client, devices, program, graph
        self._uploads, self.sent_bytes = inputs.upload(client, devices.addresses, program, graph)
        self._made: dict[TaskId, Any] = resident | self._uploads
        """How a task refers to each result: by a future, a literal, or a key of this graph."""
        self.given_keys = {each.key: number for number, each in self._made.items() if isinstance(each, Future)}
        self._tasks: dict[Any, DaskTask] = {}
        self._pins: dict[Any, list[str]] = {}

    def submit(
        self, results: Collection[TaskId], tokens: Collection[TaskId], to_host: bool
    ) -> dict[TaskId, Future[Any]]:
        loads = inputs.loads(self._client, self._program, self._graph)
        for number, task in enumerate(self._graph.tasks):
            if number in loads:
                self._pin(number, task.name, *loads[number])
            elif not task.is_given:
                arguments = [self._made[each] for each in task.inputs]
                self._pin(number, task.name, actions.action_of(task, self._program), arguments)
            elif number in self._uploads:
                is_keyless = not isinstance(self._made[number], Future)
                if self._devices.gpu or (is_keyless and number in results):
                    self._pin(number, task.name, actions.place, [self._made[number]])
        if to_host and self._devices.gpu:  # The client may have no GPU to receive a CuPy array with.
            for number in results:
                self._pin(number, "download", actions.to_host, [self._made[number]])

        wanted = {number: self._made[number] for number in (*results, *tokens)}
        if keys := {number: each.key for number, each in wanted.items() if not isinstance(each, Future)}:
            # Client.get neither fuses nor renames, either of which would lose pins.
            layer = MaterializedLayer(self._tasks, annotations={"workers": self._pins.__getitem__})
            graph = HighLevelGraph({self.run: layer}, {self.run: set()})
            wanted.update(zip(keys, self._client.get(graph, list(keys.values()), sync=False), strict=True))
        # Futures held here would keep the inputs on the workers past their last use.
        self._made, self._uploads, self._tasks = {}, {}, {}
        return wanted

    def _pin(self, number: TaskId, name: str, action: actions.Action, arguments: Sequence[Any]) -> None:
        task, gpu = self._graph.tasks[number], self._devices.gpu
        key = f"daskmap-{name}-{self.run}", number
        uses_blas = isinstance(task.work, Compute | Load) and not gpu
        threads = self._devices.blas_threads[task.device] if uses_blas else None
        after = [self._made[each] for each in task.after if name == task.name]
        self._tasks[key] = DaskTask(key, actions.perform, action, gpu, threads, len(arguments), *arguments, *after)
        self._pins[key] = [self._devices.addresses[task.device]]
        self._made[number] = TaskRef(key)
