"""The one abstraction: every operation is an `Op`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from string import ascii_lowercase
from typing import Any, Protocol, runtime_checkable

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.access import Access, Axes
from daskmap.program.box import Box, Shape
from daskmap.program.items import Items

Array = Any
"""A NumPy or CuPy array."""
DType = np.dtype[Any]
Kernel = Callable[..., Any]
"""`kernel(box, *tiles)` gives the tile that the Op writes for that box, or a tuple if it writes several.

A kernel is hashable and picklable, and changes none of its arguments.
"""


@runtime_checkable
class Divisible(Protocol):
    """A kernel that describes each item of its Op. A task is sent only the part for its own box."""

    def part(self, box: Box) -> Kernel: ...


class Role(Enum):
    PARALLEL = "parallel"
    REDUCED = "reduced"
    WHOLE = "whole"
    TRAILING = "trailing"
    """Parallel, but cut only where the index before it is cut into single elements."""
    TIME = "time"
    """An Op's last index, cut only into rounds. Each later round reads, in place of the first operand, what the one
    before it wrote. All have one length, so the last may reach past the extent."""


class Kind(Enum):
    """What the lowering may assume of a kernel."""

    PRODUCT = "product"
    """Its result is a new tile, whose axes are the first indices."""
    FORMULA = "formula"
    """It takes `spent=`, the number of a tile that it may overwrite."""
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Index:
    name: str
    extent: int
    role: Role = Role.PARALLEL
    grain: int = 1
    """It is cut only at multiples of this."""
    items: Items | None = None
    """Or else between these. Only an Op's first index can have them."""

    @property
    def units(self) -> int:
        return len(self.items) if self.items else -(-self.extent // self.grain)

    def cut(self, position: Any, parts: Any) -> Any:
        """Where a part starts, for integers or arrays of them. Cuts into any multiple of `parts` include these."""
        if self.items:
            return self.items.cut(position, parts)
        if self.role is Role.TIME:
            return position * -(-self.extent // parts)
        start = position * self.units // parts
        return start if self.grain == 1 else np.minimum(start * self.grain, self.extent)


@dataclass(frozen=True, slots=True)
class Write:
    axes: Axes
    dtype: DType


@dataclass(frozen=True, slots=True)
class Combine:
    """How partial results merge: by the ufunc of this name, in this dtype."""

    ufunc: str
    dtype: DType


@dataclass(frozen=True, slots=True)
class Op:
    """Ops compare by structure alone. Their kernels, which hold the values of scalars, take no part."""

    label: str
    indices: tuple[Index, ...]
    reads: tuple[Access, ...]
    writes: tuple[Write, ...]
    kernel: Kernel = field(compare=False)
    combine: Combine | None = None
    """Without one, cutting an index that the result lacks makes copies of the result."""
    flops: float = 0.0
    """For each point of the index space, in units of a float64 GEMM's."""
    workspace: tuple[int, ...] = ()
    """Bytes that the kernel may need for each element of each tile that it reads, then of each that it writes."""
    stores: bool = False
    """Whether each tile goes to storage as soon as it is made. One device must then make all of it."""
    kind: Kind = Kind.OTHER
    is_half_precision: bool = False
    """Whether it multiplies float16 or bfloat16. Its flops then go at the speed that a device has for those."""

    def __post_init__(self) -> None:
        check_limit("indices in one operation", len(self.indices))

    @property
    def extents(self) -> Shape:
        return tuple(index.extent for index in self.indices)

    @property
    def points(self) -> int:
        return math.prod(self.extents)

    @property
    def total_flops(self) -> float:
        return self.flops * self.points

    @property
    def accesses(self) -> tuple[Access, ...]:
        """Of its reads, and then of its writes."""
        return *self.reads, *(Access.along(write.axes) for write in self.writes)

    @property
    def items(self) -> Items | None:
        return self.indices[0].items if self.indices else None

    @property
    def time(self) -> int | None:
        return len(self.indices) - 1 if self.indices and self.indices[-1].role is Role.TIME else None

    @property
    def loop_order(self) -> list[int]:
        """How a device nests its rounds, outermost first. A partial result is finished before the next starts."""
        return sorted(range(len(self.indices)), key=lambda index: self.indices[index].role is Role.REDUCED)

    def most_parts(self, number: int) -> int:
        """Among how many devices an index can be cut."""
        index = self.indices[number]
        is_kept_together = index.role in (Role.WHOLE, Role.TIME) or (self.stores and number not in self.writes[0].axes)
        return 1 if is_kept_together else max(index.units, 1)

    def shape_of(self, write: Write) -> Shape:
        return tuple(1 if index is None else self.indices[index].extent for index in write.axes)

    def partial_dtype(self, write: Write) -> DType:
        """Of what a kernel gives, before it is merged."""
        return (self.combine or write).dtype

    def structure(self) -> "Op":
        return replace(self, kernel=_identity)


def index_names(count: int, letters: str = ascii_lowercase[8:]) -> tuple[str, ...]:
    """Past the letters, the first takes a number. Stored plans have these names in their labels."""
    return tuple(letters[n] if n < len(letters) else f"{letters[0]}{n}" for n in range(count))


def lettered(
    extents: Sequence[int], roles: Sequence[Role] | None = None, items: Items | None = None
) -> tuple[Index, ...]:
    """Indices named i, j, k, ..., parallel unless `roles` says otherwise. The first has the `items`."""
    return tuple(
        Index(name, extent, roles[n] if roles else Role.PARALLEL, 1, None if n else items)
        for n, (name, extent) in enumerate(zip(index_names(len(extents)), extents, strict=True))
    )


def _identity(box: Box, tile: Array) -> Array:
    return tile


def load_op(shape: Shape, items: Items | None) -> Op:
    """An Op that writes nothing. Its Mapping only lays out the input that it reads."""
    return Op("load", lettered(shape, items=items), (Access.along(range(len(shape))),), (), _identity)


def store_op(shape: Shape, dtype: DType) -> Op:
    """The last step of a program whose result goes to storage."""
    return replace(copy_op(shape, tuple(range(len(shape))), dtype), label="store", stores=True)


def copy_op(extents: Shape, axes: Axes, dtype: DType, items: Items | None = None) -> Op:
    """An Op that writes what it reads, and so gives a tensor the layout of its own Mapping."""
    return Op("copy", lettered(extents, items=items), (Access.along(axes),), (Write(axes, dtype),), _identity)
