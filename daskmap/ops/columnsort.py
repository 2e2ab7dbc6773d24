"""Sorts an axis that no device can hold, in three steps whose shapes do not depend on the data.

It is Leighton's columnsort, with its last two sorts made one. With `k` runs, and as many hands:

1. Cut the lane into runs. Sort each, and deal it out to the hands like cards.
2. Sort each hand.
3. Take the first card of every hand, then the second of every hand, and so on. That is nearly the right order. For any
   threshold, a run gives each hand the same number of smaller cards, give or take one. So a card's rank in its hand is
   within `k` of the final one, and any part of the result comes from sorting its cards with that margin.

The first two steps hold `n / k` records at a time, and the last a margin of `k²` on either side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from daskmap.kernels.columnsort import SortAndDeal, SortWindows, count_keys, sort_hands
from daskmap.kernels.indexing.positions import POSITION
from daskmap.ops.lanes import lane_indices
from daskmap.program.access import Access
from daskmap.program.expr import working_dtype
from daskmap.program.op import DType, Op, Write
from daskmap.program.row_spans import Rows, RowsAround
from daskmap.program.spans import Affine
from daskmap.program.values import View, result

_MARGINS_PER_RUN = (16, 2)
"""How many times as long as a margin a run is. Longer ones waste less, and shorter ones take less memory."""
_VALUE_COST = 15
_POSITION_COST = 150
"""The cost of each element in each of the log2(n) levels of a sort, in flops of a GEMM. Only values use vectors."""
_COPIES_IN_SORT = 3
"""The arrays of a tile's size that a kernel makes."""
_COPIES_IN_TASK = _COPIES_IN_SORT + 3
_ORDER_BYTES = 4 * POSITION.itemsize


def sorting_cost(length: int, keys: int = 0) -> float:
    """Return the flops for each element of sorting lanes of values, or of finding their order by so many keys."""
    return math.log2(max(length, 2)) * (keys * _POSITION_COST or _VALUE_COST)


def run_counts(length: int) -> list[int]:
    """Return the numbers of runs that are worth trying, with ever smaller tasks."""
    return list(dict.fromkeys(max(round((length / ratio) ** (1 / 3)), 2) for ratio in _MARGINS_PER_RUN))


@dataclass(frozen=True, slots=True)
class Columnsort:
    """The sort of lanes of one length, for their values or for the positions that they come from."""

    length: int
    runs: int
    dtypes: tuple[DType, ...]
    """Those of the operands, of which the first is the most significant."""
    gives_positions: bool

    @property
    def least_bytes(self) -> int:
        """The memory of the largest task that cannot be cut."""
        records = max(self._run_length, 3 * self.runs**2)
        return records * (_COPIES_IN_TASK * self._record_bytes + _ORDER_BYTES * self.gives_positions)

    def apply(self, views: Sequence[View], axis: int) -> View:
        """Return the sorted values, or their positions, along this axis of views of one shape."""
        others = [each for each in range(len(views[0].shape)) if each != axis]
        dealt = self._sort_and_deal([view.select([*others, axis]) for view in views])
        return self._sort_windows(self._sort_hands(dealt), axis)

    @property
    def _cards(self) -> int:
        """How many records a run gives to each hand."""
        return -(-self.length // self.runs**2)

    @property
    def _run_length(self) -> int:
        return self.runs * self._cards

    @property
    def _keys(self) -> int:
        return sum(map(count_keys, self.dtypes)) if self.gives_positions else 0

    @property
    def _field_dtype(self) -> DType:
        return POSITION if self.gives_positions else working_dtype(self.dtypes[0])

    @property
    def _record_bytes(self) -> int:
        return (self._keys + 1) * self._field_dtype.itemsize

    @property
    def _workspace(self) -> int:
        """The bytes that a kernel needs for each field of each record."""
        return _COPIES_IN_SORT * self._field_dtype.itemsize + _ORDER_BYTES * self.gives_positions // (self._keys + 1)

    @property
    def _flops(self) -> float:
        """The cost of one step, for each field of each record."""
        return sorting_cost(self._run_length, self._keys) / (self._keys + 1)

    def _sort_and_deal(self, views: Sequence[View]) -> View:
        shape = (self._keys + 1, *views[0].shape[:-1], self.runs, self.runs, self._cards)
        field, *outer, hand, run, card = range(len(shape))
        rows = Rows(run, self._run_length, self.length)

        def access(view: View) -> Access:
            indices = view.value_indices([*outer, run])
            return Access(tuple(rows if index == run else Affine(index) for index in indices))

        op = Op(
            label="sort runs",
            indices=lane_indices(shape, [field, hand, card]),
            reads=tuple(map(access, views)),
            writes=(Write(tuple(range(len(shape))), self._field_dtype),),
            kernel=SortAndDeal(tuple(view.axes for view in views), self.gives_positions, self._field_dtype),
            flops=self._flops,
            counted_flops=0,
            workspace=(*[0] * len(views), self._workspace),
        )
        return result(op, *(view.value for view in views))

    def _sort_hands(self, dealt: View) -> View:
        field, *outer, hand, run, card, rank = range(len(dealt.shape) + 1)
        op = Op(
            label="sort hands",
            indices=lane_indices(dealt.shape, [field, run, card], further=[self._run_length]),
            reads=(Access.along([field, *outer, hand, run, card]),),
            writes=(Write((field, *outer, rank, hand), self._field_dtype),),
            kernel=sort_hands,
            flops=self._flops / self._run_length,
            counted_flops=0,
            workspace=(self._workspace,),
        )
        return result(op, dealt.value)

    def _sort_windows(self, hands: View, axis: int) -> View:
        fields, *outer_shape, _, _ = hands.shape
        shape = (*outer_shape[:axis], self.length, *outer_shape[axis:])
        *axes, field = range(len(shape) + 1)
        outer = [each for each in axes if each != axis]
        window = RowsAround(axis, height=self._run_length, width=self.runs, margin=self.runs)
        dtype = POSITION if self.gives_positions else self.dtypes[0]
        op = Op(
            label="sort windows",
            indices=lane_indices(shape, [], further=[fields]),
            reads=(Access((*map(Affine, [field, *outer]), window)),),
            writes=(Write(tuple(axes), dtype),),
            kernel=SortWindows(window, dtype),
            flops=self._flops,
            counted_flops=0,
            workspace=(self._workspace,),
        )
        return result(op, hands.value)
