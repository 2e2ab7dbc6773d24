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

_ALWAYS_COMPACT = 1 << 22
_MAX_GROWTH = 16
"""A compact product has at most `_ALWAYS_COMPACT` elements, plus this many for each element of its operands."""


@dataclass(frozen=True, slots=True)
class SortedEntries:
    """A sparse tensor whose entries are in a settled order, so that their values are a dense tensor."""

    pattern: Pattern
    values: View
    """A dense block for each entry."""
    table_cache: TableCache | None = None

    def sum_groups(self, label: str, groups: Groups, values: Factor) -> View:
        """Return the sum of the values in each group of entries."""
        dtype = self.values.dtype
        summation = Summation(label, self.pattern, working_dtype(dtype), self.table_cache)
        return astype(summation(groups, [values]), dtype)

    def take(self, pattern: Pattern, picks: Indices | None) -> "SortedEntries":
        """Return the entries at the positions `picks`, or all of them, under a new pattern.

        Each device gathers all the values, since no box holds just those that it picks.
        """
        if picks is None:
            return replace(self, pattern=pattern)
        single_entries, _ = pattern.fibres(len(pattern.extents))
        values = self.sum_groups("reorder", single_entries, Factor(self.values, picks))
        return replace(self, pattern=pattern, values=values)


def is_compact(extents: Shape, block: Shape, elements: int) -> bool:
    """Return whether a product is in effect dense: it has at most one sparse axis, and is not far over `elements`."""
    limit = _ALWAYS_COMPACT + _MAX_GROWTH * elements
    return len(extents) <= 1 and math.prod(extents + block) <= limit


class Entries(ABC):
    """Dense blocks at some places along sparse axes. A plain sparse tensor's blocks are single numbers."""

    def __init__(self, extents: Shape, block: Shape, dtype: DType, operand: "Entries | int") -> None:
        """`operand` is the Entries that these are computed from. For an input, it is the number of entries instead."""
        self.extents = extents
        """The extents of the sparse axes."""
        self.block = block
        self.dtype = dtype
        self.max_entries: int = operand if isinstance(operand, int) else operand.max_entries
        """It has no more entries than this."""
        self.largest_factor: int = 0 if isinstance(operand, int) else operand.largest_factor
        """The elements in the largest dense operand of the products that led to it."""
        self.depth: int = 0 if isinstance(operand, int) else operand.depth + 1
        """How many lazy operations led to it."""
        check_limit("operations on one sparse tensor", self.depth, "Persist a result along the way.")
        check_limit("axes in one tensor", len(extents + block))

    @property
    def is_compact(self) -> bool:
        """Whether it would take little more memory as a dense tensor than its operands do."""
        elements = self.max_entries * math.prod(self.block) + self.largest_factor
        return is_compact(self.extents, self.block, elements)

    @abstractmethod
    def sort(self, order: Order) -> SortedEntries:
        """Return the entries with their sparse axes in this order, sorted by those."""

    def to_dense(self) -> View:
        """Return a block for every place, in row-major order."""
        rank = len(self.extents)
        entries = self.sort(tuple(range(rank)))
        groups = _group_for_each_place(entries.pattern, rank)
        return entries.sum_groups("todense", groups, Factor(entries.values))


def _group_for_each_place(pattern: Pattern, depth: int) -> Groups:
    """Group the entries by their first `depth` coordinates, with an empty group for each place that has none."""
    groups, heads = pattern.fibres(depth)
    return groups.with_empty_groups(heads.positions(tuple(range(depth))), math.prod(heads.extents))


class StoredEntries(Entries):
    """Entries in one order, such as those that a run left on the workers."""

    def __init__(self, stored: SortedEntries) -> None:
        block = stored.values.shape[1:]
        super().__init__(stored.pattern.extents, block, stored.values.dtype, len(stored.pattern))
        self._stored = stored

    def sort(self, order: Order) -> SortedEntries:
        return self._stored.take(*self._stored.pattern.transpose(order))


class MappedEntries(Entries):
    """A dense operation on the blocks, which would take a block of zeros to zeros."""

    def __init__(self, operand: Entries, function: Callable[[View], View], block: Shape, dtype: DType) -> None:
        super().__init__(operand.extents, block, dtype, operand)
        self._operand = operand
        self._function = function

    def sort(self, order: Order) -> SortedEntries:
        entries = self._operand.sort(order)
        return replace(entries, values=self._function(entries.values))


