"""Hands one task graph to Dask, with the client's data for it."""

import asyncio
import uuid
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from typing import Any

from dask.task_spec import DataNode
from distributed import Client, Future, futures_of

from daskmap.errors import WorkerLost
from daskmap.io.dask_arrays import DaskSource
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import Done, Load, Store, TaskGraph, TaskId, Upload
from daskmap.program.box import volume
from daskmap.program.op import Array
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.cluster import serialize
from daskmap.runtime.cluster.keys import key_of
from daskmap.runtime.cluster.rpc import notify_plugin
from daskmap.runtime.cluster.submit.pinning import PinnedGraph
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_with_checks
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.runtime.interpreter import Binder

_INLINE_BYTES = 1 << 19
"""Up to this much of the client's data rides in the graph, which saves a round trip to each worker."""


def shares_memory(address: str) -> bool:
    """Return whether the worker is a thread of this process, so that arrays reach it uncopied."""
    return address.startswith("inproc://")


class Submission:
    """One attempt's graph, as it is handed to Dask.

    It keeps no future, since that would keep an input on the workers past its last use.
    """

    def __init__(self, client: Client, devices: Devices, graph: TaskGraph, given: Mapping[TaskId, Future[Any]]) -> None:
        self.run, self.devices, self.graph = uuid.uuid4().hex, devices, graph
        used = {task.device for n, task in enumerate(graph.tasks) if not isinstance(task.work, Done) or n in given}
        self.monitor = HealthMonitor(client, {devices.addresses[d]: devices.ids[d] for d in used}, graph.task_count)
        self.given_keys = {future.key: number for number, future in given.items()}
        self.sent_bytes, self.is_submitted = 0, False
        self.left_to_dask: list[DaskSource] = []
        """The lazy inputs of which Dask runs some tasks."""
        self._client = client

    def submit(
        self, binder: Binder, given: Mapping[TaskId, Any], results: Collection[TaskId], to_host: bool, bundles: bool
    ) -> dict[TaskId, Future[Any]]:
        """Submit the graph, and return a future for each of the results and sinks. `given` includes the uploads."""
        graph, gpu = self.graph, self.devices.gpu
        pinned, ends = PinnedGraph(self.run, self.devices, graph, binder, given), (*results, *graph.sinks)
        pinned.place_uploads(given if gpu and not bundles else results)
        if bundles:
            pinned.add_as_one(ends)
        else:
            pinned.add_each(self._outside(binder.sources))
        if to_host and gpu:  # The client may have no GPU to receive a CuPy array with.
            pinned.download(results)
        wanted = {number: pinned.references[number] for number in ends}
        if keys := {number: each.key for number, each in wanted.items() if not isinstance(each, Future)}:
            # Client.get neither fuses nor renames, either of which would lose pins.
            futures = self._client.get(pinned.dask_graph(), list(keys.values()), sync=False)
            wanted.update(zip(keys, futures, strict=True))
        wanted_keys = [future.key for future in wanted.values()]
        stores = [number for number, task in enumerate(graph.tasks) if isinstance(task.work, Store)]
        workers = self.monitor.workers
        notify_plugin(self._client, "submitted", run=self.run, workers=workers, wanted=wanted_keys, stores=stores)
        self.is_submitted = True
        return wanted

    def upload(self, sources: Mapping[TensorId, Source]) -> dict[TaskId, Any]:
        """Read the client's tiles now, and return a future or a literal for each."""
        uploads = {n: task.work for n, task in enumerate(self.graph.tasks) if isinstance(task.work, Upload)}

        def tile(number: TaskId) -> Array:
            return to_device(sources[uploads[number].tensor].read(uploads[number].box), gpu=False)

        self.sent_bytes = sum(volume(each.box) * sources[each.tensor].dtype.itemsize for each in uploads.values())
        if self.sent_bytes <= _INLINE_BYTES:
            # Dask pickles the graph at once, but reads the arrays' memory only when it sends it.
            return {number: DataNode(None, tile(number).copy(order="K")) for number in uploads}
        by_address: dict[str, list[TaskId]] = {}
        for number in uploads:
            by_address.setdefault(self.devices.addresses[self.graph.tasks[number].device], []).append(number)
        futures: dict[TaskId, Any] = {}
        for address, numbers in by_address.items():
            pack = (lambda array: array.copy()) if shares_memory(address) else serialize.prepare_to_send
            tiles = {key_of("scatter", self.run, number): pack(tile(number)) for number in numbers}
            scattered = wait_with_checks(
                self._client, partial(self._scatter, tiles, address), self.monitor.check_workers
            )
            self.given_keys.update(zip(tiles, numbers, strict=True))
            futures.update(zip(numbers, map(scattered.get, tiles), strict=True))
        return futures

    async def _scatter(self, tiles: dict[Any, Array], address: str) -> dict[Any, Future[Any]]:
        # Cancelled halfway, it would leave tiles on the worker that the scheduler knows nothing of.
        sending = asyncio.ensure_future(self._client.scatter(tiles, workers=[address], timeout=60))
        sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            return await asyncio.shield(sending)
        except (OSError, KeyError) as error:  # The scheduler's KeyError is for a worker that has just left.
            raise Interrupted from error

    def _outside(self, sources: Mapping[TensorId, Source]) -> dict[Hashable, Future[Any]]:
        """Submit the tasks that the boxes of lazy dask.arrays share. Dask places those as it would without daskmap."""
        futures: dict[Any, Future[Any]] = {}
        loaded = {task.work.tensor for task in self.graph.tasks if isinstance(task.work, Load)}
        for source in map(sources.get, loaded):
            if isinstance(source, DaskSource) and source.outside:
                self.left_to_dask.append(source)
                persisted = {future.key: future for future in futures_of(source.array)}
                if any(future.status == "cancelled" for future in persisted.values()):
                    raise WorkerLost(f"{source}, a dask.array, stems from chunks that were cancelled or lost")
                futures |= persisted
                if keys := [key for key in source.outside if key not in futures]:
                    futures.update(zip(keys, self._client.get(source.graph, keys, sync=False), strict=True))
        return futures
