"""QR, SVD and eigenvectors of a matrix whose laws make it block-diagonal. One Op factorises all its sectors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskmap.kernels.symmetry.sectors import FactorSectors, Sector
from daskmap.ops.contraction import flops_of
from daskmap.ops.elementwise import elementwise
from daskmap.ops.symmetry.linear import store_as
from daskmap.ops.symmetry.nodes import Node, Symmetric
from daskmap.ops.symmetry.regathering import regather
from daskmap.program.access import Access
from daskmap.program.items import Ints, Items, running_total
from daskmap.program.op import Op, Primitive, Write, make_indices
from daskmap.program.spans import ItemSpan
from daskmap.program.symmetry.banding import Banding
from daskmap.program.symmetry.groups import trivial_group
from daskmap.program.symmetry.laws import Law
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, PositionLaw
from daskmap.program.symmetry.tables import expand, first_rows, group_by, number_rows
from daskmap.program.values import Value, View, result

_COST_PER_MULTIPLY_ADD = {"qr": 6, "eigh": 12, "svd": 30}
"""What a sector costs beside a product of its matrix with a square one."""
_COPIES_IN_LAPACK = 3
_NOTHING = np.empty(0, np.int64)


class Sectors(NamedTuple):
    """The sectors of a matrix. A sector may lack rows, or columns."""

    matrix: Symmetric
    positions: tuple[list[Ints], list[Ints]]
    """The rows of each sector, and its columns."""
    charges: Ints
    """For each sector, the charge of its rows under each law."""

    @classmethod
    def of(cls, matrix: Symmetric) -> "Sectors | None":
        """Return None unless it is a matrix with laws, which allow some block."""
        laws = _laws_of(matrix) if len(matrix.axes) == 2 and None not in matrix.axes else []
        if not laws or not matrix.node.structure.stored_size:
            return None
        by_law = [np.concatenate([law.charges[0], law.total - law.charges[1]]) for law in laws]
        charges = np.array([own % law.modulus if law.modulus else own for own, law in zip(by_law, laws, strict=True)]).T
        firsts, numbers = first_rows(number_rows(charges))
        rows, columns = map(group_by, np.split(numbers, [matrix.shape[0]]))
        sectors = range(len(firsts))
        positions = [rows.get(each, _NOTHING) for each in sectors], [columns.get(each, _NOTHING) for each in sectors]
        return cls(matrix, positions, charges[firsts])

    @property
    def extents(self) -> Ints:
        """Two rows, with each sector's number of rows and of columns."""
        return np.array([list(map(len, side)) for side in self.positions])

    @property
    def ranks(self) -> Ints:
        return self.extents.min(axis=0)

    @property
    def is_on_the_diagonal(self) -> bool:
        return all(map(np.array_equal, *self.positions))

    def share_out(self, side: int, count: int) -> Ints:
        """Return how many of so many vectors each sector gives. Those past its rank complete an orthonormal set."""
        spare = running_total(self.extents[side] - self.ranks)
        return self.ranks + np.diff(np.minimum(spare, count - self.ranks.sum()))


def _laws_of(matrix: Symmetric) -> list[PositionLaw]:
    laws = matrix.node.structure.position_laws
    return laws if matrix.axes == (0, 1) else [law._replace(charges=law.charges[::-1]) for law in laws]


