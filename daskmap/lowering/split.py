"""Splits a task graph into an instruction list for each device, which keeps to the plan's order and so to its memory.

A device enters a phase when its earlier tasks have run and its earlier pieces have arrived. It then grants its peers
credit for that phase's pieces, and sends its own. Two allowances let it do so sooner:

- Small pieces leave as soon as their data exists, and need no credit, until `Schedule.prefetch_bytes` is used up.
- Within a step's `overlap_bytes`, the next phase's pieces and loads start before this phase's kernel, and this phase's
  stores go on during the next.

No list can deadlock. A device waits only for what comes earlier in the graph, or for the receipt of a piece of an
earlier phase, and it grants all of a phase's credit before it waits for anything in that phase.

Nothing is under way where a loop begins or a trip ends, so each trip is like a list of its own. A device that sends
small pieces to another in a trip also waits for a message from it in that trip. It is thus at most one trip ahead.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace

from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import Load, LoopTasks, Phase, Store, Task, TaskGraph, TaskId, Upload
from daskmap.lowering.instructions import (
    Forward,
    Grant,
    Instruction,
    InstructionList,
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
from daskmap.lowering.liveness import with_drops
from daskmap.mapping.cost.exchange import SMALL_PIECE_DIVISOR
from daskmap.mapping.schedule import Schedule
from daskmap.program.box import volume
from daskmap.program.program import Program
from daskmap.topology import Device

_Slot = int
"""A place in a list that is being written, at which more instructions can be put in later."""
_BEGINNING: _Slot = 0
_MAX_SPARE_BYTES = 1 << 28
_SPARE_UNIT = 1 << 20


def split(graph: TaskGraph, program: Program, schedule: Schedule) -> dict[Device, InstructionList]:
    """Return the instruction list of each device that has something to do."""
    splitter = _Splitter(graph, program, schedule)
    for number, task in enumerate(graph.tasks):
        splitter.add(number, task)
    step_names = tuple(map(program.describe, range(len(program.steps))))
    return {device: writer.finish(graph.result_tasks, step_names) for device, writer in splitter.writers.items()}


@dataclass
class _OpenLoop:
    """A loop whose body is being split. Its pairs of devices are those of its own transfers, not of inner loops."""

    loop: LoopTasks
    devices: list[Device]
    uncredited: dict[tuple[Device, Device], TaskId] = field(default_factory=dict)
    """For each sender and receiver of small pieces, one of those pieces."""
    waits_for: set[tuple[Device, Device]] = field(default_factory=set)
    """The pairs of devices of which the first cannot end a trip until the second has begun it."""


class _Splitter:
    """Gives each task of a graph, in order, to the list of its device."""

    def __init__(self, graph: TaskGraph, program: Program, schedule: Schedule) -> None:
        self.writers: defaultdict[Device, _ListWriter] = defaultdict(lambda: _ListWriter(schedule))
        self._tasks = graph.tasks
        self._program = program
        self._schedule = schedule
        self._announcements = graph.announcements
        self._loops = {loop.tasks.start: loop for loop in graph.loops}
        self._open_loops: list[_OpenLoop] = []

    def add(self, number: TaskId, task: Task) -> None:
        if number in self._loops:
            self._begin_loop(self._loops[number])
        self._add_task(number, task)
        while self._open_loops and self._open_loops[-1].loop.tasks[-1] == number:
            self._end_loop(self._open_loops.pop())

    def _begin_loop(self, loop: LoopTasks) -> None:
        tasks = [task for task in self._tasks[loop.tasks.start : loop.tasks.stop] if not task.is_given]
        for task in tasks:
            self._follow(task)  # A signal comes only once.
        tests = {self._tasks[test.first].holder: test.first for test in loop.tests}
        devices = {*tests, *(self._tasks[carry.state].holder for carry in loop.carries)}
        devices.update(*((task.device, task.holder) for task in tasks))
        for device in sorted(devices):
            test = tests[device] if tests else None
            self.writers[device].begin_loop(Loop(loop.trips, test, stride=len(self._tasks)))
        self._open_loops.append(_OpenLoop(loop, sorted(devices)))

    def _end_loop(self, ended: _OpenLoop) -> None:
        for (sender, receiver), piece in ended.uncredited.items():
            if (sender, receiver) not in ended.waits_for:
                # A small piece has no receipt, so its number is free for this.
                self.writers[receiver].put_first_in_trip(Signal(sender, piece))
                self.writers[sender].expect(piece, since=self.writers[sender].last_slot)
        loop = ended.loop
        tests = {self._tasks[test.first].holder: test.following for test in loop.tests}
        for device in ended.devices:
            carries = tuple(carry for carry in loop.carries if self._tasks[carry.state].holder == device)
            self.writers[device].end_loop(Repeat(carries, tests.get(device)))

    def _add_task(self, number: TaskId, task: Task) -> None:
        if isinstance(task.work, Upload):
            self.writers[task.device].take_upload(number, task)
        if task.is_given:
            return
        writer = self.writers[task.device]
        writer.enter(task.phase)
        writer.task_count += 1
        self._follow(task)
        if task.destination not in (None, task.device):
            self._add_transfer(number, task)
        elif isinstance(task.work, Load | Store) and self._runs_in_background(task.work, task.phase):
            nbytes = volume(task.work.box) * self._program.tensors[task.work.tensor].dtype.itemsize
            writer.start(number, task, nbytes)
        else:
            writer.run(number, task)

    def _runs_in_background(self, work: Load | Store, phase: Phase) -> bool:
        """Only files do. A user's function needs the cores, so nothing would be gained."""
        storage = self._program.tensors[work.tensor].storage
        return bool(self._schedule.costs[phase.step].overlap_bytes and storage and storage.is_file)

    def _follow(self, task: Task) -> None:
        """Have the task wait for those whose effect on storage it needs."""
        # A device's stores end in order, so its last one speaks for them all.
        last_on_device = {self._tasks[each].device: each for each in task.after}
        follower = self.writers[task.device]
        for device, number in last_on_device.items():
            leader = self.writers[device]
            done = leader.obtain([number])
            if not follower.has(number):
                leader.put(done, Signal(task.device, number))
                leader.peers.add(task.device)
                follower.peers.add(device)
                follower.expect(number, since=follower.last_slot)
                follower.obtain([number])

    def _add_transfer(self, number: TaskId, task: Task) -> None:
        assert task.destination is not None and isinstance(task.work, Assembly)
        nbytes = task.work.nbytes
        sender = self.writers[task.device]
        receiver = self.writers[task.destination]
        sender.peers.add(task.destination)
        receiver.peers.add(task.device)
        receiver.enter(task.phase)

        is_small = number in self._announcements or self._take_prefetch_bytes(sender, receiver, nbytes)
        granted = receiver.earliest if is_small else receiver.reserve(nbytes, ready=receiver.earliest)
        needs_credit = not is_small and granted != _BEGINNING
        if self._open_loops:
            self._note_in_loop(number, task, is_small)
        if needs_credit:
            receiver.grant(granted, task.device, number)
        receiver.expect(number, since=granted)

        transfer = Transfer(number, task.destination, needs_credit, needs_receipt=not is_small)
        (first, *others) = task.inputs
        is_whole = not others and self._is_same_piece(task.work, self._tasks[first])
        if is_whole and sender.expects(first):
            sender.put(sender.expected_since(first), Forward(transfer, first))
        else:
            ready = sender.obtain(task.inputs)
            sender.put(ready if is_small else sender.reserve(nbytes, ready), Send(transfer, task))
        if transfer.needs_receipt:
            sender.expect(number, since=sender.last_slot)

    def _take_prefetch_bytes(self, sender: "_ListWriter", receiver: "_ListWriter", nbytes: int) -> bool:
        """Charge a piece to the allowances of both devices if it is small, and return whether it is."""
        if self._open_loops:
            nbytes *= 2  # That of the next trip may come before this one is used.
        if SMALL_PIECE_DIVISOR * nbytes > min(sender.prefetch_bytes, receiver.prefetch_bytes):
            return False
        sender.prefetch_bytes -= nbytes
        receiver.prefetch_bytes -= nbytes
        return True

    def _note_in_loop(self, number: TaskId, transfer: Task, is_small: bool) -> None:
        """Note who waits for whom because of a transfer. The sender of a large piece waits for its receipt."""
        loop = self._open_loops[-1]
        loop.waits_for.add((transfer.holder, transfer.device))
        if is_small:
            loop.uncredited[transfer.device, transfer.holder] = number
        else:
            loop.waits_for.add((transfer.device, transfer.holder))

    @staticmethod
    def _is_same_piece(piece: Assembly, source: Task) -> bool:
        """Return whether the piece is all of one that was sent to its device."""
        if source.destination is None or not isinstance(source.work, Assembly):
            return False
        return (piece.shape, piece.dtype) == (source.work.shape, source.work.dtype)


