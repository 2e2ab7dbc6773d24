"""The task graph: what runs on which device, after what. It is plain data, which `split.py` divides among devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from daskmap.kernels.assembly import Assembly
from daskmap.program.box import Box
from daskmap.program.layout import Layout
from daskmap.program.op import Combine, DType
from daskmap.program.program import TensorId
from daskmap.topology import Device

TaskId = int


@dataclass(frozen=True, slots=True)
class Resident:
    """A tile that is on its device before the run."""

    tensor: TensorId
    tile: int


@dataclass(frozen=True, slots=True)
class Upload:
    """A tile that the client sends ahead of the run."""

    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Done:
    """Stands for a task whose result an earlier attempt left, or that is no longer needed."""


@dataclass(frozen=True, slots=True)
class Load:
    """Reads a box from storage, or makes it on the device."""

    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Store:
    """Writes a box of whole chunks to storage."""

    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Compute:
    """Runs the step's kernel on one box. It gives a tile, or a tuple of tiles if the Op writes several."""

    box: Box
    operands: tuple[Assembly, ...]
    """How to put each of the kernel's tiles together from the task's inputs."""
    dtypes: tuple[DType, ...]
    combine: Combine | None = None
    """If set, the task's last input is what the earlier rounds gave, and the result is merged with that."""
    epilogue: "Epilogue | None" = None


@dataclass(frozen=True, slots=True)
class Epilogue:
    """The next step, run on a product in the task that makes it. It takes the task's inputs, and then the product."""

    work: Compute
    read: int
    """Which of its operands the product is."""
    product_inputs: int
    """How many of the task's inputs the product takes."""


@dataclass(frozen=True, slots=True)
class Merge:
    """Merges partial results by the function of a Combine. It gives a tuple, with a piece for each write."""

    combine: Combine
    terms: tuple[tuple[Assembly, ...], ...]
    """For each partial result, how to cut the piece of each write out of the task's inputs."""


@dataclass(frozen=True, slots=True)
class Pick:
    """Takes one array out of the tuple that a Compute or a Merge gave."""

    position: int


@dataclass(frozen=True, slots=True)
class Barrier:
    """Follows all the stores of a tensor that passes through storage. Its loads follow this."""


@dataclass(frozen=True, slots=True)
class Trim:
    """Puts a tile together, as a copy if it would otherwise keep a larger array alive."""

    tile: Assembly


TaskKind = Resident | Upload | Done | Load | Store | Assembly | Trim | Compute | Merge | Pick | Barrier


class Phase(NamedTuple):
    """One round of one step. The plan's memory is counted phase by phase."""

    step: int
    round: int


@dataclass(frozen=True, slots=True)
class Task:
    """One piece of work, on one device."""

    name: str
    """What errors call it. No code depends on it."""
    device: Device
    phase: Phase
    work: TaskKind
    inputs: tuple[TaskId, ...] = ()
    after: tuple[TaskId, ...] = ()
    """Tasks whose effect on storage it needs."""
    destination: Device | None = None
    """Set for a transfer: the one other device that reads it. No other data leaves its device."""

    @property
    def is_given(self) -> bool:
        """Whether its value is there when the run starts, so that nothing has to run for it."""
        return isinstance(self.work, Resident | Upload | Done)

    @property
    def holder(self) -> Device:
        """The device on which its result ends up."""
        return self.device if self.destination is None else self.destination


@dataclass(frozen=True, slots=True)
class TileTasks:
    """The tasks that give the tiles of one tensor."""

    layout: Layout
    tasks: tuple[tuple[TaskId, ...], ...]
    """A task for each holder of each tile, as in `layout.holders`."""

    @classmethod
    def build(cls, layout: Layout, make_task: Callable[[int, Box, Device], TaskId]) -> "TileTasks":
        """Make a task for each copy of each tile. `make_task` takes the tile's number, its box and the holder."""
        tasks = []
        for number, (box, holders) in enumerate(zip(layout.tiles(), layout.holders, strict=True)):
            tasks.append(tuple(make_task(number, box, device) for device in holders))
        return cls(layout, tuple(tasks))


class Carry(NamedTuple):
    """At the end of each trip, the result of the task `following` takes the place of that of the task `state`."""

    state: TaskId
    following: TaskId


class LoopTest(NamedTuple):
    """The tasks that tell one device whether a loop has a first trip, and whether another follows the present one."""

    first: TaskId
    following: TaskId


@dataclass(frozen=True, slots=True)
class LoopTasks:
    """Tasks that run again and again. A later task that reads a carry's state finds there what the last trip made."""

    tasks: range
    trips: int
    """The number of trips, which is a guess if the loop has tests."""
    carries: tuple[Carry, ...]
    tests: tuple[LoopTest, ...]
    """One for each device that takes part, or none if the trips are counted."""
    announcements: frozenset[TaskId]
    """The transfers that spread the tests. Like credit and signals, they do not count as bytes moved."""


@dataclass(frozen=True)
class TaskGraph:
    """Every task of a run. A task's number is its position here."""

    tasks: tuple[Task, ...]
    """Each comes after its inputs, and after the tasks of earlier phases."""
    results: tuple[TileTasks, ...]
    """One for each result that stays in memory."""
    stores: tuple[TaskId, ...]
    """The tasks that write the result that goes to storage."""
    loops: tuple[LoopTasks, ...] = ()
    """Each comes before those that it contains."""

    @cached_property
    def result_tasks(self) -> set[TaskId]:
        """The tasks that give the tiles of the results that stay in memory."""
        return {task for tiles in self.results for copies in tiles.tasks for task in copies}

    @cached_property
    def task_count(self) -> int:
        """How many tasks have to run. One in a loop counts once for each trip."""
        runs = [int(not task.is_given) for task in self.tasks]
        for loop in self.loops:
            for number in loop.tasks:
                runs[number] *= loop.trips
        return sum(runs)

    @cached_property
    def announcements(self) -> frozenset[TaskId]:
        """The transfers that spread the tests of its loops."""
        return frozenset[TaskId]().union(*(loop.announcements for loop in self.loops))