@dataclass(frozen=True)
class Factors:
    """The results of all sectors. Their *pairs* of vectors are numbered sector by sector, up to each one's rank."""

    sectors: Sectors
    counts: tuple[Ints, Ints]
    """How many left vectors each sector gives, and how many right ones."""
    structure: BlockStructure
    """That of the sectors' stacks, as one block-diagonal matrix."""
    stacks: Value

    @classmethod
    def of(cls, name: str, sectors: Sectors, left: Ints, right: Ints, lower: bool = True) -> "Factors":
        shapes = [Sector(*each) for each in np.vstack([sectors.extents, left, right]).T.tolist()]
        working = [each for each in shapes if each.stack_shape[1]]
        stack_shapes = np.array([each.stack_shape for each in working])
        matrices = _block_diagonal_of(sectors)
        itemsize = matrices.dtype.itemsize

        work = np.array([each.work for each in working])
        stacks = Items(running_total(stack_shapes.prod(axis=1)), running_total(work))
        blocks = Items(running_total(np.array([each.rows * each.columns for each in working])), stacks.work)
        size = int(stacks.offsets[-1])
        op = Op(
            label=f"{name} of sectors",
            indices=make_indices([size], items=stacks),
            reads=(Access((ItemSpan(0, stacks, blocks),)),),
            writes=(Write((0,), matrices.dtype),),
            kernel=FactorSectors(name, tuple(working), lower),
            flops=_COST_PER_MULTIPLY_ADD[name] * flops_of(matrices.dtype) * work.sum() / size,
            workspace=(_COPIES_IN_LAPACK * itemsize, itemsize),
            primitive=Primitive.LINALG,
        )
        return cls(sectors, (left, right), _block_diagonal(*map(_runs_of, stack_shapes.T)), result(op, matrices).value)

    def with_stacks(self, stacks: Value) -> "Factors":
        return replace(self, stacks=stacks)

    @property
    def _starts(self) -> tuple[Ints, Ints]:
        """The first row and the first column of each sector's stack."""
        widths = np.maximum.reduce([*self.counts, self.sectors.ranks])
        heights = (self.sectors.extents.sum(axis=0) + 1) * (widths > 0)
        return running_total(heights)[:-1], running_total(widths)[:-1]

    def values(self) -> View:
        """Return the singular value or the eigenvalue of each pair, as a dense vector."""
        tops, lefts = self._starts
        ranks = self.sectors.ranks
        owners, numbers = expand(ranks)
        rows = (tops + self.sectors.extents[0])[ranks > 0]
        # A matrix with a row for each sector's values stores them end to end.
        table = _block_diagonal(_runs_of(np.ones_like(rows)), _runs_of(ranks[ranks > 0]))
        selection = Selection.of(self.structure, table, {0: rows, 1: lefts[owners] + numbers})
        values = View.of(regather("select", selection, self.stacks))
        return elementwise("real", values) if values.dtype.kind == "c" else values

    def pivots(self) -> Ints:
        """Return, for each pair of a QR, the first column in which its row of R may be nonzero."""
        return np.concatenate(
            [own[:rank] for own, rank in zip(self.sectors.positions[1], self.sectors.ranks, strict=True)]
        )

    def vectors(self, side: int, order: Ints, like: int | None = None) -> Symmetric:
        """Return the left vectors, for side 0, or the right ones, as columns. The pairs come first, in this order.

        With `like`, there is a column for each vector of that side, and those past the pairs are zero.
        """
        sectors = self.sectors
        tops, lefts = self._starts
        owners, numbers = expand(self.counts[side if like is None else like])
        is_pair = numbers < sectors.ranks[owners]
        bond = np.concatenate([np.flatnonzero(is_pair)[order], np.flatnonzero(~is_pair)])
        owners, numbers = owners[bond], numbers[bond]
        columns = np.where(numbers < self.counts[side][owners], lefts[owners] + numbers, -1)
        rows = np.full(sectors.matrix.shape[side], -1)
        first_rows = tops + side * (sectors.extents[0] + 1)
        for sector in np.flatnonzero(self.counts[side]).tolist():
            rows[sectors.positions[side][sector]] = first_rows[sector] + np.arange(sectors.extents[side, sector])

        laws = [
            PositionLaw(law.modulus, (law.charges[side], (2 * side - 1) * charges[owners]), side * law.total)
            for law, charges in zip(_laws_of(sectors.matrix), sectors.charges.T, strict=True)
        ]
        banding = sectors.matrix.node.structure.bandings[sectors.matrix.axes[side] or 0]
        structure = BlockStructure.of_positions((len(rows), len(bond)), laws, trivial_group(2), {0: banding})
        stored = regather("select", Selection.of(self.structure, structure, {0: rows, 1: columns}), self.stacks)
        return Symmetric.of(Node(structure, stored.dtype, stored))


def _runs_of(lengths: Ints) -> list[Ints]:
    """Return the positions from 0 on, in runs of these lengths."""
    return np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])


def _block_diagonal(rows: Sequence[Ints], columns: Sequence[Ints]) -> BlockStructure:
    """Return the structure with one block for each sector that has both rows and columns, in their order."""
    numbers = [[number for number, each in enumerate(side) if len(each)] for side in (rows, columns)]
    bandings = [Banding.of_bands([each for each in side if len(each)]) for side in (rows, columns)]
    law = Law(0, (tuple(numbers[0]), tuple(-number for number in numbers[1])), 0)
    return BlockStructure.of(bandings, [law], trivial_group(2))


def _block_diagonal_of(sectors: Sectors) -> Value:
    """Return the sectors' matrices, end to end."""
    matrix = sectors.matrix
    own = matrix.node.structure
    stored = matrix.node.stored()
    if matrix.axes != (0, 1):
        laws = [law._replace(charges=law.charges[::-1]) for law in own.laws]
        own = BlockStructure.of(own.bandings[::-1], laws, own.group)
        stored = store_as(matrix.operand([0, 1]), own, "a transpose")
    return regather("regroup", Selection.of(own, _block_diagonal(*sectors.positions)), stored)
