"""Plays all the devices of a plan in one thread. They run the same lists, by the same rules, as workers would."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.compiler.executable import Arguments, Executable
from daskmap.kernels.arrays import synchronize
from daskmap.lowering.graph import Task, TaskId, Upload
from daskmap.lowering.instructions import Transfer
from daskmap.program.op import Array
from daskmap.runtime.actions import DeviceArguments
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.background import Lanes
from daskmap.runtime.interpreter import Interpreter, State
from daskmap.runtime.mailbox import Mailbox, News
from daskmap.runtime.progress import Progress
from daskmap.runtime.trace import WorkerTrace, read_clock
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class _LocalEnvironment:
    """One device's `Environment`, in which a message goes straight into the peer's mailbox."""

    device: Device
    mailboxes: Mapping[Device, Mailbox]
    shared_values: Mapping[Hashable, Any]
    is_measured: bool

    def prepare(self, piece: Array) -> Array:
        # On a cluster it would not be a view of another device's array.
        return piece.copy(order="K") if self.is_measured else piece

    def send_piece(self, transfer: Transfer, piece: Array) -> None:
        mailbox = self.mailboxes[transfer.destination]
        if self.is_measured:
            mailbox.transit_times[transfer.number] = read_clock(), read_clock()
        mailbox.deliver(transfer.number, piece)
        if transfer.needs_receipt:
            self.mailboxes[self.device].deliver(transfer.number)

    def send_credit(self, peer: Device, pieces: Sequence[TaskId]) -> None:
        self.mailboxes[peer].grant(pieces)

    def send_signal(self, peer: Device, number: TaskId) -> None:
        self.mailboxes[peer].deliver(number)

    def flush(self) -> None:
        """Do nothing, since messages arrive at once."""

    def limit_spare_memory(self, nbytes: int) -> None:
        """Keep none, since this process's `malloc` does that."""

    def fetch(self, keys: Sequence[Hashable]) -> Sequence[Any]:
        return [self.shared_values[key] for key in keys]

    def begin_task(self, number: TaskId, task: Task) -> None:
        """Do nothing, since no one else needs to know."""

    def end_task(self, number: TaskId, task: Task) -> None:
        """Do nothing, since a run in this process is never taken up again."""


class LocalDevices:
    """The devices of one run in this process."""

    def __init__(
        self, executable: Executable, gpu: bool, options: RunOptions, shared_values: Mapping[Hashable, Any]
    ) -> None:
        """`shared_values` has the keys that the boxes of lazy dask.arrays share."""
        self._executable = executable
        self._gpu = gpu
        self._options = options
        self._shared_values = shared_values
        self._has_news = News()
        lock = threading.RLock()
        self._mailboxes = {device: Mailbox(self._has_news, lock) for device in executable.code}
        self.traces = {device: WorkerTrace(is_gpu=gpu) for device in executable.code if options.measured}

    def run(self, arguments: Arguments, given: Mapping[TaskId, Array], progress: Progress) -> dict[TaskId, Array]:
        """Run to the end, and return the tiles that the devices made. `given` has the uploads and resident tiles."""
        tasks = self._executable.plan.graph.tasks
        for number, tile in given.items():
            if isinstance(tasks[number].work, Upload):
                upload = tile.copy(order="K") if self._options.measured else tile
                self._mailboxes[tasks[number].device].deliver(number, upload)
        # A warning would name a tile of some device, and would depend on the tiling.
        with Lanes(self._gpu) as lanes, np.errstate(all="ignore"):
            interpreters = [self._interpreter(device, arguments, given, lanes) for device in self._mailboxes]
            try:
                self._take_turns(interpreters, progress)
            except BaseException:
                for mailbox in self._mailboxes.values():
                    mailbox.fail(InterruptedError())
                raise
        synchronize(self._gpu)
        return {number: tile for each in interpreters for number, tile in each.values.items()}

    def _interpreter(
        self, device: Device, arguments: Arguments, given: Mapping[TaskId, Array], lanes: Lanes
    ) -> Interpreter:
        code = self._executable.code[device]
        return Interpreter(
            code,
            arguments=DeviceArguments.of(code.instructions, arguments, self._options.tf32),
            given={number: given[number] for number in code.instructions.given},
            environment=_LocalEnvironment(device, self._mailboxes, self._shared_values, self._options.measured),
            mailbox=self._mailboxes[device],
            lanes=lanes,
            gpu=self._gpu,
            trace=self.traces.get(device),
        )

    def _take_turns(self, interpreters: Sequence[Interpreter], progress: Progress) -> None:
        total = self._executable.plan.graph.task_count
        progress.show(0, total)
        unfinished = interpreters
        while unfinished:
            self._has_news.clear()
            states = {each: each.advance() for each in unfinished}
            unfinished = [each for each, state in states.items() if state is not State.DONE]
            progress.show(sum(each.tasks_done for each in interpreters), total)
            if unfinished and State.PAUSED not in states.values():
                self._has_news.wait()
