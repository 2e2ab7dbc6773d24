"""The one Op on sparse tensors: for each group of entries, the sum of products of rows that the entries pick."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmap.kernels.sparse.choice import Features, Method, chosen, forced
from daskmap.kernels.sparse.cuda import RUN
from daskmap.kernels.sparse.task import Reading, SparseProduct
from daskmap.ops.movement import with_leading_axis
from daskmap.program.access import Access
from daskmap.program.groups import Groups, Indices
from daskmap.program.op import Array, Combine, DType, Index, Op, Primitive, Role, Write
from daskmap.program.pattern import Order, Pattern
from daskmap.program.spans import Affine, ItemSpan
from daskmap.program.values import ClientSource, Value, View, result

WORTH_A_KERNEL = 1 << 20
"""Multiplications. Fewer go to SciPy, unless a method is named."""
_FLOPS = 1.5
"""Of GEMM, in the time of one byte of one row."""

TableCache = Callable[[Op, Sequence[Value]], Sequence[Value]]
"""Gives an Op's inputs, with resident tensors in place of its Tables."""


@dataclass(frozen=True, eq=False, repr=False)
class Table(ClientSource):
    """An array of daskmap's own, which never changes."""

    @classmethod
    def of(cls, array: Array, name: str) -> "Table":
        return cls(array.shape, array.dtype, name, array)


class Factor(NamedTuple):
    view: View
    """Its first axes are its rows. Then it has each dense axis of the result, with an extent of 1 if it lacks it."""
    positions: Indices | None = None
    """The row that each entry picks. Without them, it has one for each entry."""
    row_axes: int = 1


@dataclass(frozen=True, slots=True)
class Summation:
    label: str
    pattern: Pattern
    dtype: DType
    table_cache: TableCache | None
    method: Method | None = None

    def __call__(self, groups: Groups, factors: Sequence[Factor], summed: Order = ()) -> View:
        """It has a row for each group, and the factors' dense axes that are not `summed`."""
        if not groups.split:
            return self._step(self.label, groups, factors, summed)
        pieces, of_pieces = groups.split
        return self._step("sum of pieces", of_pieces, [Factor(self._step(self.label, pieces, factors, summed))], ())

    def _methods(self, groups: Groups, factors: Sequence[Factor], width: int) -> tuple[Method, Method]:
        if method := forced(self.method, self.dtype):
            return method, method
        rows = max((math.prod(f.view.shape[: f.row_axes]) for f in factors if f.positions is not None), default=0)
        features = Features.of(self.pattern, groups, rows, width * self.dtype.itemsize)
        # The trees know only tensor times matrix, where nothing has to be spelt out for the library.
        is_ttm = len(factors) == 2 and math.prod(factors[0].view.shape[1:]) == 1
        on_cpu, on_gpu = (chosen(features, gpu) for gpu in (False, True))
        on_cpu, on_gpu = (m if is_ttm or m is not Method.UNFOLDED else Method.HIERARCHICAL for m in (on_cpu, on_gpu))
        return Method.UNFOLDED if groups.entries * width * len(factors) < WORTH_A_KERNEL else on_cpu, on_gpu

    def _step(self, label: str, groups: Groups, factors: Sequence[Factor], summed: Order) -> View:
        block, size = np.broadcast_shapes(*(f.view.shape[f.row_axes :] for f in factors)), self.dtype.itemsize
        methods, (own, entries) = self._methods(groups, factors, width := math.prod(block)), groups.items
        each_entry = ItemSpan(0, own, entries) if len(groups) else Affine(0)
        indices = [Index("fibres", len(groups), items=own or None)]
        for n, extent in enumerate(block):
            role = Role.REDUCED if n in summed else Role.PARALLEL
            indices.append(Index(f"r{n + 1}" if block[1:] else "r", extent, role))

        inputs: list[tuple[Value, Access, int]] = [(Table.of(groups.ends, "ends"), Access.along([0]), 16)]
        if Method.COORDINATE in methods:
            inputs.append((Table.of(groups.rows, "rows"), Access((each_entry,)), -(-width * size // RUN)))
        readings = []
        for view, positions, row_axes in factors:
            dense = [n if extent != 1 else None for n, extent in enumerate(view.shape[row_axes:], 1)]
            if positions is None:
                view = with_leading_axis(view)
                access = Access((each_entry, *view.access([0, *dense]).spans[1:]))
            else:
                access = view.access([*range(len(indices), len(indices) + row_axes), *dense])
                rows = enumerate(view.shape[:row_axes], len(indices))
                indices += [Index(f"k{n}", extent, Role.WHOLE) for n, extent in rows]
            is_copied = view.dtype != self.dtype or len(view.value.shape) > 1
            inputs.append((view.value, access, size * is_copied))
            inputs += [] if positions is None else [(Table.of(positions, "coords"), Access((each_entry,)), 0)]
            readings.append(Reading(view.axes, None if positions is None else row_axes))

        values, reads, workspace = zip(*inputs, strict=True)
        work = groups.entries * (width * size + 32) * max(len(factors) - 1, 1)
        op = Op(
            label=label,
            indices=tuple(indices),
            reads=reads,
            writes=(Write((0, *(1 + n for n in range(len(block)) if n not in summed)), self.dtype),),
            kernel=SparseProduct(methods, tuple(readings), self.dtype, not groups.lengths.least, summed),
            combine=Combine("add") if summed else None,
            primitive=Primitive.SPARSE_PRODUCT,
            flops=_FLOPS * work / max(math.prod(index.extent for index in indices), 1),
            workspace=workspace,
        )
        return result(op, *(self.table_cache(op, values) if self.table_cache else values))
