"""A device's instruction list: its tasks in order, and the messages and waits that keep it in step with its peers.

It is plain data, which `runtime/interpreter.py` runs. Only `Wait` ever blocks. Whatever ends later than the instruction
that began it comes to the device's mailbox, under the number of its task, and a `Wait` takes it from there.

Within a loop, a message has its task's number plus a multiple of the loop's `stride`, which grows with each trip. So
the messages of a device that is a trip ahead are not mistaken for those of the present one.
"""

from dataclasses import dataclass

from daskmap.lowering.graph import Carry, Task, TaskId
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Transfer:
    """How one piece travels."""

    number: TaskId
    destination: Device
    needs_credit: bool
    """Whether it may leave only after a `Grant` from its destination, which has no memory for it until then."""
    needs_receipt: bool
    """Whether its destination confirms its arrival. That is how the sender knows that its own memory is free again."""


@dataclass(frozen=True, slots=True)
class Run:
    """Runs a task, and keeps its result."""

    number: TaskId
    task: Task


@dataclass(frozen=True, slots=True)
class Start:
    """Starts a load or a store in the background. A device works through those one at a time."""

    number: TaskId
    task: Task


@dataclass(frozen=True, slots=True)
class Send:
    """Cuts out a piece, which leaves as soon as it may."""

    transfer: Transfer
    task: Task


@dataclass(frozen=True, slots=True)
class Forward:
    """Has a piece passed on when it arrives, whatever the device is then doing."""

    transfer: Transfer
    piece: TaskId


@dataclass(frozen=True, slots=True)
class Grant:
    """Tells a peer that there is now memory for these pieces."""

    peer: Device
    pieces: tuple[TaskId, ...]


@dataclass(frozen=True, slots=True)
class Signal:
    """Tells a peer that a store or a barrier is done, or that a trip of a loop has begun."""

    peer: Device
    number: TaskId


@dataclass(frozen=True, slots=True)
class Wait:
    """Waits for uploads, pieces, receipts, signals or work in the background, and takes them from the mailbox."""

    numbers: tuple[TaskId, ...]


@dataclass(frozen=True, slots=True)
class Drop:
    """Frees results after their last use."""

    numbers: tuple[TaskId, ...]


@dataclass(frozen=True, slots=True)
class Spare:
    """Says how much freed memory the device may keep for new tiles: what this step leaves of the plan's peak."""

    nbytes: int


@dataclass(frozen=True, slots=True)
class Loop:
    """Begins a loop, or jumps past it if its test is false. Nothing is under way here, or at the end of a trip."""

    trips: int
    """The number of trips, which is a guess if there is a test."""
    test: TaskId | None
    stride: int
    tasks_per_trip: int = 0
    """How many of the device's tasks a trip counts as, for a progress bar."""
    length: int = 0
    """How many of the next instructions belong to it. The last of them is its `Repeat`."""


@dataclass(frozen=True, slots=True)
class Repeat:
    """Ends a trip: hands on the state, and jumps back if the test is true, or without one if trips remain."""

    carries: tuple[Carry, ...]
    test: TaskId | None
    dropped: tuple[TaskId, ...] = ()
    """The results that the trip made just for this."""


Instruction = Run | Start | Send | Forward | Grant | Signal | Wait | Drop | Spare | Loop | Repeat


@dataclass(frozen=True, eq=False)
class InstructionList:
    """All that one device does in a run."""

    instructions: tuple[Instruction, ...]
    given: tuple[TaskId, ...]
    """The tiles that it reads, and that are on the devices before the run."""
    results: tuple[TaskId, ...]
    """The tiles of the run's results that it holds at the end. Those that are given are not among them."""
    peers: frozenset[Device]
    """The devices with which it exchanges messages."""
    step_names: tuple[str, ...]
    """What an error calls each step."""
