"""Sorting, order statistics and binary search. Each keeps its lanes whole if it can, and cuts them if it must.

A task on whole lanes holds about 5 of them for `sort`, 9 for `argsort` and 4 for a quantile. One of columnsort holds
about 11 n^(2/3) elements, or 30 n^(2/3) for `argsort`, and the data moves between devices twice. A search in a whole
vector holds 3 of it. A CPU sorts by NumPy, on the worker's threads, and a GPU by CuPy's Thrust.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from daskmap.kernels.indexing.positions import POSITION
from daskmap.kernels.sorting import Argsort, CountBelow, PickRanks, Sort
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.columnsort import Columnsort, run_counts, sorting_cost
from daskmap.ops.lanes import MAX_SHORT_LANE, count_lanes, lane_indices, viewed_like, with_stored_axes
from daskmap.ops.movement import reshape
from daskmap.program.access import Access
from daskmap.program.expr import is_extended, working_dtype
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.values import Algorithm, View, results

_COPIES_IN_TASK = 3
"""Beside its workspace, a task holds the pieces of a lane, the lane itself and its result."""
_SEARCH_COST = 100
"""The cost of each level of a binary search, in flops of a GEMM."""


def sort(view: View, axis: int) -> View:
    """Return the view sorted along an axis."""
    if view.shape[axis] <= 1:
        return view
    view, (stored_axis,) = with_stored_axes(view, [axis])
    (in_order,) = by_best_algorithm(Sorting(stored_axis, gives_positions=False), View.of(view.value))
    return viewed_like(in_order, view)


def argsort(keys: Sequence[View], axis: int) -> View:
    """Return the stable order along an axis, by the first of the keys, and by each further one among ties."""
    (order,) = by_best_algorithm(Sorting(axis, gives_positions=True), *keys)
    return order


@dataclass(frozen=True, slots=True)
class Sorting:
    """The recipe of a sort: of whole lanes, or by columnsort."""

    axis: int
    gives_positions: bool

    def algorithms(self, *views: View) -> list[Algorithm]:
        length = views[0].shape[self.axis]
        lanes = count_lanes(views[0].shape, [self.axis])
        bytes_per_element = sum(self._workspace(views)) + _COPIES_IN_TASK * sum(view.dtype.itemsize for view in views)
        algorithms = [Algorithm(partial(self._whole, views), length * bytes_per_element, lanes)]
        # No integer can stand for a longdouble.
        lacks_keys = self.gives_positions and any(is_extended(view.dtype) for view in views)
        if length <= MAX_SHORT_LANE or not lanes or lacks_keys:
            return algorithms
        for runs in run_counts(length):
            plan = Columnsort(length, runs, tuple(view.dtype for view in views), self.gives_positions)
            algorithms.append(Algorithm(partial(self._by_columnsort, plan, views), plan.least_bytes, lanes * runs))
        return algorithms

    def _workspace(self, views: Sequence[View]) -> tuple[int, ...]:
        copies = tuple(2 * working_dtype(view.dtype).itemsize for view in views)
        return *copies, (3 + len(views)) * POSITION.itemsize * self.gives_positions

    def _whole(self, views: Sequence[View]) -> list[View]:
        shape = views[0].shape
        axes = tuple(range(len(shape)))
        op = Op(
            label="argsort" if self.gives_positions else "sort",
            indices=lane_indices(shape, [self.axis]),
            reads=tuple(view.access(axes) for view in views),
            writes=(Write(axes, POSITION if self.gives_positions else views[0].dtype),),
            kernel=Argsort(self.axis, tuple(view.axes for view in views)) if self.gives_positions else Sort(self.axis),
            flops=sorting_cost(shape[self.axis], len(views) * self.gives_positions),
            counted_flops=0,
            workspace=self._workspace(views),
        )
        return results(op, [view.value for view in views])

    def _by_columnsort(self, plan: Columnsort, views: Sequence[View]) -> list[View]:
        return [plan.apply(views, self.axis)]


def order_statistics(view: View, axes: Sequence[int], all_ranks: Sequence[View]) -> list[View]:
    """Return the elements that have these ranks among all those along the axes, which are not empty.

    Each array of ranks has the view's other axes, or broadcasts along them, and a last one. So does each result.
    """
    others = [axis for axis in range(len(view.shape)) if axis not in axes]
    # The order of a lane's elements does not matter, so they are taken as they lie.
    in_stored_order = sorted(axes, key=lambda axis: view.axes[axis] or 0)
    lanes = view.select([*others, *in_stored_order] if axes else [*others, None])
    return by_best_algorithm(OrderStatistics(), lanes, *all_ranks)


@dataclass(frozen=True, slots=True)
class OrderStatistics:
    """The recipe that picks by rank from lanes along the last axes: as it sorts them whole, or after a columnsort."""

    def algorithms(self, lanes: View, *all_ranks: View) -> list[Algorithm]:
        outer_rank = len(all_ranks[0].shape) - 1
        count = math.prod(lanes.shape[:outer_rank])
        length = math.prod(lanes.shape[outer_rank:])
        least_bytes = length * (1 + _COPIES_IN_TASK) * working_dtype(lanes.dtype).itemsize
        algorithms = [Algorithm(partial(_pick_ranks, lanes, all_ranks, is_sorted=False), least_bytes, count)]

        def after_columnsort(plan: Columnsort) -> list[View]:
            flat = reshape(lanes, (*lanes.shape[:outer_rank], length))
            return _pick_ranks(plan.apply([flat], outer_rank), all_ranks, is_sorted=True)

        for runs in run_counts(length) if length > MAX_SHORT_LANE and count else ():
            plan = Columnsort(length, runs, (lanes.dtype,), gives_positions=False)
            algorithms.append(Algorithm(partial(after_columnsort, plan), plan.least_bytes, count * runs))
        return algorithms


def _pick_ranks(lanes: View, all_ranks: Sequence[View], is_sorted: bool) -> list[View]:
    rank = len(lanes.shape)
    outer = range(len(all_ranks[0].shape) - 1)
    counts = [ranks.shape[-1] for ranks in all_ranks]
    lane_role = Role.REDUCED if is_sorted else Role.WHOLE
    roles = [*[Role.PARALLEL] * len(outer), *[lane_role] * (rank - len(outer)), *[Role.WHOLE] * len(counts)]

    def access(ranks: View, last_index: int) -> Access:
        broadcast = [axis if ranks.shape[axis] == lanes.shape[axis] else None for axis in outer]
        return ranks.access([*broadcast, last_index])

    working = working_dtype(lanes.dtype)
    cost = 0 if is_sorted else sorting_cost(math.prod(lanes.shape[len(outer) :]))
    op = Op(
        label="pick ranks" if is_sorted else "order statistics",
        indices=make_indices([*lanes.shape, *counts], roles),
        reads=(lanes.access(range(rank)), *map(access, all_ranks, range(rank, len(roles)))),
        writes=tuple(Write((*outer, index), lanes.dtype) for index in range(rank, len(roles))),
        kernel=PickRanks(tuple(view.axes for view in (lanes, *all_ranks)), is_sorted),
        combine=Combine("add", (working,) * len(counts)) if is_sorted else None,
        flops=cost / max(math.prod(counts), 1),
        counted_flops=0,
        workspace=(
            0 if is_sorted else 2 * working.itemsize,
            *[2 * POSITION.itemsize] * len(counts),
            *[POSITION.itemsize + working.itemsize] * len(counts),
        ),
    )
    return results(op, [view.value for view in (lanes, *all_ranks)])


def searchsorted(vector: View, view: View, side: str) -> View:
    """Return, for each element of the view, where it would go in a sorted vector."""
    vector, _ = with_stored_axes(vector, [0])
    (positions,) = by_best_algorithm(Search(side), vector, View.of(view.value))
    return viewed_like(positions, view)


@dataclass(frozen=True, slots=True)
class Search:
    """The recipe of a binary search: in all of the vector, or in each part of it, whose counts add up."""

    side: str

    def algorithms(self, vector: View, view: View) -> list[Algorithm]:
        (length,) = vector.shape
        size = math.prod(view.shape)
        whole_bytes = _COPIES_IN_TASK * length * np.result_type(vector.dtype, view.dtype).itemsize
        algorithms = [Algorithm(partial(self._count, vector, view, Role.WHOLE), whole_bytes, size)]
        if length > MAX_SHORT_LANE:
            # A few elements had better go to the parts of the vector, than all of the vector to them.
            in_parts = partial(self._count, vector, view, Role.REDUCED)
            algorithms.append(Algorithm(in_parts, most_devices=size * length, is_rival=size < length))
        return algorithms

    def _count(self, vector: View, view: View, role: Role) -> list[View]:
        (length,) = vector.shape
        axes = tuple(range(len(view.shape)))
        dtype = np.result_type(working_dtype(vector.dtype), working_dtype(view.dtype))
        kernel = CountBelow(self.side, dtype)
        copy_bytes = kernel.gpu_dtype.itemsize
        further_bytes = 3 * POSITION.itemsize if dtype.kind == "c" else dtype.itemsize
        op = Op(
            label="searchsorted",
            indices=make_indices([*view.shape, length], [*[Role.PARALLEL] * len(axes), role]),
            reads=(vector.access([len(axes)]), Access.along(axes)),
            writes=(Write(axes, POSITION),),
            kernel=kernel,
            combine=Combine("add") if role is Role.REDUCED else None,
            flops=_SEARCH_COST * math.log2(length + 1) / max(length, 1),
            counted_flops=0,
            workspace=(copy_bytes, copy_bytes + further_bytes),
        )
        return results(op, [vector.value, view.value])
