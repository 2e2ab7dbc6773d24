"""Lazy sparse tensors, which become Ops only when a reader says in which order it wants their entries.

A product asks its operand for that order with the summed axes last. So a whole chain of products takes one sort of the
input, and each of them sums neighbouring entries.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from daskmap.errors import check_limit
from daskmap.kernels.sparse.choice import Method
from daskmap.ops.elementwise import astype
from daskmap.ops.movement import reshape
from daskmap.ops.sparse.product import Factor, Summation, TableCache
from daskmap.program.box import Shape
from daskmap.program.expr import working_dtype
from daskmap.program.groups import Groups, Indices
from daskmap.program.op import DType
from daskmap.program.pattern import Order, Pattern
from daskmap.program.values import View

_SMALL, _SPARE = 1 << 22, 16


@dataclass(frozen=True, slots=True)
class Sorted:
    pattern: Pattern
    values: View
    """A dense block for each entry."""
    table_cache: TableCache | None = None

    def summed(self, label: str, groups: Groups, values: Factor) -> View:
        dtype = self.values.dtype
        return astype(Summation(label, self.pattern, working_dtype(dtype), self.table_cache)(groups, [values]), dtype)

    def picked(self, pattern: Pattern, picks: Indices | None) -> "Sorted":
        """Each device gathers all the values, since no box holds just those that it picks."""
        if picks is None:
            return replace(self, pattern=pattern)
        singly, _ = pattern.fibres(len(pattern.extents))
        return replace(self, pattern=pattern, values=self.summed("reorder", singly, Factor(self.values, picks)))


def is_compact(extents: Shape, block: Shape, elements: int) -> bool:
    """Whether a product is in effect dense: it has at most one sparse axis, and is not vast beside `elements`."""
    return len(extents) <= 1 and math.prod(extents + block) <= _SMALL + _SPARE * elements


class Entries(ABC):
    """Dense blocks at some places along sparse axes. A plain sparse tensor's blocks are single numbers."""

    def __init__(self, extents: Shape, block: Shape, dtype: DType, operand: "Entries | int") -> None:
        """`operand` is what it is made from, or else the count of its entries."""
        self.extents, self.block, self.dtype = extents, block, dtype
        self.most: int = operand if isinstance(operand, int) else operand.most
        """It has no more entries than this."""
        self.largest_factor: int = 0 if isinstance(operand, int) else operand.largest_factor
        self.depth: int = 0 if isinstance(operand, int) else operand.depth + 1
        check_limit("operations on one sparse tensor", self.depth, "Persist a result along the way.")
        check_limit("axes in one tensor", len(extents + block))

    @property
    def is_compact(self) -> bool:
        return is_compact(self.extents, self.block, self.most * math.prod(self.block) + self.largest_factor)

    @abstractmethod
    def sorted(self, order: Order) -> Sorted: ...

    def dense(self) -> View:
        """A block for every place, in row-major order."""
        own = self.sorted(tuple(range(len(self.extents))))
        return own.summed("todense", _filled(own.pattern, len(self.extents)), Factor(own.values))


def _filled(pattern: Pattern, depth: int) -> Groups:
    groups, heads = pattern.fibres(depth)
    return groups.filled(heads.positions(tuple(range(depth))), math.prod(heads.extents))


class StoredEntries(Entries):
    """Entries in one order, such as those that a run left on the workers."""

    def __init__(self, own: Sorted) -> None:
        super().__init__(own.pattern.extents, own.values.shape[1:], own.values.dtype, len(own.pattern))
        self._own = own

    def sorted(self, order: Order) -> Sorted:
        return self._own.picked(*self._own.pattern.transposed(order))


class Mapped(Entries):
    """A dense operation on the blocks, which would take a block of zeros to zeros."""

    def __init__(self, operand: Entries, function: Callable[[View], View], block: Shape, dtype: DType) -> None:
        super().__init__(operand.extents, block, dtype, operand)
        self._operand, self._function = operand, function

    def sorted(self, order: Order) -> Sorted:
        own = self._operand.sorted(order)
        return replace(own, values=self._function(own.values))


