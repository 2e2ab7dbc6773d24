"""Adds the product of two symmetric tensors to some stored blocks of a third.

The work goes in *stages*, each of one large cell or many small ones. A stage packs the blocks of both factors into
matrices, multiplies those as one batch, and adds the results to their blocks. Packing undoes the factors'
permutations, and only blocks that the result stores are computed. The stages of one *wave* add to different blocks, so
threads can share them out.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import aligned_empty
from daskmap.kernels.symmetry.copies import BlockCopies, Strided
from daskmap.kernels.symmetry.multipliers import multiplier_for
from daskmap.kernels.symmetry.panels import CACHED_ELEMENTS, Panels, Rectangles, order_by_pattern, panel_lengths
from daskmap.kernels.symmetry.places import TermBox
from daskmap.kernels.threads import MULTIPLY_ADDS_PER_ELEMENT, keeps_busy, own_threads, share_out, threads_for
from daskmap.program.items import Ints, running_total
from daskmap.program.op import Array, DType
from daskmap.program.symmetry.tables import expand, first_rows, group_by, run_starts
from daskmap.program.symmetry.terms import Term, pair_blocks

HUGE_ELEMENTS = 1 << 26
"""For a tensor of this size, an Op's workspace has one byte for each element of a tile, and not a whole element."""
_LEAST_ROOM = 1 << 16
"""Packed matrices keep within that workspace, or within so many elements."""
_BYTES_PER_STAGE = 1024
_BYTES_PER_PRODUCT = 256


class _Side(NamedTuple):
    """The rows, the columns or the inner blocks of all classes."""

    indices: list[int]
    """In the order in which they run through a packed block."""
    bands: Ints
    panels: Panels


class _StagedCopies(NamedTuple):
    """Copies in order of their stages."""

    copies: BlockCopies
    rows: list[range]

    @classmethod
    def of(cls, copies: BlockCopies, stages: Ints, count: int) -> "_StagedCopies":
        bounds = np.searchsorted(stages, np.arange(count + 1)).tolist()
        return cls(copies, list(itertools.starmap(range, itertools.pairwise(bounds))))


class _Packing(NamedTuple):
    """How one factor gets into the matrices of each stage."""

    factor: int
    by_read: dict[int, _StagedCopies]
    is_inner_last: bool
    """Whether the summed indices run along the rows of a packed matrix."""
    size: int
    """The elements that any stage needs."""
    matrices: Ints
    """For each product, the matrix as `multiplier_for` takes it."""


