"""The task graph: what runs on which device, after what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import namespace, owner
from daskmap.kernels.assembly import Assembly
from daskmap.program.box import Box
from daskmap.program.layout import Layout
from daskmap.program.op import Array, DType, Kernel
from daskmap.program.program import TensorId
from daskmap.topology import Device

TaskId = int


@dataclass(frozen=True, slots=True)
class Resident:
    """A tile that is there before the run. It takes no task."""

    tensor: TensorId
    tile: int


@dataclass(frozen=True, slots=True)
class Upload:
    """A tile of the client's, sent ahead of the run. It takes no task."""

    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Done:
    """Stands for a task that an earlier attempt ran, or that is no longer needed."""


@dataclass(frozen=True, slots=True)
class Load:
    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Store:
    """Writes whole chunks."""

    tensor: TensorId
    box: Box


@dataclass(frozen=True, slots=True)
class Compute:
    """One round of a step. The kernel is supplied at each run, since it holds the values of scalars."""

    box: Box
    operands: tuple[Assembly, ...]
    dtypes: tuple[DType, ...]
    adds_by: str | None
    """The ufunc that merges the result into the last argument, which holds the earlier rounds'."""
    epilogue: "Epilogue | None" = None

    def __call__(self, kernel: Kernel, arguments: Sequence[Array], gpu: bool) -> Array | tuple[Array, ...]:
        xp = namespace(gpu)
        made = kernel(self.box, *(operand(arguments, gpu) for operand in self.operands))
        if len(self.dtypes) > 1:
            return tuple(map(xp.asarray, made))
        tile = convert(xp.asarray(made), self.dtypes[0])
        if self.adds_by:
            is_fresh = all(owner(tile)[0] != owner(argument)[0] for argument in arguments)
            return combine(self.adds_by, arguments[-1], tile, out=tile if is_fresh else None)
        # A small view would keep the whole of a large tile alive.
        return tile.copy() if owner(tile)[1] > tile.nbytes + 4096 else tile


@dataclass(frozen=True, slots=True)
class Epilogue:
    """The next step, run on a product in the task that makes it. Its last argument is the product."""

    work: Compute
    read: int
    """Which operand the product is."""
    own: int
    """How many of the task's inputs the product takes."""

    def __call__(self, product: Callable[..., Array], formula: Kernel, arguments: Sequence[Array], gpu: bool) -> Array:
        return self.work(partial(formula, spent=self.read), [*arguments, product(arguments[: self.own], gpu)], gpu)


@dataclass(frozen=True, slots=True)
class Pick:
    """One of the several results of a Compute."""

    position: int


@dataclass(frozen=True, slots=True)
class Token:
    """Carries nothing. Dask starts every pinned task that it can, so only edges keep the plan's order."""


Work = Resident | Upload | Done | Load | Store | Assembly | Compute | Pick | Token


class Phase(NamedTuple):
    """One round of one step. The plan's memory is counted phase by phase."""

    step: int
    turn: int


@dataclass(frozen=True, slots=True)
class Task:
    name: str
    device: Device
    phase: Phase
    work: Work
    inputs: tuple[TaskId, ...] = ()
    after: tuple[TaskId, ...] = ()
    """Tasks whose effect on storage it needs."""
    destination: Device | None = None
    """Set for a transfer: the one other device that reads it. No other data leaves its device."""
    gates: tuple[TaskId, ...] = ()
    """Tasks that it waits for only to keep within the plan's memory."""

    @property
    def is_given(self) -> bool:
        return isinstance(self.work, Resident | Upload | Done)


@dataclass(frozen=True, slots=True)
class Tiles:
    layout: Layout
    tasks: tuple[tuple[TaskId, ...], ...]
    """Matches `layout.holders`."""

    @classmethod
    def made(cls, layout: Layout, make: Callable[[int, Box, Device], TaskId]) -> "Tiles":
        """`make` takes a tile's number, its box and one of its holders."""
        tiles = enumerate(zip(layout.tiles(), layout.holders, strict=True))
        return cls(layout, tuple(tuple(make(n, box, device) for device in holders) for n, (box, holders) in tiles))


@dataclass(frozen=True, slots=True)
class TaskGraph:
    tasks: tuple[Task, ...]
    """Each after its inputs. The tokens that serve as gates come last."""
    results: tuple[Tiles, ...]
    """One for each result that stays in memory."""
    stores: tuple[TaskId, ...]
    """The tasks that write the result that goes to storage."""
    loose_ends: tuple[TaskId, ...] = ()
    """Tokens for the tasks that no result depends on, which Dask would otherwise skip."""

    @property
    def result_tasks(self) -> set[TaskId]:
        return {task for tiles in self.results for copies in tiles.tasks for task in copies}

    @property
    def task_count(self) -> int:
        return sum(not task.is_given for task in self.tasks)
