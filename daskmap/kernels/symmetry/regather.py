"""Copies elements from the blocks of one structure to those of another.

That packs and unpacks dense tensors, takes slices, and changes bandings.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.symmetry.copies import BlockCopies, Strided
from daskmap.kernels.symmetry.places import find_homes
from daskmap.kernels.symmetry.schedules import cached
from daskmap.kernels.symmetry.tiles import make_tile
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Box, Shape, row_major_strides, shape_of
from daskmap.program.items import Ints, running_total
from daskmap.program.op import Array, DType
from daskmap.program.symmetry.groups import Permutation
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, block_lengths
from daskmap.program.symmetry.tables import expand, first_rows, look_up, number_rows, row_major_steps, run_starts


@dataclass(frozen=True)
class Regather:
    """A box has the axes of the stored target, and then those of the stored source. Other sources give zeros."""

    selection: Selection
    dtype: DType
    """The `copying_dtype` of the tensors."""
    has_flat_axes: tuple[bool, bool] = (True, True)
    """Whether the target and the source have a last axis of blocks. A dense tensor has none."""

    def __call__(self, box: Box, tile: Array) -> Array:
        target = self.selection.target
        target_rank = len(target.phased_axes)
        target_has_flat_axis, source_has_flat_axis = self.has_flat_axes
        if not target_has_flat_axis:
            box = *box[:target_rank], range(1), *box[target_rank:]
        source_box = box[target_rank + 1 :] if source_has_flat_axis else (*box[target_rank + 1 :], range(1))
        gpu = on_gpu(tile)
        source = as_contiguous(tile, self.dtype)

        def copy_blocks(array: Array, blocks: range, held: range) -> None:
            if source.size:
                cached(_list_copies, self.selection, (*box[:target_rank], held), blocks, source_box, gpu=gpu)(
                    source, array
                )

        result = make_tile(target, box, self.dtype, gpu, copy_blocks)
        return result if target_has_flat_axis else result[..., 0]


class _Overlaps(NamedTuple):
    """Along one axis, the positions that lie in both tiles. They are in runs, one for each pair of bands."""

    bands: Ints
    """The target's band of each run, and the source's."""
    firsts: Ints
    places: Ints
    """For each position, its phase within the target's tile and its slot, and the same in the source's."""

    @classmethod
    def along(cls, selection: Selection, axis: int, target_phases: range, source_phases: range) -> "_Overlaps":
        target = selection.target_places(axis, target_phases)
        picked = selection.picks(axis, target[3])
        source = selection.source.bandings[axis].places[:, picked]
        is_held = (picked >= 0) & (source[0] >= source_phases.start) & (source[0] < source_phases.stop)
        target, source = target[:, is_held], source[:, is_held]
        order = np.lexsort((source[1], target[1]))
        target, source = target[:, order], source[:, order]
        firsts = run_starts(target[1], source[1])
        places = np.array([target[0] - target_phases.start, target[2], source[0] - source_phases.start, source[2]])
        return cls(np.array([target[1], source[1]])[:, firsts[:-1]], firsts, places)


def _list_copies(selection: Selection, target_box: Box, blocks: range, source_box: Box, gpu: bool) -> BlockCopies:
    target, source = selection.target, selection.source
    offsets = target.blocks.offsets
    target_ranges, target_strides = _by_axis(target, target_box)
    source_ranges, source_strides = _by_axis(source, source_box)
    wanted = target.blocks.stored[blocks.start : blocks.stop]
    target_steps = row_major_steps(block_lengths(target.bandings, wanted))

    lists = _OffsetLists()
    tables = []
    # Which phases of an axis the source's tile holds depends on the permutation that takes a block home.
    for ranges, numbers in _by_held_phases(source, source_ranges).items():
        overlaps = [
            _Overlaps.along(selection, *each) for each in zip(range(source.rank), target_ranges, ranges, strict=True)
        ]
        owners, runs, bands = _overlapping_blocks(source, wanted, overlaps)
        homes = find_homes(source, bands)
        is_read = np.isin(homes.permutations, numbers)
        owners, runs, within = owners[is_read], runs[is_read], homes.within.select(is_read)
        stored_axes = np.argsort([each.axes for each in source.group], axis=1)[homes.permutations[is_read]]
        source_steps = np.take_along_axis(within.steps, stored_axes, axis=1)
        loops = np.empty((3, *runs.shape), np.int64)
        for axis, each in enumerate(overlaps):
            loops[0, :, axis] = np.diff(each.firsts)[runs[:, axis]]
            phase_steps = np.take(source_strides, stored_axes[:, axis])
            loops[1, :, axis] = lists.add(
                each.firsts, runs[:, axis], each.places[2:], phase_steps, source_steps[:, axis]
            )
            phase_steps = np.full(len(runs), target_strides[axis])
            loops[2, :, axis] = lists.add(
                each.firsts, runs[:, axis], each.places[:2], phase_steps, target_steps[owners, axis]
            )
        target_starts = offsets[blocks.start + owners] - target_box[-1].start
        tables.append((*loops, within.starts - source_box[-1].start, target_starts, homes.signs[is_read]))
    extents, source_lists, target_lists, source_starts, target_starts, signs = map(
        np.concatenate, zip(*tables, strict=True)
    )
    read, written = Strided(source_starts, source_lists), Strided(target_starts, target_lists)
    return BlockCopies(extents, read, written, signs, gpu, lists.joined())


def _by_axis(structure: BlockStructure, box: Box) -> tuple[Box, Shape]:
    """Return, for each axis, the phases that a tile has, and the stride between them."""
    ranges = dict(zip(structure.phased_axes, box, strict=False))
    strides = dict(zip(structure.phased_axes, row_major_strides(shape_of(box)), strict=False))
    axes = range(structure.rank)
    return tuple(ranges.get(axis, range(1)) for axis in axes), tuple(strides.get(axis, 0) for axis in axes)


def _by_held_phases(source: BlockStructure, ranges: Box) -> dict[Box, list[int]]:
    """Return the numbers of the group's elements, by the phases that the tile has of the blocks that they take home."""
    found: dict[Box, list[int]] = {}
    for number, permutation in enumerate(source.group):
        inverse = Permutation(tuple(np.argsort(permutation.axes).tolist()), 1)
        found.setdefault(inverse.apply(ranges), []).append(number)
    return found


