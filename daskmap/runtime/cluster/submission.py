"""Hands one attempt at a run to Dask, as one pinned task a device."""

import uuid
import weakref
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import dask
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, KilledWorker, futures_of
from distributed.protocol import to_serialize

from daskmap.compiler.executable import Arguments, DeviceCode
from daskmap.errors import WorkerLost
from daskmap.io.dask_arrays import DaskSource
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import TaskGraph, TaskId, Upload
from daskmap.program.box import volume
from daskmap.program.op import Array
from daskmap.runtime.actions import DeviceArguments
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.cluster import code_cache, dask_internals
from daskmap.runtime.cluster.keys import code_key, task_key, tile_key, trace_key
from daskmap.runtime.cluster.retries import deadly_task_error
from daskmap.runtime.cluster.serialize import aligned_on_arrival, prepare_to_send
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_for_futures, wait_with_checks
from daskmap.runtime.cluster.workers.device_task import DeviceTask
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.runtime.cluster.workers.environment import RunSettings
from daskmap.runtime.cluster.workers.transport import Peer
from daskmap.topology import Device

_INLINE_BYTES = 1 << 19
"""Up to this much of the client's data rides in the tasks, which saves a round trip to each worker."""


def shares_memory(address: str) -> bool:
    """Return whether the worker is a thread of this process, so that arrays reach it uncopied."""
    return address.startswith("inproc://")


