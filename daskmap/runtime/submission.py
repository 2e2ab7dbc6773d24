"""Hands one task graph to Dask, with every task pinned to its worker."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, TaskRef
from dask.task_spec import Task as DaskTask
from distributed import Client, Future, futures_of

from daskmap.io.sources import DaskSource, chunk_layout
from daskmap.io.tiles import joined
from daskmap.kernels.arrays import moved
from daskmap.lowering.graph import Compute, Load, Resident, Task, TaskGraph, TaskId
from daskmap.program.box import Layout, Shape, whole
from daskmap.program.op import Array, DType
from daskmap.program.program import Program
from daskmap.program.values import Origin
from daskmap.runtime import actions
from daskmap.runtime.discovery import Devices
from daskmap.runtime.watch import watched
from daskmap.topology import Device

_INLINE_BYTES = 1 << 19
"""Up to this much of the client's data rides in the graph, which saves a round trip to each worker."""


def chunk_futures(array: Any) -> list[Future[Any]] | None:
    """Of a dask.array's non-empty chunks, in row-major order; None unless all of them are on a cluster."""
    futures = {future.key: future for future in futures_of(array)}
    places = (
        place
        for place in np.ndindex(*array.numblocks)
        if all(c[i] for c, i in zip(array.chunks, place, strict=True))
    )
    keys = [(array.name, *place) for place in places]
    return [futures[key] for key in keys] if all(key in futures for key in keys) else None


def _join_chunks(layout: Layout, shape: Shape, dtype: DType, chunks: Sequence[Array], gpu: bool) -> Array:
    return joined(layout, [moved(chunk, gpu) for chunk in chunks], whole(shape), dtype, gpu)


class Submission:
    def __init__(
        self,
        client: Client,
        devices: Devices,
        program: Program,
        graph: TaskGraph,
        resident: dict[TaskId, Future[Any]],
    ) -> None:
        self.run = uuid.uuid4().hex
        """In every key: Dask leaves a key that it knows where it is, whatever the new pin says."""
        self.addresses = frozenset(devices.addresses[task.device] for task in graph.tasks)
        self.sent_bytes = 0
        self._client, self._devices, self._program, self._graph = client, devices, program, graph
        self._resident = resident
        self._tasks: dict[Hashable, Any] = {}
        self._pins: dict[Hashable, list[str]] = {}

    def _key(self, number: TaskId) -> tuple[str, int]:
        return f"daskmap-{self._graph.tasks[number].name}-{self.run}", number

    def _reference(self, number: TaskId) -> TaskRef:
        return self._resident[number] if number in self._resident else TaskRef(self._key(number))

    def _pin(
        self,
        key: Any,
        device: Device,
        action: actions.Action,
        inputs: Sequence[Any],
        after: Sequence[Any] = (),
        blas: bool = False,
    ) -> None:
        threads = self._devices.blas_threads[device] if blas and not self._devices.gpu else None
        self._tasks[key] = DaskTask(
            key, actions.perform, action, self._devices.gpu, threads, len(inputs), *inputs, *after
        )
        self._pins[key] = [self._devices.addresses[device]]

    def submit(self, wanted: Sequence[TaskId], to_host: bool) -> dict[TaskId, Future[Any]]:
        loads = self._stage(
            {n: task for n, task in enumerate(self._graph.tasks) if isinstance(task.work, Load)}
        )
        for number, task in enumerate(self._graph.tasks):
            if not isinstance(task.work, Resident):
                action, inputs = loads.get(number) or (
                    actions.action_of(task, self._program),
                    list(map(self._reference, task.inputs)),
                )
                after = list(map(self._reference, task.after))
                self._pin(
                    self._key(number),
                    task.device,
                    action,
                    inputs,
                    after,
                    isinstance(task.work, Compute | Load),
                )

        keys = {number: self._key(number) for number in wanted if number not in self._resident}
        if to_host and self._devices.gpu:  # The client may have no GPU to receive a CuPy array with.
            for number in set(wanted) - set(self._graph.loose_ends):
                keys[number] = f"daskmap-download-{self.run}-host", number
                self._pin(
                    keys[number], self._graph.tasks[number].device, actions.to_host, [self._reference(number)]
                )
        if not keys:
            return dict(self._resident)
        # Client.get neither fuses nor renames, either of which would lose pins.
        layer = MaterializedLayer(self._tasks, annotations={"workers": self._pins.__getitem__})
        futures = self._client.get(
            HighLevelGraph({self.run: layer}, {self.run: set()}), list(keys.values()), sync=False
        )
        return self._resident | dict(zip(keys, futures, strict=True))

    def _stage(self, loads: dict[TaskId, Task]) -> dict[TaskId, tuple[actions.Action, list[Any]]]:
        """For each load, its action and arguments. The client's data is read now, and sent ahead."""
        staged: dict[TaskId, tuple[actions.Action, list[Any]]] = {}
        arrays, lazy = {}, {}
        for number, task in loads.items():
            assert isinstance(task.work, Load)
            source = self._program.sources[task.work.tensor]
            if isinstance(source, DaskSource):
                lazy[number] = source.part(task.work.box)
            elif source.origin is Origin.CLIENT:
                arrays[number] = moved(source.read(task.work.box), gpu=False)
            else:
                staged[number] = partial(actions.read, source, task.work.box), []
        for number, argument in self._upload(arrays).items():
            staged[number] = actions.place, [argument]
        # These tasks are the user's own graph, which Dask places as it would without daskmap.
        for number, part in zip(lazy, self._client.persist(list(lazy.values())) if lazy else (), strict=True):
            layout = chunk_layout(part)
            dtype = np.dtype(part.dtype.type)
            staged[number] = partial(_join_chunks, layout, part.shape, dtype), chunk_futures(part) or []
        return staged

    def _upload(self, arrays: dict[TaskId, Array]) -> dict[TaskId, Any]:
        self.sent_bytes = sum(array.nbytes for array in arrays.values())
        if self.sent_bytes <= _INLINE_BYTES:
            return {number: DataNode(None, array) for number, array in arrays.items()}
        by_address: dict[str, list[TaskId]] = {}
        for number in arrays:
            by_address.setdefault(self._devices.addresses[self._graph.tasks[number].device], []).append(
                number
            )
        futures = {}
        for address, numbers in by_address.items():
            tiles = [arrays[n].copy() if shares_memory(address) else arrays[n] for n in numbers]
            # With hashed keys, a value sent again just after its release is lost.
            scatter: Callable[[], Any] = partial(self._client.scatter, tiles, workers=[address], hash=False)
            futures.update(zip(numbers, watched(self._client, [address], scatter), strict=True))
        return futures


def shares_memory(address: str) -> bool:
    """Whether the worker is a thread of this process, so that arrays reach it uncopied."""
    return address.startswith("inproc://")
