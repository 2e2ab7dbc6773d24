"""Finds the blocks of a term's tensors in the tiles of one box.

A block has two loops for each index of the term: the first half of them run over the phases in the box, and the second
half over the slots.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskmap.kernels.symmetry.copies import Strided
from daskmap.program.box import Shape, row_major_strides
from daskmap.program.items import Ints
from daskmap.program.symmetry.structure import BlockStructure, block_lengths
from daskmap.program.symmetry.tables import row_major_steps
from daskmap.program.symmetry.terms import Factor, Term


class Places(NamedTuple):
    """Where some blocks of a factor lie."""

    reads: Ints
    """Which of the factor's tiles has each."""
    within: Strided
    signs: Ints
    """By what the stored elements are to be multiplied. It is 0 for a block that is not allowed."""


class TermBox(NamedTuple):
    """All that the tables of a term depend on. Boxes that differ only in where their phases start share it."""

    term: Term
    phases: Shape
    """How many phases it has along each index."""
    blocks: range
    """The stored blocks of the result that it computes."""
    held: range
    """The part of the result's last axis that their array holds."""
    windows: tuple[range, ...]
    """The part of each factor's last axis that its tiles hold."""

    def extents(self, bands: Ints, indices: Sequence[int]) -> Ints:
        """Return the extents of the loops of these blocks, which have only these indices."""
        count = len(self.phases)
        extents = np.ones((len(bands), 2 * count), np.int64)
        for index in indices:
            extents[:, index] = self.phases[index]
            extents[:, count + index] = self.term.bandings[index].lengths[bands[:, index]]
        return extents

    def packed_steps(self, bands: Ints, indices: Sequence[int]) -> Ints:
        """Return the steps of the loops if each block lies contiguous along these indices, with the last innermost."""
        loops = [*indices, *(len(self.phases) + index for index in indices)]
        extents = self.extents(bands, indices)
        steps = np.zeros_like(extents)
        steps[:, loops] = row_major_steps(extents[:, loops])
        return steps

    def locate_factor(self, number: int, bands: Ints) -> Places:
        return self._locate(self.term.factors[number], self.windows[number], bands)

    def locate_result(self, bands: Ints) -> Strided:
        """Return where stored blocks lie in the array of the result."""
        result = self.term.result
        return self._locate(Factor(result, tuple(range(result.rank))), self.held, bands).within

    def _locate(self, factor: Factor, window: range, bands: Ints) -> Places:
        structure = factor.structure
        count = len(self.phases)
        homes = find_homes(structure, bands[:, factor.indices])
        steps = np.zeros((len(bands), 2 * count), np.int64)
        reads = np.zeros(len(bands), np.int64)
        for number in np.unique(homes.permutations).tolist():
            permutation = structure.group[number]
            rows = np.flatnonzero(homes.permutations == number)
            phase_indices = factor.phase_indices(permutation)
            reads[rows] = factor.reads.index(phase_indices)
            tile_shape = (*(self.phases[index] for index in phase_indices), len(window))
            for index, stride in zip(phase_indices, row_major_strides(tile_shape), strict=False):
                steps[rows, index] += stride
            for axis, index in enumerate(permutation.apply(factor.indices)):
                steps[rows, count + index] += homes.within.steps[rows, axis]
        return Places(reads, Strided(homes.within.starts - window.start, steps), homes.signs)

    def tile_size(self, number: int) -> int:
        """Return the elements in one tile of a factor."""
        return math.prod(self.phases[index] for index in self.term.factors[number].reads[0]) * len(self.windows[number])


class Homes(NamedTuple):
    """The stored blocks that have the elements of some blocks."""

    permutations: Ints
    """The number of the group's element that leads to each."""
    within: Strided
    """Where each lies along the stored tensor's last axis, with a step for each of its own axes."""
    signs: Ints
    """They are 0 for blocks that are not allowed."""


def find_homes(structure: BlockStructure, bands: Ints) -> Homes:
    """Return the homes of the blocks with these bands."""
    blocks = structure.blocks
    found = structure.find(bands)
    is_allowed = found >= 0
    numbers = blocks.homes[found[is_allowed]]
    permutations = np.zeros(len(bands), np.int64)
    permutations[is_allowed] = blocks.permutations[found[is_allowed]]
    within = Strided(np.zeros(len(bands), np.int64), np.zeros(bands.shape, np.int64))
    within.starts[is_allowed] = blocks.offsets[numbers]
    within.steps[is_allowed] = row_major_steps(block_lengths(structure.bandings, blocks.stored[numbers]))
    signs = np.array([each.sign for each in structure.group])[permutations] * is_allowed
    return Homes(permutations, within, signs)
