"""`Op`, the one description of an operation that the mapper and the lowering work from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from string import ascii_lowercase
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.access import Access, Axes
from daskmap.program.box import Box, Shape
from daskmap.program.items import Items
from daskmap.program.slicing import Slicing

Array = Any
"""A NumPy or CuPy array."""
DType = np.dtype[Any]
OpKernel = Callable[..., Any]
"""`kernel(box, *tiles)` gives the tile that the Op writes for that box, or a tuple of tiles if it writes several.

A kernel is hashable and picklable, holds no data, and changes none of its arguments.
"""
MergeFunction = Callable[[tuple[Array, ...], tuple[Array, ...]], tuple[Array, ...]]
"""Merges two partial results, each with an array for each write, into one. It changes neither of them."""


class KernelAndArguments(NamedTuple):
    """An Op's kernel, with the scalars and the function that one run has for it."""

    kernel: OpKernel
    scalars: tuple[np.generic, ...]
    function: Callable[..., Any] | None

    def bind(self) -> OpKernel:
        """Return the kernel as a function of just a box and its tiles."""
        kernel = partial(self.kernel, scalars=self.scalars) if self.scalars else self.kernel
        return kernel if self.function is None else partial(kernel, function=self.function)


@runtime_checkable
class Divisible(Protocol):
    """A kernel that describes each item of its Op. A task is sent only the part for its own box."""

    def part(self, box: Box) -> OpKernel: ...


class Primitive(Enum):
    """What an Op computes. The parameters are the fields of its kernel, whose class is named here."""

    CONTRACTION = "contraction"
    """An einsum of one or two operands (`Contract`). A product's result is a new tile, along the first indices."""
    ELEMENTWISE = "elementwise"
    """A formula of each element (`Formula`)."""
    REDUCTION = "reduction"
    """A formula of each element, reduced along some indices (`Formula`)."""
    SLICE = "slice"
    TRANSPOSE = "transpose"
    RESHAPE = "reshape"
    ROLL = "roll"
    """These four only move elements, as their access says (`Move`)."""
    CONCATENATE = "concatenate"
    """Operands laid end to end (`Join`)."""
    GEMM_BATCH = "gemm batch"
    """Matrix products of unequal sizes (`Products`). Its scalars are alpha and beta."""
    STENCIL = "stencil"
    """Time steps of a stencil (`Round`)."""
    SPARSE_PRODUCT = "sparse product"
    """Sums of products of the rows that a sparse tensor's entries pick (`SparseProduct`)."""
    LINALG = "linalg"
    """A factorisation, or a step of one. Its kernel takes only the boxes that its roles allow, and joins no chain."""
    APPLY = "apply"
    """A user's function, on whole tensors (`Apply`)."""
    CHAIN = "chain"
    """Several inner steps, one block at a time (`RunChain`)."""
    LOAD = "load"
    """Lays out an input, and writes nothing."""
    COPY = "copy"
    """Gives a tensor another layout."""
    STORE = "store"
    """Writes a program's result to storage."""
    STATE = "state"
    LOOP = "loop"
    CARRY = "carry"
    REPEAT = "repeat"
    """These four mark a loop, as `loops.py` describes."""
    OTHER = "other"
    """Nothing is assumed of the kernel."""


class Role(Enum):
    """How an index may be cut among devices and rounds."""

    PARALLEL = "parallel"
    """Its parts give disjoint parts of the results."""
    REDUCED = "reduced"
    """Its parts give partial results, which the Op's `Combine` merges."""
    WHOLE = "whole"
    """It is never cut."""
    TRAILING = "trailing"
    """It is parallel, but is cut only where the index before it is cut into single elements."""
    TIME = "time"
    """It is an Op's last index, and is cut only into rounds. Each later round reads, in place of the first operand,
    what the one before it wrote. All rounds have one length, so the last may reach past the extent."""
    COPIES = "copies"
    """It is an Op's last index, and its kernel does not see it. Each of its parts does all of the Op's work."""


