"""An einsum with one sparse operand, as products that each sum over some of its axes, and dense steps on its blocks."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from daskmap.kernels.sparse.choice import Method
from daskmap.ops import contraction
from daskmap.ops.sparse.entries import Diagonal, EntriesRecipe, Gathered, MappedEntries, ProductEntries, Sparse
from daskmap.ops.subscripts import Network, join
from daskmap.program.access import axes_with
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType
from daskmap.program.values import View

Names = tuple[str, ...]
_ENTRY = "entries"
"""The name of the index that runs over the entries, in a dense step on their blocks."""


class _Dense(NamedTuple):
    """A dense operand, with the name of the index along each axis."""

    view: View
    names: Names


def contract(network: Network, operands: Sequence[View | Sparse], dtype: DType, method: Method | None = None) -> Sparse:
    """Contract one sparse operand with dense ones. An index of the result is sparse if it was in that operand."""
    (position,) = (number for number, each in enumerate(operands) if isinstance(each, Sparse))
    sparse = operands[position]
    assert isinstance(sparse, Sparse)
    pending = []
    for number, operand in enumerate(operands):
        if isinstance(operand, View):
            pending.append(_simplify(network, number, operand, dtype))
    return _Chain(sparse, network.operands[position], network, dtype, method).contract(pending)


def _simplify(network: Network, number: int, view: View, dtype: DType) -> _Dense:
    """Take a dense operand's diagonals, and sum over the indices that no other operand has, nor the output."""
    names = network.operands[number]
    others = (*network.operands[:number], *network.operands[number + 1 :], network.output)
    shared = {name for term in others for name in term}
    kept = tuple(name for name in dict.fromkeys(names) if name and name in shared)
    if kept != names:
        alone = Network((names,), kept, network.extents)
        view = contraction.contract(alone, [view], working_dtype(dtype))
    return _Dense(view, kept)


class _Chain:
    """A sparse operand, as it is multiplied by one group of dense operands after another."""

    def __init__(
        self, sparse: Sparse, names: Sequence[str | None], network: Network, dtype: DType, method: Method | None
    ) -> None:
        self._entries = sparse.entries
        self._output = network.output
        self._dtype = dtype
        self._method = method
        # An axis that is broadcast from an extent of 1 is summed, under a name of its own.
        stored = [names[sparse.axes.index(axis)] or f"1.{axis}" for axis in range(len(names))]
        shape = self._entries.extents + self._entries.block
        self._extents = dict(zip(stored, shape, strict=True)) | dict(network.extents)
        sparse_rank = len(self._entries.extents)
        self._sparse = stored[:sparse_rank]
        """The indices along the entries' sparse axes."""
        self._dense = stored[sparse_rank:]
        """The indices along the axes of their blocks."""
        if repeated := [name for name in self._dense if stored.count(name) > 1]:
            raise ValueError(f"einsum: index {repeated[0]!r} takes a diagonal along a dense axis of a sparse operand")
        for later, name in reversed(list(enumerate(self._sparse))):
            if (earlier := self._sparse.index(name)) < later:
                self._entries = Diagonal(self._entries, earlier, later)
                del self._sparse[later]

    def contract(self, pending: list[_Dense]) -> Sparse:
        """Multiply by all these operands, and sum the indices that the output lacks."""
        while group := self._next_group(pending):
            pending = [each for each in pending if not any(each is taken for taken in group)]
            self._multiply(group, pending)
        if not set(self._output).issuperset(self._sparse):
            self._multiply([], pending)
        kept = [name for name in self._output if name not in self._sparse]
        if pending or set(kept) != set(self._dense) or self._entries.dtype != self._dtype:
            self._contract_blocks(pending, kept)
        stored = self._sparse + self._dense
        return Sparse(self._entries, tuple(map(stored.index, self._output)))

    def _size(self, names: Collection[str]) -> int:
        return math.prod(self._extents[name] for name in names)

    def _next_group(self, pending: list[_Dense]) -> list[_Dense]:
        """Return the operands of the next product, among those that share a sparse index.

        It takes the one that widens the blocks least, and among equals the one that sums most places into one. With it
        go all that widen them no further, which makes MTTKRP one pass.
        """
        sparse = set(self._sparse)
        factors = [each for each in pending if sparse.intersection(each.names)]
        if not factors:
            return []

        def priority(factor: _Dense) -> tuple[bool, int, int]:
            names = set(factor.names)
            summed = (names & sparse) - set(self._output)
            added = names - sparse - set(self._dense)
            return not summed, self._size(added), -self._size(summed)

        known = {*sparse, *self._dense, *min(factors, key=priority).names}
        return [each for each in factors if known.issuperset(each.names)]

    def _multiply(self, group: list[_Dense], pending: list[_Dense]) -> None:
        """Multiply by a group of operands, and sum the indices that neither the output nor a pending operand has."""
        needed = {*self._output, *(name for each in pending for name in each.names)}
        added = (name for each in group for name in each.names if name not in self._sparse)
        dense = list(dict.fromkeys([*self._dense, *added]))
        kept_sparse = [name for name in self._sparse if name in needed]
        kept_dense = [name for name in dense if name in needed]
        factors = []
        for view, names in group:
            rows = [name for name in names if name in self._sparse]
            aligned = view.select(axes_with(rows + dense, names))
            factors.append(Gathered(aligned, tuple(map(self._sparse.index, rows))))
        terms = [join(self._sparse + self._dense), *(join(each.names) for each in group)]
        recipe = EntriesRecipe(
            label=f"sparse {','.join(terms)}->{join(kept_sparse + kept_dense)}",
            kept=tuple(map(self._sparse.index, kept_sparse)),
            factors=factors,
            summed=tuple(axis for axis, name in enumerate(dense) if name not in needed),
            method=self._method,
        )
        block = tuple(self._extents[name] for name in kept_dense)
        self._entries = ProductEntries(self._entries, recipe, block, working_dtype(self._dtype))
        self._sparse = kept_sparse
        self._dense = kept_dense

    def _contract_blocks(self, others: list[_Dense], kept: list[str]) -> None:
        """Contract each entry's block with operands that have no sparse index, down to the `kept` indices."""
        function = partial(_contract_values, tuple(self._dense), others, tuple(kept), self._dtype)
        block = tuple(self._extents[name] for name in kept)
        self._entries = MappedEntries(self._entries, function, block, self._dtype)
        self._dense = kept


def _contract_values(names: Names, others: list[_Dense], kept: Names, dtype: DType, values: View) -> View:
    """Contract the dense tensor of all the entries' blocks, whose axes have these `names`, with the other operands."""
    operands = [_Dense(values, (_ENTRY, *names)), *others]
    extents: dict[str, int] = {}
    for operand in operands:
        extents.update(zip(operand.names, operand.view.shape, strict=True))
    terms = tuple(each.names for each in operands)
    network = Network(terms, (_ENTRY, *kept), tuple(extents.items()))
    return contraction.contract(network, [each.view for each in operands], dtype)
