"""The one Op on sparse tensors: for each group of entries, the sum of products of rows that the entries pick.

Each device needs all rows of a factor, for its part of the columns, and these are sent to each node only once. A plan
lists the index arrays of the pattern as the inputs `ends`, `rows` and `coords`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmap.kernels.sparse.choice import Features, Method, choose_method, forced_method
from daskmap.kernels.sparse.cuda import RUN_LENGTH
from daskmap.kernels.sparse.task import OperandRows, SparseProduct
from daskmap.ops.movement import with_leading_axis
from daskmap.program.access import Access
from daskmap.program.groups import Groups, Indices
from daskmap.program.op import Array, Combine, DType, Index, Op, Primitive, Role, Write
from daskmap.program.pattern import Order, Pattern
from daskmap.program.spans import Affine, ItemSpan
from daskmap.program.values import ClientSource, Value, View, result

MIN_GENERATED_SIZE = 1 << 20
"""On a CPU, a product of fewer multiplications than this goes to SciPy, unless a method is named."""
_FLOPS_PER_BYTE = 1.5
"""One byte of one row takes as long as this many flops of GEMM."""
_ENTRY_OVERHEAD_BYTES = 32
"""Picking a row costs as much as this many more bytes in it."""
_WORKSPACE_PER_GROUP = 16
"""The bytes that the kernel may need for each group."""

TableCache = Callable[[Op, Sequence[Value]], Sequence[Value]]
"""Gives an Op's inputs, with resident tensors in place of its Tables."""


@dataclass(frozen=True, eq=False, repr=False)
class Table(ClientSource):
    """An array of indices that daskmap made from a pattern. Unlike a user's array, it never changes."""

    @classmethod
    def of(cls, array: Array, name: str) -> "Table":
        return cls(array.shape, array.dtype, name, array)


class Factor(NamedTuple):
    """A dense tensor that gives one row to the term of each entry."""

    view: View
    """Its first axes are its rows. Then it has each dense axis of the result, with an extent of 1 if it lacks it."""
    positions: Indices | None = None
    """The row that each entry picks. If this is None, the view has a row for each entry."""
    row_axes: int = 1


class _Input(NamedTuple):
    """One tensor that the Op reads, with the bytes of workspace for each of its elements."""

    value: Value
    access: Access
    workspace: int


@dataclass(frozen=True, slots=True)
class Summation:
    """Builds the Ops that sum, over each group of a pattern's entries, the products of the factors' rows."""

    label: str
    pattern: Pattern
    dtype: DType
    table_cache: TableCache | None
    method: Method | None = None

    def __call__(self, groups: Groups, factors: Sequence[Factor], summed: Order = ()) -> View:
        """Return a tensor with a row for each group, and with the factors' dense axes that are not `summed`."""
        if not groups.split:
            return self._step(self.label, groups, factors, summed)
        pieces, groups_of_pieces = groups.split
        partial_sums = self._step(self.label, pieces, factors, summed)
        return self._step("sum of pieces", groups_of_pieces, [Factor(partial_sums)], ())

    def _choose_methods(self, groups: Groups, factors: Sequence[Factor], width: int) -> tuple[Method, Method]:
        """Return the method for a CPU and the one for a GPU, for rows of `width` elements."""
        if method := forced_method(self.method, self.dtype):
            return method, method
        gathered = (factor for factor in factors if factor.positions is not None)
        rows = max((math.prod(each.view.shape[: each.row_axes]) for each in gathered), default=0)
        features = Features.of(self.pattern, groups, rows, width * self.dtype.itemsize)
        # The trees know only tensor times matrix, where nothing has to be spelt out for the library.
        is_ttm = len(factors) == 2 and math.prod(factors[0].view.shape[1:]) == 1

        def choose(gpu: bool) -> Method:
            method = choose_method(features, gpu)
            return Method.HIERARCHICAL if method is Method.UNFOLDED and not is_ttm else method

        is_small = groups.entries * width * len(factors) < MIN_GENERATED_SIZE
        on_cpu = Method.UNFOLDED if is_small else choose(gpu=False)
        return on_cpu, choose(gpu=True)

    def _step(self, label: str, groups: Groups, factors: Sequence[Factor], summed: Order) -> View:
        """Return the result of one Op. Its indices are the groups, the dense axes, and the rows that entries pick."""
        block = np.broadcast_shapes(*(each.view.shape[each.row_axes :] for each in factors))
        width = math.prod(block)
        row_bytes = width * self.dtype.itemsize
        methods = self._choose_methods(groups, factors, width)
        group_items, entry_items = groups.items
        each_entry = ItemSpan(0, group_items, entry_items) if len(groups) else Affine(0)
        indices = [Index("fibres", len(groups), items=group_items or None)]
        for axis, extent in enumerate(block):
            role = Role.REDUCED if axis in summed else Role.PARALLEL
            indices.append(Index(f"r{axis + 1}" if len(block) > 1 else "r", extent, role))

        inputs = [_Input(Table.of(groups.ends, "ends"), Access.along([0]), _WORKSPACE_PER_GROUP)]
        if Method.COORDINATE in methods:
            group_of_entry = Table.of(groups.rows, "rows")
            inputs.append(_Input(group_of_entry, Access((each_entry,)), -(-row_bytes // RUN_LENGTH)))
        readings = []
        for view, positions, row_axes in factors:
            dense = [n if extent != 1 else None for n, extent in enumerate(view.shape[row_axes:], 1)]
            if positions is None:
                view = with_leading_axis(view)
                access = Access((each_entry, *view.access([0, *dense]).spans[1:]))
                inputs.append(self._factor_input(view, access))
                readings.append(OperandRows(view.axes, None))
            else:
                access = view.access([*range(len(indices), len(indices) + row_axes), *dense])
                for extent in view.shape[:row_axes]:
                    indices.append(Index(f"k{len(indices)}", extent, Role.WHOLE))
                inputs.append(self._factor_input(view, access))
                inputs.append(_Input(Table.of(positions, "coords"), Access((each_entry,)), 0))
                readings.append(OperandRows(view.axes, row_axes))

        values, reads, workspace = zip(*inputs, strict=True)
        kept = (1 + axis for axis in range(len(block)) if axis not in summed)
        has_empty_groups = not groups.lengths.least
        work = groups.entries * (row_bytes + _ENTRY_OVERHEAD_BYTES) * max(len(factors) - 1, 1)
        points = math.prod(index.extent for index in indices)
        op = Op(
            label=label,
            indices=tuple(indices),
            reads=reads,
            writes=(Write((0, *kept), self.dtype),),
            kernel=SparseProduct(methods, tuple(readings), self.dtype, has_empty_groups, summed),
            combine=Combine("add") if summed else None,
            primitive=Primitive.SPARSE_PRODUCT,
            flops=_FLOPS_PER_BYTE * work / max(points, 1),
            counted_flops=len(factors) * groups.entries * row_bytes / self.dtype.itemsize / max(points, 1),
            workspace=workspace,
        )
        return result(op, *(self.table_cache(op, values) if self.table_cache else values))

    def _factor_input(self, view: View, access: Access) -> _Input:
        is_copied = view.dtype != self.dtype or len(view.value.shape) > 1
        return _Input(view.value, access, self.dtype.itemsize if is_copied else 0)