@dataclass(frozen=True, slots=True)
class Index:
    """One loop of an Op."""

    name: str
    extent: int
    role: Role = Role.PARALLEL
    grain: int = 1
    """It is cut only at multiples of this."""
    items: Items | None = None
    """If it has items, it is cut only between them. Only an Op's first index can have them."""

    @property
    def units(self) -> int:
        """The most parts into which it can be cut."""
        return len(self.items) if self.items else -(-self.extent // self.grain)

    def cut(self, position: Any, parts: Any) -> Any:
        """Return where a part starts, for integers or arrays. The cuts into any multiple of `parts` include these."""
        if self.items:
            return self.items.cut(position, parts)
        if self.role is Role.TIME:
            return position * -(-self.extent // parts)
        start = position * self.units // parts
        return start if self.grain == 1 else np.minimum(start * self.grain, self.extent)


@dataclass(frozen=True, slots=True)
class Write:
    """One result of an Op: the index along each of its axes, and its dtype."""

    axes: Axes
    dtype: DType


@dataclass(frozen=True, slots=True)
class Combine:
    """How the partial results of an Op's boxes merge, across rounds and across devices.

    They meet in a fixed order, but not in the order of the boxes. So a merge must be associative and commutative.
    """

    merge: str | MergeFunction
    """The name of a ufunc, which merges each write apart. Or a function, which merges all the writes together.

    A function is given matching pieces of the writes. These may be cut along parallel indices, and never along others.
    """
    dtypes: tuple[DType, ...] = ()
    """The dtypes of the partial results, if they are not those of the writes."""

    @property
    def ufunc(self) -> str | None:
        return self.merge if isinstance(self.merge, str) else None


@dataclass(frozen=True, slots=True)
class Op:
    """An operation: a nest of loops, what each box of those reads and writes, and the kernel that computes a box.

    Ops compare by what their plan depends on. Their kernels, scalars and functions take no part in that.
    """

    label: str
    """What tables and errors call it. Saved plans know a step by it, so a released label must not change."""
    indices: tuple[Index, ...]
    reads: tuple[Access, ...]
    writes: tuple[Write, ...]
    kernel: OpKernel = field(compare=False)
    combine: Combine | None = None
    """Without one, cutting an index that the result lacks makes copies of the result."""
    flops: float = 0.0
    """The work at each point of the index space, in flops of a float64 GEMM."""
    workspace: tuple[int, ...] = ()
    """Bytes that the kernel may need for each element of each tile that it reads, then of each that it writes."""
    primitive: Primitive = Primitive.OTHER
    scalars: tuple[np.generic, ...] = field(default=(), compare=False)
    """Numbers that can change without a new plan. If there are any, the kernel is given them as `scalars=`."""
    function: Callable[..., Any] | None = field(default=None, compare=False)
    """A function that may hold the user's data. If there is one, the kernel is given it as `function=`."""
    stores: bool = False
    """Whether each tile goes to storage as soon as it is made. One device must then make all of it."""
    is_half_precision: bool = False
    """Whether it multiplies float16 or bfloat16. Its flops then go at the speed that a device has for those."""
    addends: tuple[int, ...] = ()
    """The reads that it only adds to the rest of its result. A sum of such steps may take its terms in any order."""
    scaled_reads: tuple[int, ...] = ()
    """The reads that it only scales by numbers and adds, perhaps transposed. Their makers could add to its result."""
    bytes_per_flop: float = 0.0
    """What its kernel reads from memory again and again, as a reduction to tridiagonal form does."""
    counted_flops: float | None = None
    """The arithmetic operations at each point, whatever they cost. `flops` stands in if they are not known."""
    slicing: Slicing | None = None
    """A chain's blocks and their costs. Its `flops` and `workspace` leave out what depends on those."""
    calls: int = 1
    """Starting its kernel on a box costs as much as so many calls of a plain one. Chains then take larger blocks."""
    loss: str = field(default="", compare=False)
    """If its result has less symmetry than its operands, a sentence that says so, for a refusal.

    In it, "{reader}" stands for the step that reads the result.
    """

    def __post_init__(self) -> None:
        check_limit("indices in one operation", len(self.indices))
        if self.combine:
            self._check_merged_writes(self.combine)
        elif any(index.role is Role.REDUCED for index in self.indices):
            raise ValueError(f"{self.label}: a reduced index needs a Combine, to merge the results of its parts")

    def _check_merged_writes(self, combine: Combine) -> None:
        if combine.dtypes and len(combine.dtypes) != len(self.writes):
            raise ValueError(
                f"{self.label}: its Combine has {len(combine.dtypes)} dtypes for {len(self.writes)} writes"
            )
        cuttable = [n for n, index in enumerate(self.indices) if index.role is not Role.WHOLE]
        parallel = [n for n in cuttable if self.indices[n].role is not Role.REDUCED]
        orders = [[n for n in write.axes if n in cuttable] for write in self.writes]
        if any(sorted(order) != parallel for order in orders):
            raise ValueError(f"{self.label}: with a Combine, each write needs every parallel index, and no reduced one")
        if not combine.ufunc and any(order != orders[0] for order in orders):
            raise ValueError(f"{self.label}: writes that merge together need their parallel indices in one order")

    @property
    def extents(self) -> Shape:
        return tuple(index.extent for index in self.indices)

    @property
    def has_costly_calls(self) -> bool:
        """Whether its kernel, or an inner one of a chain, is costly to start.

        Chains then take blocks too large for the cache, and what they save is the first touch of whole results. So the
        cost model counts that touch, for results and for blocks.
        """
        return self.slicing.has_costly_calls if self.slicing else self.calls > 1

    @property
    def points(self) -> int:
        """The size of its index space."""
        return math.prod(self.extents)

    @property
    def total_flops(self) -> float:
        return self.flops * self.points

    @property
    def total_counted_flops(self) -> float:
        return self.total_flops if self.counted_flops is None else self.counted_flops * self.points

    @property
    def accesses(self) -> tuple[Access, ...]:
        """The accesses of its reads, and then those of its writes."""
        return *self.reads, *(Access.along(write.axes) for write in self.writes)

    @property
    def items(self) -> Items | None:
        """The items of its first index, if that has any."""
        return self.indices[0].items if self.indices else None

    @property
    def time(self) -> int | None:
        """The number of its index of time, if it has one."""
        return len(self.indices) - 1 if self.indices and self.indices[-1].role is Role.TIME else None

    @property
    def is_replicated(self) -> bool:
        """Whether each device that takes part does all of it."""
        return bool(self.indices) and self.indices[-1].role is Role.COPIES

    @property
    def loop_order(self) -> list[int]:
        """How a device nests its rounds, outermost first. A partial result is finished before the next starts."""
        return sorted(range(len(self.indices)), key=lambda index: self.indices[index].role is Role.REDUCED)

    @property
    def partial_dtypes(self) -> tuple[DType, ...]:
        """For each write, the dtype that it has until it is merged."""
        if self.combine and self.combine.dtypes:
            return self.combine.dtypes
        return tuple(write.dtype for write in self.writes)

    def most_parts(self, number: int) -> int:
        """Return among how many devices an index can be cut."""
        index = self.indices[number]
        if index.role in (Role.WHOLE, Role.TIME):
            return 1
        if self.stores and number not in self.writes[0].axes:
            return 1
        return max(index.units, 1)

    def shape_of(self, write: Write) -> Shape:
        """Return the shape of the tensor that one of its writes makes."""
        return tuple(1 if index is None else self.indices[index].extent for index in write.axes)

    @property
    def has_kernel(self) -> bool:
        """Whether its kernel does anything. That of a `structure` does not."""
        return self.kernel is not _identity

    def structure(self) -> "Op":
        """Return an equal Op without its kernel, scalars and function."""
        return replace(self, kernel=_identity, scalars=(), function=None)


def index_names(count: int, letters: str = ascii_lowercase[8:]) -> tuple[str, ...]:
    """Return names for indices: the letters, and then the first letter with a number. Saved plans have these names."""
    return tuple(letters[n] if n < len(letters) else f"{letters[0]}{n}" for n in range(count))


def make_indices(
    extents: Sequence[int], roles: Sequence[Role] | None = None, items: Items | None = None
) -> tuple[Index, ...]:
    """Return indices named i, j, k, ..., all parallel unless `roles` says otherwise. The first has the `items`."""
    names = index_names(len(extents))
    return tuple(
        Index(names[n], extent, roles[n] if roles else Role.PARALLEL, items=None if n else items)
        for n, extent in enumerate(extents)
    )


def _identity(box: Box, tile: Array) -> Array:
    return tile


def load_op(shape: Shape, items: Items | None) -> Op:
    """Return an Op that writes nothing. Its mapping only lays out the input that it reads."""
    read = Access.along(range(len(shape)))
    return Op("load", make_indices(shape, items=items), (read,), (), _identity, primitive=Primitive.LOAD)


def copy_op(extents: Shape, axes: Axes, dtype: DType, items: Items | None = None) -> Op:
    """Return an Op that writes what it reads, and so gives a tensor the layout of its own mapping."""
    indices = make_indices(extents, items=items)
    read = Access.along(axes)
    return Op("copy", indices, (read,), (Write(axes, dtype),), _identity, primitive=Primitive.COPY)


def store_op(shape: Shape, dtype: DType) -> Op:
    """Return the last Op of a program whose result goes to storage."""
    copy = copy_op(shape, tuple(range(len(shape))), dtype)
    return replace(copy, label="store", primitive=Primitive.STORE, stores=True)