class ProductSchedule:
    """The tables by which one device computes a box of a product, which must add to some block there."""

    def __init__(self, box: TermBox, dtype: DType, gpu: bool) -> None:
        cells = _Cells(box, dtype)
        self._dtype = dtype
        self._gpu = gpu
        self._packings = left, right = [cells.packing(side, gpu) for side in range(2)]
        self._unpacking = cells.unpacking(gpu)
        self._buffer_sizes = left.size, right.size, cells.result_size
        self._most_threads = int((cells.room // self._buffer_sizes).min())
        """So many threads have room for buffers of their own."""
        self._waves = [wave[np.argsort(-cells.stage_costs[wave])].tolist() for wave in cells.waves]
        self._costs = [cells.stage_costs[wave].tolist() for wave in self._waves]
        transposes = not left.is_inner_last, right.is_inner_last
        self._stages = [
            multiplier_for(left.matrices[start:stop], right.matrices[start:stop], transposes, dtype, gpu)
            for start, stop in itertools.pairwise(cells.first_products.tolist())
        ]
        tables = [self._unpacking, *(each for packing in self._packings for each in packing.by_read.values())]
        self.nbytes = sum(each.copies.nbytes for each in tables)
        self.nbytes += _BYTES_PER_STAGE * len(self._stages) + _BYTES_PER_PRODUCT * int(cells.first_products[-1])

    def add_into(self, total: Array, scale: Any, tiles: Sequence[Sequence[Array]]) -> None:
        """Add `scale` times the product to the array of the box's blocks. `tiles` has those of each factor."""

        def run_stage(buffers: Sequence[Array], number: int) -> None:
            left, right, products = buffers
            for packing, buffer in zip(self._packings, (left, right), strict=True):
                for read, (copies, rows) in packing.by_read.items():
                    copies(tiles[packing.factor][read], buffer, rows=rows[number])
            self._stages[number](left, right, products)
            self._unpacking.copies(products, total, scale, adds=True, rows=self._unpacking.rows[number])

        threads = 1 if self._gpu else threads_for(int(sum(map(sum, self._costs))))
        is_shared = threads <= self._most_threads and keeps_busy(threads, self._costs)
        runners = [partial(run_stage, self._new_buffers()) for _ in range(threads if is_shared else 1)]
        with own_threads() if is_shared else nullcontext():
            for wave in self._waves:
                share_out(runners, wave)

    def _new_buffers(self) -> list[Array]:
        return [aligned_empty([size], self._dtype, self._gpu) for size in self._buffer_sizes]


class _Cells:
    """The cells of one box, in order of their stages, and the products that each is made of.

    A product is one rectangle of a cell, for one element of the batch.
    """

    def __init__(self, box: TermBox, dtype: DType) -> None:
        self._box = box
        term = box.term
        self._pairing = pair_blocks(term)
        classes = self._pairing.result_classes[box.blocks.start : box.blocks.stop]
        self._bands = term.result_bands(box.blocks.start + np.flatnonzero(classes >= 0))
        self._classes = classes[classes >= 0]
        self._copies = box.extents(self._bands, term.batch).prod(axis=1)
        """For each wanted block, the elements of its batch."""
        self._factors = _left_and_right(term)
        self.room = self._find_room(dtype)
        self._deal_panels()
        rows, columns, _ = self._sides
        self._rectangles = Rectangles.cover(self._rows, self._columns, rows.panels, columns.panels)
        self._list_cells()
        self._list_products()

    def _find_room(self, dtype: DType) -> Ints:
        """Return how many elements all threads may pack of the left factor, of the right one, and of the products."""
        box = self._box
        term = box.term
        left, right = (term.factors[number].structure for number in self._factors)
        result_size = box.extents(self._bands, range(term.result.rank)).prod(axis=1).sum()
        room = np.array([*map(box.tile_size, self._factors), result_size])
        room[[each.stored_size >= HUGE_ELEMENTS for each in (left, right, term.result)]] //= dtype.itemsize
        if left == right:  # They may be one tensor, with one workspace.
            room[:2] //= 2
        return np.maximum(room, _LEAST_ROOM)

    def _deal_panels(self) -> None:
        box = self._box
        term = box.term
        pairing = self._pairing
        indices = [*(_outer_indices(term, factor) for factor in self._factors), _summed_indices(term)]
        row_codes, column_codes = (term.encode(self._bands, each) for each in indices[:2])
        row_blocks, self._rows = order_by_pattern(self._classes, row_codes, column_codes)
        column_blocks, self._columns = order_by_pattern(self._classes, column_codes, row_codes)
        bands = self._bands[row_blocks], self._bands[column_blocks], pairing.inner_bands
        classes = self._classes[row_blocks], self._classes[column_blocks], pairing.inner_classes
        sizes = [box.extents(*each).prod(axis=1) for each in zip(bands, indices, strict=True)]

        count = len(pairing.inner_sizes)
        totals = np.array([np.bincount(*each, count) for each in zip(classes, sizes, strict=True)], np.int64)
        copies = np.ones(count, np.int64)
        copies[self._classes] = self._copies
        lengths = panel_lengths(totals, copies, self.room[[1, 0, 2]])  # It is the right factor that lacks the rows.
        panels = map(Panels.deal, classes, sizes, lengths)
        self._sides = list(map(_Side, indices, bands, panels))

    def _list_cells(self) -> None:
        """Give each pair of a row panel and a column panel a cell for each inner panel of its class."""
        rows, columns, inner = (side.panels for side in self._sides)
        row_panels, column_panels = rows.of_block[self._rows], columns.of_block[self._columns]
        blocks, self._pair_of_block = first_rows(row_panels * len(columns.lengths) + column_panels)
        classes_of_panels = self._pairing.inner_classes[inner.firsts[:-1]]
        first = np.searchsorted(classes_of_panels, self._classes[blocks])
        pairs, depths = expand(np.searchsorted(classes_of_panels, self._classes[blocks], side="right") - first)
        order = np.argsort(depths, kind="stable")
        self._pairs, depths = pairs[order], depths[order]
        self._panels = row_panels[blocks][self._pairs], column_panels[blocks][self._pairs], first[self._pairs] + depths
        self._cell_copies = self._copies[blocks][self._pairs]
        m, n, k = (side.panels.lengths[own] for side, own in zip(self._sides, self._panels, strict=True))
        sizes = self._cell_copies * np.maximum(m * n, np.maximum(m, n) * k)
        # Cells of one depth add to different blocks, so they may share a stage.
        before = running_total(sizes)[:-1] // CACHED_ELEMENTS
        after = running_total(sizes)[1:] // CACHED_ELEMENTS
        is_large = sizes > CACHED_ELEMENTS
        self._first_cells = run_starts(depths, before, np.where(is_large, after, -1))
        self._stages, _ = expand(np.diff(self._first_cells))
        self.waves = list(group_by(depths[self._first_cells[:-1]]).values())
        costs = self._cell_copies * (m * n * k / MULTIPLY_ADDS_PER_ELEMENT + m * n + (m + n) * k)
        self.stage_costs = np.bincount(self._stages, costs)

    def _list_products(self) -> None:
        rectangles = self._rectangles
        rows, columns, _ = (side.panels for side in self._sides)
        pair_of_rectangle = np.empty(len(rectangles.top), np.int64)
        pair_of_rectangle[rectangles.of_block] = self._pair_of_block
        cells, members, self._rank_of_rectangle = self._join(pair_of_rectangle)
        self._first_groups = np.searchsorted(cells, np.arange(len(self._pairs)))
        """A group is the products of one rectangle in one cell."""
        groups, self._product_copy = expand(self._cell_copies[cells])
        self._product_cell, self._product_rectangle = cells[groups], members[groups]
        self._heights = rows.length_of(rectangles.top, rectangles.bottom)
        self._widths = columns.length_of(rectangles.left, rectangles.right)
        group_sizes = self._cell_copies[cells] * self._heights[members] * self._widths[members]
        self._group_starts = _starts_within(group_sizes, self._stages[cells])
        self.result_size = int((self._group_starts + group_sizes).max())
        self.first_products = np.searchsorted(self._product_cell, self._first_cells)

    def _join(self, pair_of_member: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each cell with each member of its pair of panels, as two arrays, and each member's rank there."""
        order = np.argsort(pair_of_member, kind="stable")
        counts = np.bincount(pair_of_member)
        cells, ranks = expand(counts[self._pairs])
        rank_of_member = np.empty_like(order)
        _, rank_of_member[order] = expand(counts)
        return cells, order[running_total(counts)[self._pairs[cells]] + ranks], rank_of_member

    def packing(self, side: int, gpu: bool) -> _Packing:
        """Return the packing of the left factor, for side 0, or of the right one."""
        box = self._box
        term = box.term
        factor = self._factors[side]
        outer, inner = self._sides[side], self._sides[2]
        outer_panels, inner_panels = self._panels[side], self._panels[2]
        outer_lengths, inner_lengths = outer.panels.lengths[outer_panels], inner.panels.lengths[inner_panels]
        is_inner_last = _is_inner_last(term, factor, side)
        ones = np.ones_like(outer_lengths)
        outer_steps, inner_steps = (inner_lengths, ones) if is_inner_last else (ones, outer_lengths)
        areas = outer_lengths * inner_lengths
        starts = _starts_within(self._cell_copies * areas, self._stages)

        inner_counts = np.diff(inner.panels.firsts)[inner_panels]
        cells, ranks = expand(np.diff(outer.panels.firsts)[outer_panels] * inner_counts)
        outer_blocks = outer.panels.firsts[outer_panels[cells]] + ranks // inner_counts[cells]
        inner_blocks = inner.panels.firsts[inner_panels[cells]] + ranks % inner_counts[cells]
        bands = outer.bands[outer_blocks]
        bands[:, inner.indices] = inner.bands[inner_blocks][:, inner.indices]
        target = Strided(
            starts=starts[cells]
            + outer.panels.offsets[outer_blocks] * outer_steps[cells]
            + inner.panels.offsets[inner_blocks] * inner_steps[cells],
            steps=box.packed_steps(bands, term.batch) * areas[cells, None]
            + box.packed_steps(bands, outer.indices) * outer_steps[cells, None]
            + box.packed_steps(bands, inner.indices) * inner_steps[cells, None],
        )
        extents = box.extents(bands, [*term.batch, *outer.indices, *inner.indices])
        places = box.locate_factor(factor, bands)
        factors = places.signs * (1 if side else self._pairing.weights[inner_blocks])
        by_read = {}
        for read in np.unique(places.reads).tolist():
            own = places.reads == read
            copies = BlockCopies(extents[own], places.within.select(own), target.select(own), factors[own], gpu)
            by_read[read] = self._staged(copies, cells[own])

        cells, rectangles = self._product_cell, self._product_rectangle
        first_blocks = (self._rectangles.left if side else self._rectangles.top)[rectangles]
        offsets = (
            starts[cells] + self._product_copy * areas[cells] + outer.panels.offsets[first_blocks] * outer_steps[cells]
        )
        row_lengths = np.maximum(outer_steps, inner_steps)
        shapes = np.column_stack([(self._widths if side else self._heights)[rectangles], inner_lengths[cells]])
        return _Packing(
            factor=factor,
            by_read=by_read,
            is_inner_last=is_inner_last,
            size=int((starts + self._cell_copies * areas + row_lengths).max()),
            matrices=np.column_stack([offsets, row_lengths[cells], shapes if is_inner_last else shapes[:, ::-1]]),
        )

    def unpacking(self, gpu: bool) -> _StagedCopies:
        """Return the copies from the products of each stage to the result's blocks."""
        box = self._box
        rows, columns, _ = self._sides
        cells, blocks, _ = self._join(self._pair_of_block)
        bands = self._bands[blocks]
        rectangles = self._rectangles.of_block[blocks]
        widths = self._widths[rectangles]
        down = rows.panels.offsets[self._rows[blocks]] - rows.panels.offsets[self._rectangles.top[rectangles]]
        across = (
            columns.panels.offsets[self._columns[blocks]] - columns.panels.offsets[self._rectangles.left[rectangles]]
        )
        groups = self._first_groups[cells] + self._rank_of_rectangle[rectangles]
        source = Strided(
            starts=self._group_starts[groups] + down * widths + across,
            steps=box.packed_steps(bands, box.term.batch) * (self._heights[rectangles] * widths)[:, None]
            + box.packed_steps(bands, rows.indices) * widths[:, None]
            + box.packed_steps(bands, columns.indices),
        )
        extents = box.extents(bands, range(box.term.result.rank))
        return self._staged(BlockCopies(extents, source, box.locate_result(bands), np.ones_like(cells), gpu), cells)

    def _staged(self, copies: BlockCopies, cells: Ints) -> _StagedCopies:
        return _StagedCopies.of(copies, self._stages[cells], len(self._first_cells) - 1)


def _starts_within(sizes: Ints, stages: Ints) -> Ints:
    """Return where each item starts, if those of each stage lie end to end."""
    starts = running_total(sizes)
    return starts[:-1] - starts[np.searchsorted(stages, stages)]


def _left_and_right(term: Term) -> tuple[int, int]:
    """Return the numbers of the factors. The right one has the result's last axis, so that products unpack by rows."""
    last = max(set(range(term.result.rank)) - set(term.batch), default=None)
    return (1, 0) if last in term.factors[0].indices else (0, 1)


def _outer_indices(term: Term, number: int) -> list[int]:
    """Return the indices that only this factor and the result have, in the order of the larger of the two."""
    factor = term.factors[number]
    own = [index for index in term.free(factor) if index not in term.batch]
    is_larger = math.prod(factor.structure.extents) > math.prod(term.result.extents)
    return sorted(own, key=factor.indices.index) if is_larger else own


def _summed_indices(term: Term) -> list[int]:
    """Return the summed indices, in the order of the larger factor that has them all."""
    complete = [factor for factor in term.factors if set(term.summed) <= set(factor.indices)]
    larger = max(complete, key=lambda factor: math.prod(factor.structure.extents))
    return sorted(term.summed, key=larger.indices.index)


def _is_inner_last(term: Term, number: int, side: int) -> bool:
    """Return whether a factor is packed with the summed indices last. It is packed as it lies, unless it is small."""
    factor = term.factors[number]
    other = term.factors[1 - number].structure
    is_largest = factor.structure.stored_size >= max(other.stored_size, term.result.stored_size)
    is_large = is_largest or factor.structure.stored_size > CACHED_ELEMENTS
    return factor.indices[-1] in term.summed if is_large and factor.indices else not side
