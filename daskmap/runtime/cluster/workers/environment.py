"""What the interpreter has of its surroundings on a Dask worker: peers, the scheduler, and other workers' data."""

import asyncio
import concurrent.futures
from collections.abc import Coroutine, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Worker

from daskmap.kernels.recycling import spare_blocks
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import Store, Task, TaskId
from daskmap.lowering.instructions import Transfer
from daskmap.program.op import Array
from daskmap.runtime.cluster import dask_internals
from daskmap.runtime.cluster.serialize import in_memory_order, prepare_to_send
from daskmap.runtime.cluster.workers.plugin import RunStopped
from daskmap.runtime.cluster.workers.transport import Peer, Transport
from daskmap.runtime.mailbox import Mailbox
from daskmap.topology import Device

_CHECK_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class RunSettings:
    """What is the same for all the devices of a run."""

    run: str
    gpu: bool
    sends_from_gpus: bool
    """Whether the links can read a GPU's memory. Otherwise Dask would copy each piece to the host in its event loop."""
    is_measured: bool
    results_to_host: bool
    announces_tasks: bool
    """Whether the scheduler must know of each task before it starts, since one of them may be killing workers."""


def report(worker: Worker, message: str, /, **arguments: Any) -> None:
    """Send the scheduler plugin a message from a thread other than the event loop's."""
    worker.loop.add_callback(partial(dask_internals.report_to_scheduler, worker, message, **arguments))


class WorkerEnvironment:
    """The `Environment` of a device that is a Dask worker."""

    def __init__(
        self,
        settings: RunSettings,
        peers: Mapping[Device, Peer],
        worker: Worker,
        transport: Transport,
        mailbox: Mailbox,
    ) -> None:
        self._run = settings.run
        self._settings = settings
        self._peers = peers
        self._worker = worker
        self._transport = transport
        self._mailbox = mailbox
        self._begun: set[TaskId] = set()
        self._running: set[TaskId] = set()
        """The tasks that are under way for the first time, in any of the device's threads."""
        self._announced: list[TaskId] = []

    def prepare(self, piece: Array) -> Array:
        stored, axes = in_memory_order(piece)
        if not self._settings.sends_from_gpus:
            stored = to_device(stored, gpu=False)
        return prepare_to_send(stored).transpose(axes)

    def send_piece(self, transfer: Transfer, piece: Array) -> None:
        peer = self._peers[transfer.destination]
        self._transport.send_piece(
            peer, self._run, transfer.number, piece, transfer.needs_receipt, self._settings.is_measured
        )

    def send_credit(self, peer: Device, pieces: Sequence[TaskId]) -> None:
        self._transport.send_credit(self._peers[peer], self._run, pieces)

    def send_signal(self, peer: Device, number: TaskId) -> None:
        self._transport.send_signal(self._peers[peer], self._run, number)

    def flush(self) -> None:
        self._transport.flush(waits=not self._settings.gpu)  # A GPU's kernels leave the cores free.

    def limit_spare_memory(self, nbytes: int) -> None:
        spare_blocks.set_limit(nbytes)

    def fetch(self, keys: Sequence[Hashable]) -> Sequence[Any]:
        values = self._call(dask_internals.fetch(self._worker, keys))
        if not all(key in values for key in keys):
            raise RunStopped
        return [values[key] for key in keys]

    def begin_task(self, number: TaskId, task: Task) -> None:
        """If the run is under suspicion, tell the scheduler which tasks are running here.

        A task that a loop repeats is trusted from then on.
        """
        if not self._settings.announces_tasks:
            return
        if number not in self._begun:
            self._begun.add(number)
            self._running.add(number)
        numbers = sorted(self._running)
        if numbers == self._announced:
            return
        self._announced = numbers
        worker = self._worker
        self._call(
            dask_internals.call_scheduler(worker, "announce", run=self._run, worker=worker.address, numbers=numbers)
        )

    def end_task(self, number: TaskId, task: Task) -> None:
        """Leave the task out of the next announcement. Until then it is a suspect, as a nanny kills with some delay."""
        self._running.discard(number)
        if isinstance(task.work, Store):
            report(self._worker, "wrote", run=self._run, number=number)

    def _call(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run it in the worker's event loop, and wait for it for as long as the run goes on."""
        future = asyncio.run_coroutine_threadsafe(work, self._worker.loop.asyncio_loop)  # type: ignore[attr-defined]
        while not self._mailbox.error and not concurrent.futures.wait([future], _CHECK_SECONDS).done:
            pass
        if future.cancel() or isinstance(future.exception(), OSError):
            raise RunStopped
        return future.result()