@dataclass
class _Contents:
    """What a slot holds. Its grants go out before its later instructions, which may take time."""

    first: list[Instruction]
    grants: defaultdict[Device, list[TaskId]] = field(default_factory=lambda: defaultdict(list))
    later: list[Instruction] = field(default_factory=list)

    def __iter__(self) -> Iterator[Instruction]:
        yield from self.first
        for peer, pieces in self.grants.items():
            yield Grant(peer, tuple(pieces))
        yield from self.later


class _ListWriter:
    """Writes one device's list, and keeps account of its allowances."""

    def __init__(self, schedule: Schedule) -> None:
        self.prefetch_bytes = schedule.prefetch_bytes
        """What is left of the allowance for small pieces."""
        self.peers: set[Device] = set()
        self.task_count = 0
        """The tasks so far, in the list or else in one trip of the loop that is being written."""
        self.earliest = _BEGINNING
        """The first slot that is still open. No instruction moves into a loop or out of one."""
        self._open_loops: list[tuple[_Slot, int]] = []
        """For each loop that is being written, its slot and the `task_count` before it."""
        self._costs = schedule.costs
        self._peak_bytes = schedule.peak_bytes
        self._spare_bytes: int | None = None
        self._slots = [_Contents([])]
        self._made_at: dict[TaskId, _Slot] = {}
        self._given: dict[TaskId, None] = {}
        self._expected: dict[TaskId, _Slot] = {}
        """What will come to the mailbox, and the slot from which it may."""
        self._phase: Phase | None = None
        self._phase_start = _BEGINNING
        self._overlap_bytes = 0
        """What is left of this phase's allowance for overlap."""
        self._stores: dict[TaskId, int] = {}
        """The bytes of each store that this phase has started in the background."""
        self._previous_start = _BEGINNING
        self._previous_overlap_bytes = 0
        self._continues_step = False

    @property
    def last_slot(self) -> _Slot:
        return len(self._slots) - 1

    def enter(self, phase: Phase) -> None:
        """Begin a phase, unless it has begun. All that is under way must end first, but for stores that may overlap."""
        if phase == self._phase:
            return
        self._previous_start = self._phase_start
        self._previous_overlap_bytes = self._overlap_bytes
        self._overlap_bytes = self._costs[phase.step].overlap_bytes
        self._continues_step = self._phase is not None and self._phase.step == phase.step

        store_bytes = sum(self._stores.values())
        overlapping: Container[TaskId] = ()
        if self._continues_step and store_bytes <= self._overlap_bytes:
            self._overlap_bytes -= store_bytes
            overlapping = self._stores
        self.obtain([number for number in self._expected if number not in overlapping])
        if self._phase is not None:
            self._phase_start = self._append()
        self._phase = phase
        self._stores = {}
        self._limit_spare_memory(phase.step)

    def _limit_spare_memory(self, step: int) -> None:
        """A task may do the next step too, as its epilogue."""
        left = self._peak_bytes - max(cost.peak_bytes for cost in self._costs[step : step + 2])
        spare_bytes = min(left, _MAX_SPARE_BYTES) // _SPARE_UNIT * _SPARE_UNIT
        if spare_bytes != self._spare_bytes:
            self._slots[self._phase_start].first.append(Spare(spare_bytes))
        self._spare_bytes = spare_bytes

    def begin_loop(self, loop: Loop) -> None:
        self._open_loops.append((self._add_boundary(loop), self.task_count))
        self.task_count = 0

    def put_first_in_trip(self, instruction: Instruction) -> None:
        slot, _ = self._open_loops[-1]
        self._slots[slot].first.append(instruction)

    def end_loop(self, repeat: Repeat) -> None:
        self._add_boundary(repeat)
        slot, tasks_before = self._open_loops.pop()
        instructions = self._slots[slot].first
        loop = instructions[0]
        assert isinstance(loop, Loop)
        instructions[0] = replace(loop, tasks_per_trip=self.task_count)
        self.task_count = tasks_before + loop.trips * self.task_count

    def _add_boundary(self, instruction: Loop | Repeat) -> _Slot:
        """Add the instruction once all that is under way has ended, and return its slot."""
        self.obtain(self._expected)
        if instruction.test is not None:
            self.obtain([instruction.test])
        self.earliest = self._phase_start = self._append(instruction)
        self._overlap_bytes = 0
        self._spare_bytes = None
        self._stores = {}
        return self.earliest

    def reserve(self, nbytes: int, ready: _Slot) -> _Slot:
        """Return the first slot, from `ready` on, at which there is memory for a buffer of the present phase."""
        if ready < self._phase_start and nbytes <= self._previous_overlap_bytes:
            self._previous_overlap_bytes -= nbytes
            return max(ready, self._previous_start)
        return max(ready, self._phase_start)

    def put(self, slot: _Slot, instruction: Instruction) -> None:
        self._slots[slot].later.append(instruction)

    def grant(self, slot: _Slot, peer: Device, piece: TaskId) -> None:
        self._slots[slot].grants[peer].append(piece)

    def has(self, number: TaskId) -> bool:
        return number in self._made_at

    def expect(self, number: TaskId, since: _Slot) -> None:
        self._expected[number] = since

    def expects(self, number: TaskId) -> bool:
        return number in self._expected

    def expected_since(self, number: TaskId) -> _Slot:
        return self._expected[number]

    def obtain(self, numbers: Iterable[TaskId]) -> _Slot:
        """Wait for those of these results that come to the mailbox. Return the slot from which all are at hand."""
        numbers = tuple(numbers)
        if awaited := tuple(number for number in numbers if number in self._expected):
            slot = self._append(Wait(awaited))
            for number in awaited:
                del self._expected[number]
                self._made_at[number] = slot
        self._given |= {number: None for number in numbers if number not in self._made_at}
        return max([self.earliest, *(self._made_at.get(number, _BEGINNING) for number in numbers)])

    def take_upload(self, number: TaskId, task: Task) -> None:
        """Move an upload onto the device at the beginning, since the plan counts it there from the start."""
        self._slots[_BEGINNING].first += [Wait((number,)), Run(number, task)]
        self._made_at[number] = _BEGINNING

    def run(self, number: TaskId, task: Task) -> None:
        self.obtain(task.inputs)
        self._made_at[number] = self._append(Run(number, task))

    def start(self, number: TaskId, task: Task, nbytes: int) -> None:
        slot = self.obtain(task.inputs + task.after)
        if isinstance(task.work, Store):
            self._stores[number] = nbytes
            slot = self.last_slot
        elif self._continues_step:
            slot = self.reserve(nbytes, slot)
        else:
            # The step before has no memory for this one's workspace.
            slot = max(slot, self._phase_start)
        self.put(slot, Start(number, task))
        self.expect(number, since=slot)

    def finish(self, results: Container[TaskId], step_names: tuple[str, ...]) -> InstructionList:
        """Return the list, in which each result is dropped after its last use."""
        self.obtain(self._expected)
        written = [instruction for slot in self._slots for instruction in slot]
        instructions = with_drops(written, results)
        made = tuple(number for number in self._made_at if number in results)
        return InstructionList(tuple(instructions), tuple(self._given), made, frozenset(self.peers), step_names)

    def _append(self, *instructions: Instruction) -> _Slot:
        self._slots.append(_Contents(list(instructions)))
        return self.last_slot
