"""The terms of a sum of symmetric tensors, and which blocks of their factors meet.

The blocks of a product fall into *classes*, by the charge that the summed indices carry. Within a class, every row
meets every column through the same inner blocks, so it is one product of matrices (Stanton, Gauss, Watts and Bartlett,
1991).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.symmetry.banding import Banding
from daskmap.program.symmetry.groups import Permutation
from daskmap.program.symmetry.structure import BlockStructure, block_lengths
from daskmap.program.symmetry.tables import encode, first_rows, look_up, number_rows


@dataclass(frozen=True)
class Factor:
    """A symmetric tensor in a term, with the index along each of its axes."""

    structure: BlockStructure
    indices: Shape

    def phase_indices(self, permutation: Permutation) -> Shape:
        """Return the index along each phased axis of the stored tensor, for blocks that this permutation takes home."""
        permuted = permutation.apply(self.indices)
        return tuple(permuted[axis] for axis in self.structure.phased_axes)

    @cached_property
    def reads(self) -> tuple[Shape, ...]:
        """The distinct `phase_indices` of its blocks. An Op reads the stored tensor once along each of them."""
        used = np.unique(np.append(self.structure.blocks.permutations, 0)).tolist()
        return tuple(dict.fromkeys(self.phase_indices(self.structure.group[number]) for number in used))


@dataclass(frozen=True)
class Term:
    """One or two factors, multiplied and summed. The first indices are the result's axes, and the others are summed.

    An index has one banding wherever it appears. A single factor has no summed index, and is broadcast along the
    indices that it lacks. Of two factors, the first has every summed index.
    """

    result: BlockStructure
    factors: tuple[Factor, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return Term, (self.result, self.factors)

    @cached_property
    def bandings(self) -> tuple[Banding, ...]:
        """The banding of each index."""
        found = dict(enumerate(self.result.bandings))
        for factor in self.factors:
            found.update(zip(factor.indices, factor.structure.bandings, strict=True))
        return tuple(found[index] for index in range(len(found)))

    @property
    def summed(self) -> Shape:
        return tuple(range(self.result.rank, len(self.bandings)))

    @property
    def batch(self) -> Shape:
        """The indices of the result that all factors have."""
        return tuple(index for index in range(self.result.rank) if all(index in each.indices for each in self.factors))

    def free(self, factor: Factor) -> Shape:
        """Return the indices of the result that this factor has."""
        return tuple(index for index in range(self.result.rank) if index in factor.indices)

    def encode(self, bands: Ints, indices: Sequence[int]) -> Ints:
        """Return one number for each row's bands along these indices."""
        return encode(bands[:, list(indices)], [len(self.bandings[index]) for index in indices])

    def result_bands(self, blocks: Any) -> Ints:
        """Return the bands of these stored blocks of the result, with a column for every index."""
        return np.pad(self.result.blocks.stored[blocks], [(0, 0), (0, len(self.summed))])

    @property
    def multiply_adds(self) -> int:
        """How many it takes to compute all that the result stores."""
        if len(self.factors) == 1:
            return self.result.stored_size
        pairing = pair_blocks(self)
        sizes = np.diff(self.result.blocks.offsets).astype(float)
        inner_sizes = np.append(pairing.inner_sizes, 0)[pairing.result_classes]
        return int(sizes @ inner_sizes) * math.prod(banding.phases for banding in self.bandings)


def elements_read(term: Term, factor: Factor) -> tuple[Ints, Ints]:
    """Return where the part of a factor's last axis starts that each stored block of the result reads, and its end.

    For a block that reads nothing, the start is the end of the axis, and the end is 0.
    """
    blocks = factor.structure.blocks
    bands, is_used = _bands_by_index(term, factor)
    homes = blocks.homes[is_used]
    codes, numbers = np.unique(term.encode(bands[is_used], term.free(factor)), return_inverse=True)
    starts = np.full(len(codes) + 1, blocks.offsets[-1])
    stops = np.zeros(len(codes) + 1, np.int64)
    np.minimum.at(starts, numbers, blocks.offsets[homes])
    np.maximum.at(stops, numbers, blocks.offsets[homes + 1])
    found = look_up(codes, term.encode(term.result_bands(slice(None)), term.free(factor)))
    return starts[found], stops[found]


def _bands_by_index(term: Term, factor: Factor) -> tuple[Ints, Any]:
    """Return a factor's allowed blocks with a column for every index, and which of them its diagonals keep."""
    allowed = factor.structure.blocks.allowed
    bands = np.zeros((len(allowed), len(term.bandings)), np.int64)
    bands[:, factor.indices] = allowed
    return bands, (bands[:, factor.indices] == allowed).all(axis=1)