def _overlapping_blocks(source: BlockStructure, wanted: Ints, overlaps: list[_Overlaps]) -> tuple[Ints, Ints, Ints]:
    """Return each pair of a wanted block and an allowed one that share elements.

    A pair is the number of the wanted block, its run along each axis, and the bands of the source's block.
    """
    owners = np.arange(len(wanted))
    runs = np.empty((len(wanted), 0), np.int64)
    bands = runs
    codes = np.zeros(len(wanted), np.int64)
    for axis, each in enumerate(overlaps):
        first = np.searchsorted(each.bands[0], wanted[owners, axis])
        rows, ranks = expand(np.searchsorted(each.bands[0], wanted[owners, axis], side="right") - first)
        own_runs = first[rows] + ranks
        codes = codes[rows] * source.counts[axis] + each.bands[1, own_runs]
        # Only the beginnings of allowed blocks go on, so that no list grows past those.
        beginnings = source.blocks.codes // row_major_strides(source.counts)[axis]
        goes_on = look_up(beginnings, codes) >= 0
        rows, own_runs, codes = rows[goes_on], own_runs[goes_on], codes[goes_on]
        owners = owners[rows]
        runs = np.column_stack([runs[rows], own_runs])
        bands = np.column_stack([bands[rows], each.bands[1, own_runs]])
    return owners, runs, bands


class _OffsetLists:
    """Collects the offsets of a listed table. Loops over one run with the same steps share theirs."""

    def __init__(self) -> None:
        self._lists = [np.zeros(1, np.int64)]
        self._length = 1

    def add(self, firsts: Ints, runs: Ints, places: Ints, phase_steps: Ints, slot_steps: Ints) -> Ints:
        """List the offsets of each of these runs, and return where each list starts."""
        examples, numbers = first_rows(number_rows(np.column_stack([runs, phase_steps, slot_steps])))
        counts = np.diff(firsts)[runs[examples]]
        owners, ranks = expand(counts)
        rows = examples[owners]
        phases, slots = places[:, firsts[runs[rows]] + ranks]
        self._lists.append(phases * phase_steps[rows] + slots * slot_steps[rows])
        starts = self._length + running_total(counts)[numbers]
        self._length += len(owners)
        return starts

    def joined(self) -> Ints:
        return np.concatenate(self._lists)
