"""The interpreter, which works through one device's instruction list, on a worker or in this process."""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

from daskmap.compiler.executable import DeviceCode
from daskmap.kernels.arrays import allocation_of, on_gpu, synchronize
from daskmap.lowering.graph import Compute, Load, Store, Task, TaskId, Upload
from daskmap.lowering.instructions import (
    Drop,
    Forward,
    Grant,
    Loop,
    Repeat,
    Run,
    Send,
    Signal,
    Spare,
    Start,
    Transfer,
    Wait,
)
from daskmap.program.box import volume
from daskmap.program.op import Array
from daskmap.runtime.actions import DeviceArguments, TaskRunner
from daskmap.runtime.background import Lanes, mark
from daskmap.runtime.mailbox import Mailbox
from daskmap.runtime.trace import WorkerTrace, read_clock
from daskmap.topology import Device

_TURN_SECONDS = 0.1
"""How long the interpreter runs before it lets its caller report progress, or give the cores to another run."""
_SHORT_KERNEL_POINTS = 1 << 16
"""Messages may wait for a kernel of up to so many points, and then share a write with those that follow it."""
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

    def flush(self) -> None:
        """Have the messages leave that were held back to share a write. A long task is about to take the cores."""
        ...

    def limit_spare_memory(self, nbytes: int) -> None:
        """Keep at most so much of the memory of freed tiles, for new ones."""
        ...

    def fetch(self, keys: Sequence[Hashable]) -> Sequence[Any]:
        """Return the values of keys that the boxes of a lazy dask.array share."""
        ...

    def begin_task(self, number: TaskId, task: Task) -> None:
        """Is called before each task."""
        ...

    def end_task(self, number: TaskId, task: Task) -> None:
        """Is called after each task that has not raised."""
        ...


class State(Enum):
    """Why the interpreter has returned."""

    DONE = auto()
    BLOCKED = auto()
    """It waits for its mailbox."""
    PAUSED = auto()
    """Its turn is over."""