class Pairing(NamedTuple):
    """The classes of a product."""

    result_classes: Ints
    """The class of each stored block of the result, or -1 if nothing adds to it."""
    inner_bands: Ints
    """The bands along the summed and the batch indices at which both factors have blocks, in order of class."""
    inner_classes: Ints
    weights: Ints
    """For how many equal ones each of those stands, by a permutation of the summed indices that both factors have."""
    inner_sizes: Ints
    """The length of each class's sum, in one phase."""


@lru_cache(maxsize=256)
def pair_blocks(term: Term) -> Pairing:
    """Return the classes of a term with two factors."""
    first, second = (_Components(term, factor) for factor in term.factors)
    inner_bands = np.where(np.isin(np.arange(len(term.bandings)), first.inner), first.inner_bands, 0)
    weights = _orbit_sizes(term, inner_bands)
    components = np.column_stack([first.of_inner(inner_bands), second.of_inner(inner_bands)])
    is_kept = (weights > 0) & (components[:, 1] >= 0)
    inner_bands, weights, components = inner_bands[is_kept], weights[is_kept], components[is_kept]

    result_bands = term.result_bands(slice(None))
    wanted = np.column_stack([first.of_outer(result_bands), second.of_outer(result_bands)])
    classes, result_classes = np.split(number_rows(np.vstack([components, wanted])), [len(components)])
    count = classes.max(initial=-1) + 1
    summed_bandings = [term.bandings[index] for index in term.summed]
    sizes = block_lengths(summed_bandings, inner_bands[:, term.summed]).prod(axis=1)
    order = np.argsort(classes, kind="stable")
    return Pairing(
        result_classes=np.where(result_classes < count, result_classes, -1),
        inner_bands=inner_bands[order],
        inner_classes=classes[order],
        weights=weights[order],
        inner_sizes=np.bincount(classes, sizes, count).astype(np.int64),
    )


class _Components:
    """A factor as a block-diagonal matrix of its outer and its inner indices. A diagonal block is a component."""

    def __init__(self, term: Term, factor: Factor) -> None:
        self._term = term
        self._outer = term.free(factor)
        self.inner = [*term.batch, *(index for index in term.summed if index in factor.indices)]
        bands, is_used = _bands_by_index(term, factor)
        bands = bands[is_used]

        self._outer_codes, outer_numbers = np.unique(term.encode(bands, self._outer), return_inverse=True)
        inner_codes = term.encode(bands, self.inner)
        firsts, inner_numbers = first_rows(inner_codes)
        self._inner_codes = inner_codes[firsts]
        self.inner_bands = bands[firsts]
        # A component is known by its first column. One more entry answers for bands that have no block.
        self._by_outer = np.full(len(self._outer_codes) + 1, len(firsts))
        np.minimum.at(self._by_outer, outer_numbers, inner_numbers)
        self._by_outer[-1] = -1
        self._by_inner = np.append(self._by_outer[outer_numbers[firsts]], -1)

    def of_outer(self, bands: Ints) -> Ints:
        return self._by_outer[look_up(self._outer_codes, self._term.encode(bands, self._outer))]

    def of_inner(self, bands: Ints) -> Ints:
        return self._by_inner[look_up(self._inner_codes, self._term.encode(bands, self.inner))]


def _orbit_sizes(term: Term, bands: Ints) -> Ints:
    """Return how many inner blocks give the same product as each of these, or 0 unless it is the first of those."""
    first, second = (_inner_permutations(term, factor) for factor in term.factors)
    shared = first & second or {(term.summed, 1)}
    own = term.encode(bands, term.summed)
    images = np.array([term.encode(bands, indices) for indices, _ in shared])
    return np.where(images.min(axis=0) == own, len(shared) // (images == own).sum(axis=0), 0)


def _inner_permutations(term: Term, factor: Factor) -> set[tuple[Shape, int]]:
    """Return where the summed indices go, and the sign, under each permutation of the factor that moves no others."""
    indices = factor.indices
    if len(set(indices)) < len(indices) or not set(term.summed) <= set(indices):
        return set()
    found = set()
    for permutation in factor.structure.group:
        image = dict(zip(indices, permutation.apply(indices), strict=True))
        if all(image[index] == index for index in term.free(factor)):
            found.add((tuple(image[index] for index in term.summed), permutation.sign))
    return found
