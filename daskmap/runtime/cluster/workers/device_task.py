"""The one Dask task that a device gets for a run, which works through the device's instruction list."""

import contextlib
import pickle
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from dask.typing import Key
from distributed import Worker, get_worker, secede

from daskmap.compiler.executable import DeviceCode
from daskmap.kernels.threads import limit_threads, max_threads
from daskmap.kernels.transfer import to_device
from daskmap.lowering.graph import TaskId
from daskmap.program.op import Array
from daskmap.runtime.actions import DeviceArguments
from daskmap.runtime.background import Lanes, mark, own_stream
from daskmap.runtime.cluster.workers.environment import RunSettings, WorkerEnvironment, report
from daskmap.runtime.cluster.workers.plugin import DaskmapWorkerPlugin, RunStopped
from daskmap.runtime.cluster.workers.transport import Peer, Transport
from daskmap.runtime.interpreter import Interpreter, State
from daskmap.runtime.mailbox import Mailbox
from daskmap.runtime.trace import WorkerTrace
from daskmap.topology import Device

_PATIENCE_SECONDS = 0.1
"""A task that waits this long for a peer gives up its place in the worker's pool of threads, for good.

The peer's task may be queued behind another run, whose own peer is queued behind this one.
"""
_MONOPOLY_SECONDS = 1.0
"""So does a task that has run this long, so that other work need not wait for its end."""
_REPORT_SECONDS = 0.25
_MAX_CACHED_PICKLE_BYTES = 1 << 18

_cores = threading.Lock()
"""Runs that share a worker take turns with its cores, and with the workspace of one kernel."""
_next_in_line = threading.Lock()
"""Keeps the run that has just had its turn from taking the next one too."""
_this_thread = threading.local()


@dataclass(frozen=True, slots=True)
class PickledCode:
    """A DeviceCode as it travels. The scheduler has no need to open it."""

    instructions: bytes
    kernels: bytes

    def load(self) -> DeviceCode:
        return DeviceCode(_unpickle(self.instructions), _unpickle(self.kernels))


_unpickle_cached = lru_cache(maxsize=16)(pickle.loads)


def _unpickle(data: bytes) -> Any:
    return _unpickle_cached(data) if len(data) <= _MAX_CACHED_PICKLE_BYTES else pickle.loads(data)


@dataclass(frozen=True, slots=True, repr=False)
class DeviceTask:
    """The task's function. It leaves its results with the worker under keys of their own, and returns nothing."""

    settings: RunSettings
    device: Device
    workers: Mapping[Device, Peer]
    """This device's worker, and those of its peers."""
    threads: int
    arguments: DeviceArguments
    uploads: Mapping[TaskId, Array]
    """The client's tiles, if they are too small for a message of their own."""
    tile_keys: Mapping[TaskId, Key]
    trace_key: Key | None = None
    """It is set in a measured run."""
    code_key: Key | None = None
    """It is set if the worker is to keep the code for later runs."""

    def __dask_tokenize__(self) -> tuple[str, Device]:
        """Spare Dask from pickling the task several times, only to name it."""
        return self.settings.run, self.device

    def __call__(self, code: DeviceCode | PickledCode, *given: Array) -> None:
        """`given` are the resident tiles that the instruction list reads."""
        worker = get_worker()
        run = self.settings.run
        plugin = worker.plugins.get(DaskmapWorkerPlugin.name)
        try:
            if worker.id != self.workers[self.device].id or not isinstance(plugin, DaskmapWorkerPlugin):
                raise RunStopped  # Another worker has taken over the address.
            values, tasks_done = self._run(
                worker, plugin, code.load() if isinstance(code, PickledCode) else code, given
            )
        except RunStopped:
            report(worker, "gave_up", run=run)
        else:
            worker.loop.add_callback(plugin.keep, run, values, tasks_done)

    def _run(
        self, worker: Worker, plugin: DaskmapWorkerPlugin, code: DeviceCode, given: Sequence[Array]
    ) -> tuple[dict[Key, Any], int]:
        """Return the values that the run leaves here, and the number of tasks that it ran."""
        gpu = self.settings.gpu
        mailbox = plugin.running_mailbox(self.settings.run)
        if mailbox is None:
            raise RunStopped
        for number, tile in self.uploads.items():
            # It lies at any offset within the message that brought it.
            mailbox.deliver(number, tile.copy(order="K"))
        trace = WorkerTrace(is_gpu=gpu) if self.trace_key else None
        environment = WorkerEnvironment(self.settings, self.workers, worker, plugin.transport, mailbox)
        residents = dict(zip(code.instructions.given, given, strict=True))
        # A warning would name a tile on some worker, and would depend on the tiling.
        with own_stream(gpu, "kernels", after=mark(gpu)), Lanes(gpu) as lanes, np.errstate(all="ignore"):
            interpreter = Interpreter(code, self.arguments, residents, environment, mailbox, lanes, gpu, trace)
            try:
                self._take_turns(worker, plugin.transport, interpreter, mailbox)
                values = {key: self._result(interpreter.values[number]) for number, key in self.tile_keys.items()}
            except BaseException:
                mailbox.fail(RunStopped())
                raise
            finally:
                interpreter.values.clear()  # A traceback would keep them.
        if self.trace_key:
            values[self.trace_key] = trace
        if self.code_key:
            values[self.code_key] = code
        return values, interpreter.tasks_done

    def _result(self, tile: Array) -> Array:
        return to_device(tile, gpu=False) if self.settings.results_to_host else tile

    def _take_turns(self, worker: Worker, transport: Transport, interpreter: Interpreter, mailbox: Mailbox) -> None:
        has_seceded = False
        busy_seconds = 0.0
        report_at = time.monotonic() + _REPORT_SECONDS
        while True:
            mailbox.has_news.clear()
            with _reserve_cores(self.threads), transport.corked():
                began = time.monotonic()
                state = interpreter.advance()
            if state is State.DONE:
                return
            if time.monotonic() > report_at:
                report(worker, "progress", run=self.settings.run, tasks_done=interpreter.tasks_done)
                report_at = time.monotonic() + _REPORT_SECONDS
            is_blocked = state is State.BLOCKED and not mailbox.error
            has_waited_long = is_blocked and not mailbox.has_news.wait(None if has_seceded else _PATIENCE_SECONDS)
            busy_seconds += time.monotonic() - began
            if not has_seceded and (has_waited_long or busy_seconds > _MONOPOLY_SECONDS):
                secede()
                has_seceded = True


@contextlib.contextmanager
def _reserve_cores(threads: int) -> Iterator[None]:
    """Take a turn with the cores, on so many threads. Other users of BLAS keep their number of threads afterwards."""
    with _next_in_line:
        _cores.acquire()
    _this_thread.has_cores = True
    try:
        with contextlib.nullcontext() if max_threads() == threads else limit_threads(threads):
            yield
    finally:
        _this_thread.has_cores = False
        _cores.release()


def is_within_a_run() -> bool:
    """Return whether this thread is running a device's instructions."""
    return getattr(_this_thread, "has_cores", False)
