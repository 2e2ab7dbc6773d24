"""The interpreter, which works through one device's instruction list, on a worker or in this process."""

import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

from daskmap.compiler.executable import DeviceCode
from daskmap.kernels.arrays import allocation_of, on_gpu, synchronize
from daskmap.lowering.graph import Store, Task, TaskId, Upload
from daskmap.lowering.instructions import Drop, Forward, Grant, Run, Send, Signal, Start, Transfer, Wait
from daskmap.program.op import Array
from daskmap.runtime.actions import DeviceArguments, TaskRunner
from daskmap.runtime.background import Lanes, mark
from daskmap.runtime.mailbox import Mailbox
from daskmap.runtime.trace import WorkerTrace
from daskmap.topology import Device

_TURN_SECONDS = 0.1
"""How long the interpreter runs before it lets its caller report progress, or give the cores to another run."""
_QUEUED_TASKS = 8
"""How far the host may run ahead of a GPU. That many tasks still run after an interruption."""


class Environment(Protocol):
    """What the interpreter needs of the place where it runs. No method that sends something waits for it to arrive."""

    def prepare(self, piece: Array) -> Array:
        """Return the piece in the form in which it travels."""
        ...

    def send_piece(self, transfer: Transfer, piece: Array) -> None: ...

    def send_credit(self, peer: Device, pieces: Sequence[TaskId]) -> None: ...

    def send_signal(self, peer: Device, number: TaskId) -> None: ...

    def fetch(self, keys: Sequence[Hashable]) -> Sequence[Any]:
        """Return the values of keys that the boxes of a lazy dask.array share."""
        ...

    def begin_task(self, number: TaskId, task: Task) -> None:
        """Is called before each task."""
        ...

    def end_store(self, number: TaskId) -> None:
        """Is called once a box is in storage."""
        ...


class State(Enum):
    """Why the interpreter has returned."""

    DONE = auto()
    BLOCKED = auto()
    """It waits for its mailbox."""
    PAUSED = auto()
    """Its turn is over."""


class Interpreter:
    """One device's part in one run. It never blocks on a peer, so one thread can also play many devices in turn."""

    def __init__(
        self,
        code: DeviceCode,
        arguments: DeviceArguments,
        given: Mapping[TaskId, Array],
        environment: Environment,
        mailbox: Mailbox,
        lanes: Lanes,
        gpu: bool,
        trace: WorkerTrace | None,
    ) -> None:
        self.values: dict[TaskId, Any] = dict(given)
        """The results that are still needed. At the end, they are the device's tiles of the run's results."""
        self.tasks_done = 0
        self._instructions = code.instructions.instructions
        self._position = 0
        self._runner = TaskRunner(code, arguments, gpu, environment.fetch)
        self._environment = environment
        self._mailbox = mailbox
        self._lanes = lanes
        self._gpu = gpu
        self._trace = trace
        self._queued: deque[Any] = deque()
        """An event for each of the last tasks on a GPU."""
        self._foreign_blocks: set[int] = set()
        """The blocks of a GPU's memory that were allocated on other streams than that of the kernels."""
        if trace:
            trace.hold("given", tuple(given.values()))

    def advance(self) -> State:
        """Run instructions until all are done, until one has to wait, or until the turn is over."""
        deadline = time.monotonic() + _TURN_SECONDS
        while self._position < len(self._instructions):
            if self._mailbox.error:
                raise self._mailbox.error
            match instruction := self._instructions[self._position]:
                case Run():
                    self._run(instruction.number, instruction.task)
                case Drop():
                    self._drop(instruction.numbers)
                case Wait():
                    if not self._take(instruction.numbers):
                        return State.BLOCKED
                case Send():
                    self._send(instruction.transfer, instruction.task)
                case Grant():
                    self._environment.send_credit(instruction.peer, instruction.pieces)
                case Forward():
                    self._forward(instruction.transfer, instruction.piece)
                case Start():
                    self._start(instruction.number, instruction.task)
                case Signal():
                    self._environment.send_signal(instruction.peer, instruction.number)
            self._position += 1
            if time.monotonic() > deadline:
                return State.PAUSED
        return State.DONE

    def _run(self, number: TaskId, task: Task) -> None:
        is_upload = isinstance(task.work, Upload)
        inputs = [self.values[each] for each in ((number,) if is_upload else task.inputs)]
        self.values[number] = self._execute(number, task, inputs)
        self.tasks_done += not is_upload
        if self._trace:
            self._trace.drop(number)
            self._trace.hold(number, self.values[number])
        if self._gpu:
            self._queued.append(mark(gpu=True))
            if len(self._queued) > _QUEUED_TASKS:
                self._queued.popleft().synchronize()

    def _execute(self, number: TaskId, task: Task, inputs: Sequence[Any]) -> Any:
        """Run a task in the calling thread. A measured one is waited for, so that its time is its own."""
        self._environment.begin_task(number, task)
        start = time.time()
        result = self._runner.run(number, task, inputs)
        if isinstance(task.work, Store):
            self._environment.end_store(number)
        if self._trace:
            synchronize(self._gpu)
            self._trace.record(number, start, time.time())
        return result

    def _start(self, number: TaskId, task: Task) -> None:
        inputs = tuple(self.values[each] for each in task.inputs)
        self.tasks_done += 1
        if self._trace:
            self._trace.hold(("in use", number), inputs)
        work = partial(self._execute, number, task, inputs)
        self._lanes.storage.submit(work, partial(self._mailbox.deliver, number), self._mailbox)

    def _send(self, transfer: Transfer, task: Task) -> None:
        environment = self._environment
        piece = self._execute(transfer.number, task, [self.values[each] for each in task.inputs])
        self.tasks_done += 1
        send = partial(self._mailbox.send, transfer, transmit=environment.send_piece)
        if self._gpu:
            self._lanes.sends.submit(partial(environment.prepare, piece), send, self._mailbox)
        else:
            piece = environment.prepare(piece)
            send(piece)
        if self._trace and transfer.needs_receipt:
            self._trace.hold(("in use", transfer.number), piece)

    def _forward(self, transfer: Transfer, piece: TaskId) -> None:
        self._mailbox.forward(transfer, piece, self._environment.send_piece)
        self.tasks_done += 1
        if self._trace:
            self._trace.ran.add(transfer.number)

    def _take(self, numbers: Sequence[TaskId]) -> bool:
        """Move these entries out of the mailbox. Return False if some have not come yet."""
        arrived = self._mailbox.take(numbers)
        if arrived is None:
            return False
        for number, value in zip(numbers, arrived, strict=True):
            self.values[number] = value
            if self._gpu and on_gpu(value):
                self._foreign_blocks.add(allocation_of(value)[0])
            if self._trace:
                self._trace.drop(("in use", number))
                self._trace.hold(number, value)
                if times := self._mailbox.transit_times.pop(number, None):
                    self._trace.record_arrival(number, value.nbytes, *times)
        return True

    def _drop(self, numbers: Sequence[TaskId]) -> None:
        if self._trace:
            # Memory is fullest just before some is freed. What waits in the mailbox takes its share.
            for number, value in self._mailbox.contents().items():
                self._trace.hold(number, value)
            for number in numbers:
                self._trace.drop(number)
        dropped = [self.values.pop(number, None) for number in numbers]
        if self._foreign_blocks and any(map(self._is_foreign, dropped)):
            # The other stream could use the memory again at once, while our queued kernels still read it.
            synchronize(gpu=True)

    def _is_foreign(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self._is_foreign, value))
        return on_gpu(value) and allocation_of(value)[0] in self._foreign_blocks
