"""The lazy expression graph that users build, before it is flattened into a Program."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.access import Access, Axes
from daskmap.program.box import Box, Shape, slices_of
from daskmap.program.chunks import cropped_chunks, is_misaligned
from daskmap.program.op import Array, DType, Op


class Origin(Enum):
    """Where a tensor's elements are when a program starts."""

    COMPUTED = "computed"
    CLIENT = "client"
    WORKERS = "workers"
    """The workers read or make it when it is first used."""
    RESIDENT = "resident"
    SYMBOL = "symbol"
    """It is taken to be resident without copies, in a layout that the mapper chooses."""
    COPIES = "copies"
    """It is taken to be resident just as its first reader needs it, copies and all."""
    STORED = "stored"
    """It is never held whole: each round reads or writes its own box."""


HOST_SLAB_BYTES = 1 << 26
"""The most bytes that a user's function is asked for at once, for a tile on a GPU."""
MAX_REQUESTS = 32
"""The most requests that one device has in flight to remote storage."""


@dataclass(frozen=True, slots=True)
class Storage:
    """What it takes to read or write a box of a tensor that is not in the devices' memory."""

    chunks: Shape
    """A box costs as much as all the chunks that it touches."""
    workspace: int
    """Bytes that are needed beside the box."""
    copies: int = 0
    """Further arrays of the box's size that are needed."""
    is_file: bool = True
    """Whether boxes are read from files. If not, code makes them, at a cost that is unknown unless `flops` gives it."""
    requests: int = 1
    """How many chunks of a box may be in flight at once. Each of them takes a workspace."""
    flops: float | None = None
    """The work for each element, if the device makes a box by itself and in its own memory."""

    @classmethod
    def chunked(cls, chunks: Shape, dtype: DType, requests: int = 1) -> "Storage":
        """Return the Storage of an array that is read and written in encoded chunks, as in Zarr."""
        # A chunk in flight is there three times: encoded, decoded, and perhaps in another order.
        return cls(chunks, 3 * math.prod(chunks) * dtype.itemsize, requests=requests)

    def crop(self, box: Box) -> "Storage":
        """Return the Storage of this box as a tensor of its own."""
        workspace = self.workspace
        if self.requests > 1:
            # Along a misaligned axis, a read may have twice the requests in flight that a plan counts.
            workspace *= 2 ** sum(map(is_misaligned, box, self.chunks))
        return replace(self, chunks=cropped_chunks(self.chunks, box), workspace=workspace)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of the expression graph, which stands for one tensor. Values compare by identity."""

    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        check_limit("axes in one tensor", len(self.shape))
        check_limit("elements along one axis", max(self.shape, default=0))
        check_limit("elements in one tensor", math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Source(Value):
    """An input. This base has no data, and stands for a symbol; `daskmap.io` has those that do."""

    name: str | None
    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)
    """Unnamed inputs are numbered in the order in which they were made."""

    origin: ClassVar[Origin] = Origin.SYMBOL
    can_crop: ClassVar[bool] = False
    """Whether a box of it can be read without the rest."""
    has_excerpts: ClassVar[bool] = False
    """Whether indexing crops it at once, as an `Excerpt`. The steps of saved plans depend on this."""

    @property
    def identity(self) -> Hashable:
        """A key that is equal for sources that are sure to hold the same elements."""
        return self

    @property
    def storage(self) -> Storage | None:
        """What it takes to read a box, if the workers read or make this source."""
        return None

    def __str__(self) -> str:
        return f"{self.name or 'an input'}, shape {self.shape}"

    def check(self) -> None:
        """Raise if the source can no longer be read. This is called before a run."""

    def snapshot(self) -> "Source":
        """Return a source of the same elements that later changes leave alone, as far as that is cheap."""
        return self

    def stamp(self) -> Hashable:
        """Return a value that stays equal only as long as the elements do."""
        return None

    @property
    def is_on_gpu(self) -> bool:
        """Whether its data is on a GPU. A program in this process runs there if any of its inputs is."""
        return False

    @property
    def client_bytes(self) -> int:
        """The bytes that it keeps alive in this process."""
        return 0

    def crop(self, box: Box) -> "Source":
        """Return a source for just this box, which is not empty. Only a source that `can_crop` has this."""
        raise NotImplementedError

    def read(self, box: Box) -> Array:
        """Return the elements in the box."""
        raise NotImplementedError

    def read_on_gpu(self, box: Box) -> Array:
        """Return the elements in the box as a CuPy array, for a source that the workers read or make.

        The host holds no more than the storage's workspace meanwhile.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class ClientSource(Source):
    """An object of this process that can be sliced like an array."""

    array: Any

    origin = Origin.CLIENT

    @property
    def identity(self) -> Hashable:
        return id(self.array)

    @property
    def client_bytes(self) -> int:
        return self.nbytes

    def read(self, box: Box) -> Array:
        return np.asarray(self.array[slices_of(box)], self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class OpResult(Value):
    """One of the tensors that an Op writes."""

    op: Op
    inputs: tuple[Value, ...]
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class PathAlternatives(Value):
    """An einsum that can be computed along several contraction paths, among which the mapper picks."""

    default: Value
    others: Callable[[], Sequence[Value]]
    key: Hashable
    """It is equal for einsums whose paths have the same structure."""
    operands: "tuple[View, ...]"
    """What every path starts from."""

    @cached_property
    def paths(self) -> tuple[Value, ...]:
        return (self.default, *self.others())

    def path(self, number: int) -> Value:
        """Return the result along one path. Path 0 is the default, and needs no search for the others."""
        return self.paths[number] if number else self.default

    @property
    def path_count(self) -> int:
        return len(self.paths)


@dataclass(frozen=True, slots=True)
class Algorithm:
    """One way to compute an operation, with what the mapper knows of it before it is built."""

    build: "Callable[[], Sequence[View]]"
    least_bytes: int = 0
    """About how much memory its largest task takes, when all that can be cut is cut."""
    most_devices: int = 1
    """How many devices all its steps can keep busy. If the machine has more, the next algorithm is tried too."""
    is_rival: bool = False
    """Whether it is tried wherever the one before it is, since only mapping both can tell which is faster."""
    is_estimated: bool = False
    """Whether the mapper judges it by an estimate of its steps, and maps no rival. So it does all the others."""


class Choice(ABC):
    """An operation on given operands that has several algorithms. `ops/algorithms.py` makes these."""

    recipe: Hashable
    """What it computes. Equal recipes give equal results for equal operands."""
    operands: "tuple[View, ...]"
    algorithms: tuple[Algorithm, ...]

    @property
    def is_estimated(self) -> bool:
        return self.algorithms[0].is_estimated

    @abstractmethod
    def advice(self, position: int) -> str:
        """Return what a user can do if this result is too large, or an empty string."""

    @abstractmethod
    def results(self, number: int) -> Sequence[Value]:
        """Return the results by one algorithm."""

    @abstractmethod
    def on(self, values: Sequence[Value]) -> "Choice":
        """Return the same operation, with these values in place of those of its operands."""


@dataclass(frozen=True, eq=False, repr=False)
class AlgorithmAlternatives(Value):
    """One result of an operation that has several algorithms, among which the mapper picks. Each is a *path* to it."""

    choice: Choice
    position: int

    @property
    def default(self) -> Value:
        return self.path(0)

    @property
    def key(self) -> Hashable:
        """It is equal for operations whose algorithms have the same structure, and so for all results of one."""
        return self.choice.recipe, tuple((view.shape, view.axes, view.dtype) for view in self.operands)

    @property
    def operands(self) -> "tuple[View, ...]":
        return self.choice.operands

    @property
    def path_count(self) -> int:
        return len(self.choice.algorithms)

    def path(self, number: int) -> Value:
        """Return the result by one algorithm."""
        return self.choice.results(number)[self.position]

    def on(self, values: Sequence[Value]) -> "AlgorithmAlternatives":
        """Return the same result, with these values in place of those of its operands."""
        if all(value is view.value for value, view in zip(values, self.operands, strict=True)):
            return self
        return replace(self, choice=self.choice.on(values))


Alternatives = PathAlternatives | AlgorithmAlternatives
"""A value that can be computed along several paths."""


@dataclass(frozen=True, eq=False, repr=False)
class Excerpt(Value):
    """A small slice of a source. It is read on its own, unless the program takes the source to be resident."""

    source: Source
    sliced: Value
    """The slice as it is cut from the whole source."""
    cropped: Value
    """The slice as it is cut from a source of just its bounding box."""


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A loop over a state of several tensors. The first three fields have an entry for each."""

    first: tuple[Value, ...]
    current: tuple[Source, ...]
    """The placeholders on which the body was traced."""
    following: tuple[Value, ...]
    """What the body makes of them."""
    trips: int
    """If there are tests, it is only the guess that a plan makes."""
    tests: tuple[Value, ...]
    """Whether there is a first trip, and whether another follows the present one."""
    sources: tuple[Source, ...]
    """The inputs that it depends on, apart from its own placeholders."""

    @classmethod
    def of(
        cls,
        first: Sequence[Value],
        current: Sequence[Source],
        following: Sequence[Value],
        trips: int,
        tests: Sequence[Value],
    ) -> "Loop":
        own = set(current)
        sources = tuple(source for source in sources_of([*first, *following, *tests]) if source not in own)
        return cls(tuple(first), tuple(current), tuple(following), trips, tuple(tests), sources)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """All the values that it is made of."""
        return *self.first, *self.following, *self.tests


@dataclass(frozen=True, eq=False, repr=False)
class LoopResult(Value):
    """One tensor of a loop's last state."""

    loop: Loop
    position: int


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """A value with its axes permuted, and axes of extent 1 added or dropped. That takes no Op."""

    value: Value
    axes: Axes
    """For each axis of the view, the value's axis; None for a new one."""

    @classmethod
    def of(cls, value: Value) -> "View":
        """Return the view that shows a value as it is."""
        return cls(value, tuple(range(len(value.shape))))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.value.shape[axis] for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def select(self, axes: Sequence[int | None]) -> "View":
        """Return a view with these of its axes, in this order. None adds an axis of extent 1."""
        return View(self.value, tuple(None if axis is None else self.axes[axis] for axis in axes))

    def value_indices(self, indices: Sequence[int | None]) -> Axes:
        """Given an index for each axis of the view, return the index along each axis of the value."""
        by_axis = dict(zip(self.axes, indices, strict=True))
        return tuple(by_axis.get(axis) for axis in range(len(self.value.shape)))

    def access(self, indices: Sequence[int | None]) -> Access:
        """Return the Access that reads the value with these indices along the view's axes."""
        return Access.along(self.value_indices(indices))


def results(op: Op, inputs: Sequence[Value]) -> list[View]:
    """Return a view of each tensor that the Op writes, given these inputs."""
    operands = tuple(inputs)
    return [
        View.of(OpResult(op.shape_of(write), write.dtype, op, operands, position))
        for position, write in enumerate(op.writes)
    ]


def result(op: Op, *inputs: Value) -> View:
    """Return a view of the one tensor that the Op writes, given these inputs."""
    (only,) = results(op, inputs)
    return only


def operands_of(value: Value) -> Sequence[Value]:
    """Return what a value is computed from, whichever path it takes. A source and an excerpt of one have nothing."""
    if isinstance(value, OpResult):
        return value.inputs
    if isinstance(value, Alternatives):
        return [view.value for view in value.operands]
    if isinstance(value, LoopResult):
        return value.loop.inputs
    return ()


def sources_of(roots: Sequence[Value]) -> list[Source]:
    """Return the inputs that these values depend on, each once."""
    seen = dict.fromkeys(roots)
    stack = list(roots)
    while stack:
        value = stack.pop()
        inputs: tuple[Value, ...]
        match value:
            case OpResult(inputs=inputs):
                pass
            case PathAlternatives(default=only) | Excerpt(source=only):
                inputs = (only,)
            case AlgorithmAlternatives(operands=operands):
                inputs = tuple(view.value for view in operands)
            case LoopResult(loop=loop):
                inputs = loop.sources
            case _:
                inputs = ()
        stack += [each for each in inputs if each not in seen]
        seen.update(dict.fromkeys(inputs))
    return [value for value in seen if isinstance(value, Source)]