class Submission:
    """One attempt, as it is handed to Dask.

    It keeps no future of a tile, since that would keep the tile on its worker after the user has dropped it.
    """

    def __init__(
        self,
        client: Client,
        devices: Devices,
        graph: TaskGraph,
        code: Mapping[Device, DeviceCode],
        arguments: Arguments,
    ) -> None:
        self.run = uuid.uuid4().hex
        self.devices = devices
        self.graph = graph
        workers = {devices.addresses[device]: devices.ids[device] for device in code}
        self.monitor = HealthMonitor(client, workers, graph.task_count)
        self.tasks: list[Future[Any]] | None = None
        """The future of each device's task, once they are submitted."""
        self.traces: dict[Device, Future[Any]] = {}
        self.left_to_dask = [
            each for each in arguments.inputs.values() if isinstance(each, DaskSource) and each.outside
        ]
        """The lazy inputs of which Dask runs some tasks."""
        self._uploads = {number: task.work for number, task in enumerate(graph.tasks) if isinstance(task.work, Upload)}
        inputs = arguments.inputs
        self.sent_bytes = sum(volume(each.box) * inputs[each.tensor].dtype.itemsize for each in self._uploads.values())
        self._client = client
        self._code = code
        self._shared_work: list[Future[Any]] = []
        self._own_shared_work: list[Future[Any]] = []
        """The part of that which the user has not persisted."""
        self._finalizers: list[weakref.finalize[Any, Any]] = []

    @property
    def prepares_inputs(self) -> bool:
        """Whether the workers get something before its tasks. The scheduler must then know of the run by then."""
        return self.sent_bytes > _INLINE_BYTES or bool(self.left_to_dask)

    def submit(
        self,
        label: str,
        arguments: Arguments,
        given: Mapping[TaskId, Future[Any]],
        results: Collection[TaskId],
        options: RunOptions,
        results_to_host: bool = False,
        announces_tasks: bool = False,
    ) -> dict[TaskId, Future[Any]]:
        """Send the client's data and submit the tasks. Return a future for each of the results."""
        devices = self.devices
        self._finish_shared_work()
        inline = self._upload(arguments)
        settings = RunSettings(
            self.run, devices.gpu, devices.sends_from_gpus, options.measured, results_to_host, announces_tasks
        )
        futures = {number: self._result(number, given.get(number), results_to_host) for number in results}
        tasks = {}
        pins = {}
        # Another thread may take their place in the cache. The scheduler must not hear of that before the run.
        code_futures = []
        for device, code in self._code.items():
            worker_id = devices.ids[device]
            kept_code = code_cache.find_on_worker(self._client, worker_id, code)
            keeps_code = options.will_repeat and not kept_code
            function = DeviceTask(
                settings,
                device,
                workers={
                    each: Peer(devices.addresses[each], devices.ids[each])
                    for each in {device, *code.instructions.peers}
                },
                threads=devices.blas_threads[device],
                arguments=DeviceArguments.of(code.instructions, arguments, options.tf32),
                uploads=inline.get(device, {}),
                tile_keys={number: futures[number].key for number in code.instructions.results if number in futures},
                trace_key=trace_key(self.run, device) if options.measured else None,
                code_key=code_key(self.run, device) if keeps_code else None,
            )
            if function.trace_key:
                self.traces[device] = self._expect(function.trace_key)
            if function.code_key:
                code_futures.append(self._expect(function.code_key))
                code_cache.remember_on_worker(worker_id, code, code_futures[-1])
            key = task_key(label, self.run, device)
            residents = (TaskRef(given[number].key) for number in code.instructions.given)
            tasks[key] = Task(
                key, function, TaskRef(kept_code.key) if kept_code else code_cache.pickle_code(code), *residents
            )
            pins[key] = [devices.addresses[device]]
        self.tasks = self._submit_pinned(tasks, pins) if tasks else []
        return futures

    def withdraw(self) -> None:
        """Stop the run.

        The client keeps a failed task's exception until its future is released, and the traceback keeps that future.
        """
        dask_internals.send_to_scheduler(self._client, "withdraw", run=self.run)
        for future in (*(self.tasks or ()), *self._own_shared_work):
            future.release()

    def note_finished(self) -> None:
        """Note that the scheduler knows all the run's keys, so that their futures can release them as any do."""
        for finalizer in self._finalizers:
            finalizer.detach()

    def _submit_pinned(self, tasks: dict[Key, Task], pins: dict[Key, list[str]]) -> list[Future[Any]]:
        pinned = dask.annotate(workers=pins.get, allow_other_workers=False, retries=0)
        with pinned, dask_internals.one_span():
            # Client.get neither fuses nor renames. With no FIFO time-out, all workers start runs in the same order.
            return self._client.get(tasks, list(tasks), sync=False, fifo_timeout="0s")

    def _result(self, number: TaskId, resident: Future[Any] | None, to_host: bool) -> Future[Any]:
        if resident is None:
            return self._expect(tile_key(self.run, number))
        if to_host and self.devices.gpu:  # The client may have no GPU to receive a CuPy array with.
            return self._client.submit(to_device, resident, gpu=False, pure=False)
        return resident

    def _expect(self, key: Key) -> Future[Any]:
        """Return the future of a key that a device will leave. If it is dropped too soon, Dask's release is in vain."""
        future = dask_internals.expect_key(self._client, key)
        finalizer = weakref.finalize(future, dask_internals.send_to_scheduler, self._client, "drop_tile", key=key)
        finalizer.atexit = False
        self._finalizers.append(finalizer)
        return future

    def _upload(self, arguments: Arguments) -> dict[Device, dict[TaskId, Array]]:
        """Read the client's tiles now. Send them to the workers, or return them for the tasks if they are small."""

        def read(number: TaskId) -> Array:
            upload = self._uploads[number]
            return to_device(arguments.inputs[upload.tensor].read(upload.box), gpu=False)

        by_device: dict[Device, list[TaskId]] = {}
        for number in self._uploads:
            by_device.setdefault(self.graph.tasks[number].device, []).append(number)
        if self.sent_bytes <= _INLINE_BYTES:
            # Dask pickles the graph at once, but reads the arrays' memory only when it sends it.
            return {device: {n: read(n).copy(order="K") for n in numbers} for device, numbers in by_device.items()}
        for device, numbers in by_device.items():
            address = self.devices.addresses[device]
            tiles = [read(n).copy() if shares_memory(address) else prepare_to_send(read(n)) for n in numbers]
            wait_with_checks(self._client, partial(self._send, address, numbers, tiles), self.monitor.check_workers)
        return {}

    async def _send(self, address: str, numbers: Sequence[TaskId], tiles: Sequence[Array]) -> None:
        packed = [to_serialize(aligned_on_arrival(tile)) for tile in tiles]
        try:
            await dask_internals.call_worker(
                self._client, address, "upload", run=self.run, numbers=numbers, tiles=packed
            )
        except OSError as error:
            raise Interrupted from error

    def _finish_shared_work(self) -> None:
        """Have Dask compute what the boxes of lazy dask.arrays share, wherever it likes, and keep it for the run.

        The devices fetch it box by box. As dependencies of their tasks, all of it would be in memory throughout.
        """
        futures: dict[Any, Future[Any]] = {}
        for source in self.left_to_dask:
            persisted = {future.key: future for future in futures_of(source.array)}
            if any(future.status == "cancelled" for future in persisted.values()):
                raise WorkerLost(f"{source}, a dask.array, stems from chunks that were cancelled or lost")
            futures |= {key: future for key, future in persisted.items() if key in source.outside}
            if keys := [key for key in source.outside if key not in futures]:
                submitted = self._client.get(source.graph, keys, sync=False)
                futures.update(zip(keys, submitted, strict=True))
                self._own_shared_work += submitted
        self._shared_work = list(futures.values())
        if futures:
            wait_with_checks(self._client, self._wait_for_shared_work, self.monitor.check_workers)

    async def _wait_for_shared_work(self) -> None:
        try:
            await wait_for_futures(self._shared_work)
        except KilledWorker as error:  # Dask tries such a task again on its own, and may give up before daskmap does.
            source = next((each for each in self.left_to_dask if error.task in each.graph), "a dask.array")
            raise deadly_task_error(error.allowed_failures + 1, f"task of {source}, {error.task}") from None