@dataclass(slots=True)
class _RunningLoop:
    """A loop that is under way."""

    loop: Loop
    position: int
    tasks_before: int
    outer_offset: int
    trips: int = 0
    """How many trips have ended."""

    @property
    def tasks_at_end(self) -> int:
        return self.tasks_before + self.loop.trips * self.loop.tasks_per_trip

    def progress(self, tasks_run: int) -> int:
        """Add the earlier trips to a count of tasks that leaves them out.

        The end of a loop with a test is unknown. Its progress is half at the guessed trips, and ever slower from there.
        """
        loop = self.loop
        in_loop = self.trips * loop.tasks_per_trip + tasks_run - self.tasks_before
        if loop.test is not None and in_loop:
            guessed = loop.trips * loop.tasks_per_trip
            in_loop = guessed * in_loop // (guessed + in_loop)
        return self.tasks_before + in_loop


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
        self._tasks_run = 0
        """Within a loop, it counts the tasks before the loop and those of the present trip."""
        self._loops: list[_RunningLoop] = []
        """The loops that are under way, outermost first."""
        self._trips_begun: Counter[int] = Counter()
        """The trips of each loop in the whole run, by the loop's position."""
        self._offset = 0
        """What the present trip adds to the number of each message."""
        self._instructions = code.instructions.instructions
        self._has_peers = bool(code.instructions.peers)
        self._position = 0
        self._runner = TaskRunner(code, arguments, gpu, environment.fetch, mailbox.raise_error)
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

    @property
    def tasks_done(self) -> int:
        """The device's progress, in the tasks of `TaskGraph.task_count`. It never falls, and ends at their number."""
        done = self._tasks_run
        for running in self._loops[::-1]:
            done = running.progress(done)
        return done

    def advance(self) -> State:
        """Run instructions until all are done, until one has to wait, or until the turn is over."""
        deadline = time.monotonic() + _TURN_SECONDS
        instructions = self._instructions
        mailbox = self._mailbox
        while self._position < len(instructions):
            mailbox.raise_error()
            instruction = instructions[self._position]
            if _HANDLERS[type(instruction)](self, instruction) is State.BLOCKED:
                return State.BLOCKED
            self._position += 1
            if time.monotonic() > deadline:
                return State.PAUSED
        return State.DONE

    # Tasks

    def _run(self, instruction: Run) -> None:
        number = instruction.number
        task = instruction.task
        values = self.values
        is_upload = isinstance(task.work, Upload)
        inputs = [values[each] for each in ((number,) if is_upload else task.inputs)]
        if self._has_peers and not _is_short(task):
            self._environment.flush()
        values[number] = self._execute(number, task, inputs)
        self._tasks_run += not is_upload
        if self._trace:
            self._trace.drop(number)
            self._trace.hold(number, values[number])
        if self._gpu:
            self._queued.append(mark(gpu=True))
            if len(self._queued) > _QUEUED_TASKS:
                self._queued.popleft().synchronize()

    def _execute(self, number: TaskId, task: Task, inputs: Sequence[Any]) -> Any:
        """Run a task in the calling thread. A measured one is waited for, so that its time is its own."""
        self._environment.begin_task(number, task)
        start = read_clock()
        result = self._runner.run(number, task, inputs, is_repeated=bool(self._loops))
        self._environment.end_task(number, task)
        if self._trace:
            synchronize(self._gpu)
            self._trace.record(number, start, read_clock())
        return result

    def _start(self, instruction: Start) -> None:
        number = instruction.number
        inputs = tuple(self.values[each] for each in instruction.task.inputs)
        self._tasks_run += 1
        if self._trace:
            self._trace.hold(("in use", number), inputs)
        work = partial(self._execute, number, instruction.task, inputs)
        self._lanes.storage.submit(work, partial(self._mailbox.deliver, number + self._offset), self._mailbox)

    # Messages

    def _send(self, instruction: Send) -> None:
        environment = self._environment
        transfer = instruction.transfer
        task = instruction.task
        piece = self._execute(transfer.number, task, [self.values[each] for each in task.inputs])
        self._tasks_run += 1
        send = partial(self._mailbox.send, self._in_this_trip(transfer), transmit=environment.send_piece)
        if self._gpu:
            self._lanes.sends.submit(partial(environment.prepare, piece), send, self._mailbox)
        else:
            piece = environment.prepare(piece)
            send(piece)
        if self._trace and transfer.needs_receipt:
            self._trace.hold(("in use", transfer.number), piece)

    def _forward(self, instruction: Forward) -> None:
        transfer = self._in_this_trip(instruction.transfer)
        self._mailbox.forward(transfer, instruction.piece + self._offset, self._environment.send_piece)
        self._tasks_run += 1
        if self._trace:
            self._trace.ran.add(instruction.transfer.number)

    def _grant(self, instruction: Grant) -> None:
        self._environment.send_credit(instruction.peer, [piece + self._offset for piece in instruction.pieces])

    def _signal(self, instruction: Signal) -> None:
        self._environment.send_signal(instruction.peer, instruction.number + self._offset)

    def _in_this_trip(self, transfer: Transfer) -> Transfer:
        number = transfer.number + self._offset
        return Transfer(number, transfer.destination, transfer.needs_credit, transfer.needs_receipt)

    def _wait(self, instruction: Wait) -> State | None:
        """Move the entries out of the mailbox, unless some have not come yet."""
        offset = self._offset
        arrived = self._mailbox.take([number + offset for number in instruction.numbers])
        if arrived is None:
            return State.BLOCKED
        for number, value in zip(instruction.numbers, arrived, strict=True):
            self.values[number] = value
            if self._gpu and on_gpu(value):
                self._foreign_blocks.add(allocation_of(value)[0])
            if self._trace:
                self._trace.drop(("in use", number))
                self._trace.hold(number, value)
                self._trace.drop(("in the mailbox", number + offset))
                if times := self._mailbox.transit_times.pop(number + offset, None):
                    self._trace.record_arrival(number, value.nbytes, *times)
        return None

    # Loops

    def _begin_loop(self, loop: Loop) -> None:
        running = _RunningLoop(loop, self._position, self._tasks_run, self._offset)
        if loop.test is None or self._is_true(loop.test):
            self._loops.append(running)
            self._begin_trip(running)
        else:
            self._tasks_run = running.tasks_at_end
            self._position += loop.length

    def _begin_trip(self, running: _RunningLoop) -> None:
        # The count goes on when an outer loop begins this one again, so that no message number is used twice.
        self._trips_begun[running.position] += 1
        self._offset = self._trips_begun[running.position] * running.loop.stride
        self._position = running.position

    def _repeat(self, repeat: Repeat) -> None:
        running = self._loops[-1]
        running.trips += 1
        self._tasks_run = running.tasks_before
        goes_on = running.trips < running.loop.trips if repeat.test is None else self._is_true(repeat.test)
        self._carry(repeat)
        if goes_on:
            self._begin_trip(running)
        else:
            self._loops.pop()
            self._tasks_run = running.tasks_at_end
            self._offset = running.outer_offset

    def _carry(self, repeat: Repeat) -> None:
        """Put what the trip made in the place of the state."""
        tiles = {state: self.values[following] for state, following in repeat.carries}
        self._free(repeat.dropped)
        self.values.update(tiles)
        if self._trace:
            for state, tile in tiles.items():
                self._trace.drop(state)
                self._trace.hold(state, tile)

    def _is_true(self, test: TaskId) -> bool:
        return bool(self.values[test].item())

    # Memory

    def _drop(self, instruction: Drop) -> None:
        self._free(instruction.numbers)

    def _spare(self, instruction: Spare) -> None:
        self._environment.limit_spare_memory(instruction.nbytes)

    def _free(self, numbers: Sequence[TaskId]) -> None:
        if self._trace:
            # Memory is fullest just before some is freed. What waits in the mailbox takes its share.
            for number, value in self._mailbox.contents().items():
                self._trace.hold(("in the mailbox", number), value)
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


def _is_short(task: Task) -> bool:
    work = task.work
    if isinstance(work, Compute):
        return volume(work.box) <= _SHORT_KERNEL_POINTS
    return not isinstance(work, Load | Store)


_HANDLERS: dict[type, Callable[[Interpreter, Any], State | None]] = {
    Run: Interpreter._run,
    Start: Interpreter._start,
    Send: Interpreter._send,
    Forward: Interpreter._forward,
    Grant: Interpreter._grant,
    Signal: Interpreter._signal,
    Wait: Interpreter._wait,
    Drop: Interpreter._drop,
    Spare: Interpreter._spare,
    Loop: Interpreter._begin_loop,
    Repeat: Interpreter._repeat,
}