class Diagonal(Entries):
    """The entries that agree along two axes, without the later of those."""

    def __init__(self, operand: Entries, earlier: int, later: int) -> None:
        self._kept = [axis for axis in range(len(operand.extents)) if axis != later]
        super().__init__(tuple(operand.extents[axis] for axis in self._kept), operand.block, operand.dtype, operand)
        self._operand, self._axes = operand, (earlier, later)

    def sorted(self, order: Order) -> Sorted:
        others = [axis for axis in order if axis != self._axes[0]]
        whole = self._operand.sorted((*(self._kept[axis] for axis in others), *self._axes))
        own = whole.picked(*whole.pattern.diagonal)
        return StoredEntries(own).sorted(tuple(map([*others, self._axes[0]].index, order)))


class Gathered(NamedTuple):
    view: View
    """It has these axes of the sparse operand, and then the product's dense ones."""
    axes: Order


@dataclass(frozen=True, slots=True)
class EntriesRecipe:
    label: str
    kept: Order
    """The operand's sparse axes that are not summed."""
    factors: Sequence[Gathered]
    summed: Order
    """The dense axes of the terms that are summed too."""
    method: Method | None


class ProductEntries(Entries):
    """Its terms have the operand's dense axes first."""

    def __init__(self, operand: Entries, recipe: EntriesRecipe, block: Shape, dtype: DType) -> None:
        super().__init__(tuple(operand.extents[axis] for axis in recipe.kept), block, dtype, operand)
        self._operand, self._recipe = operand, recipe
        self.largest_factor = max([self.largest_factor, *(math.prod(each.view.shape) for each in recipe.factors)])

    def sorted(self, order: Order) -> Sorted:
        return self._made(order, is_dense=False)

    def dense(self) -> View:
        return self._made(tuple(range(len(self.extents))), is_dense=True).values

    def _made(self, order: Order, is_dense: bool) -> Sorted:
        recipe, rank = self._recipe, len(self._operand.block)
        wanted = tuple(dict.fromkeys([*(recipe.kept[axis] for axis in order), *range(len(self._operand.extents))]))
        given = self._operand.sorted(wanted)
        factors = [Factor(given.values.select([*range(1 + rank), *[None] * (len(self.block + recipe.summed) - rank)]))]
        for view, axes in recipe.factors:
            factors.append(Factor(view, given.pattern.positions(tuple(map(wanted.index, axes))), len(axes)))
        groups, heads = given.pattern.fibres(len(order))
        summation = Summation(recipe.label, given.pattern, working_dtype(self.dtype), given.table_cache, recipe.method)
        values = summation(_filled(given.pattern, len(order)) if is_dense else groups, factors, recipe.summed)
        return Sorted(heads, astype(values, self.dtype), given.table_cache)


@dataclass(frozen=True, slots=True)
class Sparse:
    """What a View is to a dense value."""

    entries: Entries
    axes: Order
    """For each axis, one of the entries' sparse axes or, counting on, of their dense ones."""

    @classmethod
    def of(cls, entries: Entries, sparse_axes: Order) -> "Sparse":
        """The entries' sparse axes are these axes of the tensor, and their dense ones the others, in order."""
        stored = list(dict.fromkeys([*sparse_axes, *range(len(entries.extents + entries.block))]))
        return cls(entries, tuple(map(stored.index, range(len(stored)))))

    @property
    def shape(self) -> Shape:
        return tuple((self.entries.extents + self.entries.block)[axis] for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.entries.dtype

    @property
    def sparse_axes(self) -> Order:
        return tuple(n for n, axis in enumerate(self.axes) if axis < len(self.entries.extents))

    def sorted(self) -> Sorted:
        """By its own order of axes, which the blocks have too."""
        count = len(self.entries.extents)
        own = self.entries.sorted(tuple(axis for axis in self.axes if axis < count))
        return replace(own, values=own.values.select([0, *(1 + axis - count for axis in self.axes if axis >= count)]))

    def dense(self) -> View:
        return reshape(self.entries.dense(), self.entries.extents + self.entries.block).select(self.axes)