class Diagonal(Entries):
    """The entries that agree along two axes, without the later of those."""

    def __init__(self, operand: Entries, earlier: int, later: int) -> None:
        self._kept = [axis for axis in range(len(operand.extents)) if axis != later]
        extents = tuple(operand.extents[axis] for axis in self._kept)
        super().__init__(extents, operand.block, operand.dtype, operand)
        self._operand = operand
        self._earlier = earlier
        self._later = later

    def sort(self, order: Order) -> SortedEntries:
        others = [axis for axis in order if axis != self._earlier]
        operand_order = (*(self._kept[axis] for axis in others), self._earlier, self._later)
        whole = self._operand.sort(operand_order)
        diagonal = whole.take(*whole.pattern.diagonal)
        diagonal_order = [*others, self._earlier]
        return StoredEntries(diagonal).sort(tuple(map(diagonal_order.index, order)))


class Gathered(NamedTuple):
    """A dense operand of a product, of which each entry picks one row by its coordinates."""

    view: View
    """Its first axes match the sparse operand's `axes`. The others are the product's dense axes."""
    axes: Order


@dataclass(frozen=True, slots=True)
class EntriesRecipe:
    """What one product multiplies its sparse operand by, and which axes it sums."""

    label: str
    kept: Order
    """The operand's sparse axes that are not summed."""
    factors: Sequence[Gathered]
    summed: Order
    """The dense axes of the terms that are summed too."""
    method: Method | None


class ProductEntries(Entries):
    """A sparse operand times dense ones, summed over some axes. In its terms, the operand's dense axes come first."""

    def __init__(self, operand: Entries, recipe: EntriesRecipe, block: Shape, dtype: DType) -> None:
        extents = tuple(operand.extents[axis] for axis in recipe.kept)
        super().__init__(extents, block, dtype, operand)
        self._operand = operand
        self._recipe = recipe
        for factor in recipe.factors:
            self.largest_factor = max(self.largest_factor, math.prod(factor.view.shape))

    def sort(self, order: Order) -> SortedEntries:
        return self._multiply(order, is_dense=False)

    def to_dense(self) -> View:
        return self._multiply(tuple(range(len(self.extents))), is_dense=True).values

    def _multiply(self, order: Order, is_dense: bool) -> SortedEntries:
        """Build the product's Ops. If it `is_dense`, the values have a block for every place, and not only entries."""
        recipe = self._recipe
        kept = [recipe.kept[axis] for axis in order]
        summed_last = tuple(dict.fromkeys([*kept, *range(len(self._operand.extents))]))
        operand = self._operand.sort(summed_last)
        pattern = operand.pattern

        block_rank = len(self._operand.block)
        new_axes = [None] * (len(self.block) + len(recipe.summed) - block_rank)
        factors = [Factor(operand.values.select([*range(1 + block_rank), *new_axes]))]
        for view, axes in recipe.factors:
            positions = pattern.positions(tuple(map(summed_last.index, axes)))
            factors.append(Factor(view, positions, row_axes=len(axes)))

        groups, heads = pattern.fibres(len(order))
        if is_dense:
            groups = _group_for_each_place(pattern, len(order))
        summation = Summation(recipe.label, pattern, working_dtype(self.dtype), operand.table_cache, recipe.method)
        values = summation(groups, factors, recipe.summed)
        return SortedEntries(heads, astype(values, self.dtype), operand.table_cache)


@dataclass(frozen=True, slots=True)
class Sparse:
    """Entries with their axes permuted. It is to a sparse tensor what a View is to a dense one."""

    entries: Entries
    axes: Order
    """For each axis, the axis of the entries. Their sparse axes are numbered first, and then their dense ones."""

    @classmethod
    def of(cls, entries: Entries, sparse_axes: Order) -> "Sparse":
        """Return the tensor that has the entries' sparse axes at `sparse_axes`, and their dense ones elsewhere."""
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

    def sort(self) -> SortedEntries:
        """Return the entries, with both their sparse axes and those of their blocks in this tensor's order."""
        sparse_rank = len(self.entries.extents)
        entries = self.entries.sort(tuple(axis for axis in self.axes if axis < sparse_rank))
        block_axes = [1 + axis - sparse_rank for axis in self.axes if axis >= sparse_rank]
        return replace(entries, values=entries.values.select([0, *block_axes]))

    def to_dense(self) -> View:
        """Return the tensor as a dense one."""
        shape = self.entries.extents + self.entries.block
        return reshape(self.entries.to_dense(), shape).select(self.axes)
