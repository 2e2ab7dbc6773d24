"""An einsum with one sparse operand, as products that each sum over some of its axes, and dense steps on its blocks."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from daskmap.kernels.sparse.choice import Method
from daskmap.ops import contraction
from daskmap.ops.sparse.entries import Diagonal, EntriesRecipe, Gathered, Mapped, ProductEntries, Sparse
from daskmap.ops.subscripts import Network, join
from daskmap.program.access import axes_with
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType
from daskmap.program.values import View

Names = tuple[str, ...]
_ENTRY = "entries"


class _Dense(NamedTuple):
    view: View
    names: Names


def contract(network: Network, operands: Sequence[View | Sparse], dtype: DType, method: Method | None = None) -> Sparse:
    """An index of the result is sparse if it was in the operand."""
    ((sparse, own),) = (pair for pair in zip(operands, network.operands, strict=True) if isinstance(pair[0], Sparse))
    assert isinstance(sparse, Sparse)
    pending = []
    for number, (view, names) in enumerate(zip(operands, network.operands, strict=True)):
        if isinstance(view, View):
            others = (*network.operands[:number], *network.operands[number + 1 :], network.output)
            kept = tuple(name for name in dict.fromkeys(names) if name and any(name in each for each in others))
            if kept != names:
                view = contraction.contract(Network((names,), kept, network.extents), [view], working_dtype(dtype))
            pending.append(_Dense(view, kept))
    return _Chain(sparse, own, network, dtype, method).finished(pending)


class _Chain:
    def __init__(
        self, sparse: Sparse, names: Sequence[str | None], network: Network, dtype: DType, method: Method | None
    ) -> None:
        self._entries, self._output, self._dtype, self._method = sparse.entries, network.output, dtype, method
        # An axis that is broadcast from an extent of 1 is summed, under a name of its own.
        stored = [names[sparse.axes.index(axis)] or f"1.{axis}" for axis in range(len(names))]
        extents, block = self._entries.extents, self._entries.block
        self._extents = dict(zip(stored, extents + block, strict=True)) | dict(network.extents)
        self._sparse, self._dense = stored[: len(extents)], stored[len(extents) :]
        if repeated := [name for name in self._dense if stored.count(name) > 1]:
            raise ValueError(f"einsum: index {repeated[0]!r} takes a diagonal along a dense axis of a sparse operand")
        for later, name in reversed(list(enumerate(self._sparse))):
            if (earlier := self._sparse.index(name)) < later:
                self._entries = Diagonal(self._entries, earlier, later)
                del self._sparse[later]

    def finished(self, pending: list[_Dense]) -> Sparse:
        while group := self._next_group(pending):
            pending = [each for each in pending if not any(each is taken for taken in group)]
            self._multiply(group, pending)
        if not set(self._output).issuperset(self._sparse):
            self._multiply([], pending)
        kept = [name for name in self._output if name not in self._sparse]
        if pending or set(kept) != set(self._dense) or self._entries.dtype != self._dtype:
            self._on_blocks(pending, kept, self._dtype)
        return Sparse(self._entries, tuple(map([*self._sparse, *self._dense].index, self._output)))

    def _size(self, names: Collection[str]) -> int:
        return math.prod(self._extents[name] for name in names)

    def _next_group(self, pending: list[_Dense]) -> list[_Dense]:
        """The factor that widens the blocks least, and of those the one that sums most places into one. With it go all
        that widen them no further, which makes MTTKRP one pass."""
        sparse, factors = set(self._sparse), [each for each in pending if set(each.names) & set(self._sparse)]

        def rank(factor: _Dense) -> tuple[bool, int, int]:
            summed = set(factor.names) & sparse - set(self._output)
            return not summed, self._size(set(factor.names) - sparse - set(self._dense)), -self._size(summed)

        if not factors:
            return []
        known = {*sparse, *self._dense, *min(factors, key=rank).names}
        return [each for each in factors if known.issuperset(each.names)]

    def _multiply(self, group: list[_Dense], pending: list[_Dense]) -> None:
        needed = {*self._output, *(name for each in pending for name in each.names)}
        new = (name for each in group for name in each.names if name not in self._sparse)
        dense, kept = list(dict.fromkeys([*self._dense, *new])), [name for name in self._sparse if name in needed]
        factors = []
        for view, names in group:
            rows = [name for name in names if name in self._sparse]
            aligned = view.select(axes_with(rows + dense, names))
            factors.append(Gathered(aligned, tuple(map(self._sparse.index, rows))))
        terms = ",".join(map(join, [self._sparse + self._dense, *(each.names for each in group)]))
        summed, dense = tuple(n for n, x in enumerate(dense) if x not in needed), [x for x in dense if x in needed]
        label, axes = f"sparse {terms}->{join(kept + dense)}", tuple(map(self._sparse.index, kept))
        recipe, block = (
            EntriesRecipe(label, axes, factors, summed, self._method),
            tuple(map(self._extents.__getitem__, dense)),
        )
        self._entries = ProductEntries(self._entries, recipe, block, working_dtype(self._dtype))
        self._sparse, self._dense = kept, dense

    def _on_blocks(self, others: list[_Dense], kept: list[str], dtype: DType) -> None:
        function = partial(_contracted, tuple(self._dense), others, tuple(kept), dtype)
        self._entries = Mapped(self._entries, function, tuple(self._extents[name] for name in kept), dtype)
        self._dense = kept


def _contracted(names: Names, others: list[_Dense], kept: Names, dtype: DType, values: View) -> View:
    operands = [_Dense(values, (_ENTRY, *names)), *others]
    extents = {name: extent for view, own in operands for name, extent in zip(own, view.shape, strict=True)}
    network = Network(tuple(each.names for each in operands), (_ENTRY, *kept), tuple(extents.items()))
    return contraction.contract(network, [each.view for each in operands], dtype)
