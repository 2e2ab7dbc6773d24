"""The blocks of a symmetric tensor, and the dense tensor that stores them.

A *block* has one band of each axis. It is *allowed* if it keeps the laws. A permutation maps allowed blocks onto one
another, and of each such orbit only the first is *stored*. A block that a permutation maps onto itself is stored whole.

The stored tensor has an axis for the phases of each axis that has several. Along its last axis lie the stored blocks,
end to end and each in row-major order.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.errors import check_limit
from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.items import Ints, running_total
from daskmap.program.symmetry.banding import Banding, dense_banding
from daskmap.program.symmetry.groups import Group, extend, stabiliser, trivial_group
from daskmap.program.symmetry.laws import Law, Laws, close_laws
from daskmap.program.symmetry.tables import encode, expand, look_up, number_rows

_BLOCKS = "blocks in one symmetric tensor"


class PositionLaw(NamedTuple):
    """A `Law` that has a charge for each position, and so depends on no banding."""

    modulus: int
    charges: tuple[Ints, ...]
    total: int

    def on(self, bandings: Sequence[Banding]) -> Law:
        """Return the law for these bands, within each of which the charge must be the same."""
        pairs = zip(self.charges, bandings, strict=True)
        return Law(self.modulus, tuple(tuple(own[banding.firsts].tolist()) for own, banding in pairs), self.total)

    def reduced(self, axis: int) -> Ints:
        """Return the charges along an axis, as the least numbers that are not negative if there is a modulus."""
        return self.charges[axis] % self.modulus if self.modulus else self.charges[axis]


class Blocks(NamedTuple):
    """The tables of a structure's blocks. Blocks are in ascending order of their bands."""

    allowed: Ints
    """The bands of each allowed block."""
    codes: Ints
    """Those bands as one number."""
    homes: Ints
    """For each allowed block, the number of the stored block that has its elements."""
    permutations: Ints
    """For each allowed block, the number of the group's element that turns its bands into those of its home."""
    stored: Ints
    """The bands of each stored block."""
    offsets: Ints
    """Where each stored block starts, and the last ends."""


@dataclass(frozen=True)
class BlockStructure:
    """All that is known of a symmetric tensor but its elements. It has no axis of extent 0."""

    bandings: tuple[Banding, ...]
    laws: Laws
    group: Group

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockStructure, (self.bandings, self.laws, self.group)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.bandings, self.laws, self.group))

    @classmethod
    def of(cls, bandings: Sequence[Banding], laws: Sequence[Law], group: Group) -> "BlockStructure":
        """Return the structure with all that follows from the laws, and the permutations that suit the bandings."""
        usable = stabiliser(group, bandings)
        return cls(tuple(bandings), close_laws(laws, usable), usable)

    @classmethod
    def of_positions(
        cls, extents: Shape, laws: Sequence[PositionLaw], group: Group, given: Mapping[int, Banding] | None = None
    ) -> "BlockStructure":
        """Return the structure whose axes have their usual bandings, or else those `given`."""
        bandings = []
        for axis, extent in enumerate(extents):
            orbit = {each.axes[axis] for each in group}
            charges = [law.reduced(other) for law in laws for other in orbit]
            bandings.append((given or {}).get(axis) or banding_for(extent, charges))
        return cls.of(bandings, [law.on(bandings) for law in laws], group)

    @classmethod
    def of_dense(cls, extents: Shape) -> "BlockStructure":
        """Return the structure whose stored tensor is the dense one, with a last axis of extent 1."""
        return cls(tuple(map(dense_banding, extents)), (), trivial_group(len(extents)))

    @property
    def rank(self) -> int:
        return len(self.bandings)

    @property
    def extents(self) -> Shape:
        """The shape of the dense tensor."""
        return tuple(banding.extent for banding in self.bandings)

    @property
    def counts(self) -> Shape:
        """The number of bands along each axis."""
        return tuple(map(len, self.bandings))

    @property
    def phased_axes(self) -> Shape:
        """The axes that have several phases."""
        return tuple(axis for axis, banding in enumerate(self.bandings) if banding.phases > 1)

    @property
    def stored_shape(self) -> Shape:
        return *(self.bandings[axis].phases for axis in self.phased_axes), int(self.blocks.offsets[-1])

    @property
    def stored_size(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def allowed_size(self) -> int:
        """The elements of all allowed blocks."""
        return int(np.diff(self.blocks.offsets)[self.blocks.homes].sum()) * math.prod(self.stored_shape[:-1])

    @property
    def is_padded(self) -> bool:
        return any(banding.is_padded for banding in self.bandings)

    @cached_property
    def blocks(self) -> Blocks:
        return _list_blocks(self)

    @property
    def position_laws(self) -> list[PositionLaw]:
        def by_position(law: Law) -> tuple[Ints, ...]:
            return tuple(np.array(own)[each.band_of] for own, each in zip(law.charges, self.bandings, strict=True))

        return [PositionLaw(law.modulus, by_position(law), law.total) for law in self.laws]

    @property
    def density(self) -> float:
        """The stored elements as a fraction of the dense tensor's."""
        return self.stored_size / math.prod(self.extents)

    def with_unit_axes(self, axes: Axes) -> "BlockStructure":
        """Return the same stored tensor, with a new axis of extent 1 for each None. The other axes keep their order."""
        places = [place for place, axis in enumerate(axes) if axis is not None]
        bandings = tuple(dense_banding(1) if axis is None else self.bandings[axis] for axis in axes)
        laws = tuple(law.relabel(places, tuple(map(len, bandings))) for law in self.laws)
        return BlockStructure(bandings, laws, extend(self.group, places, len(axes)))

    def find(self, bands: Ints) -> Ints:
        """Return the number of each of these blocks among the allowed ones, or -1."""
        return look_up(self.blocks.codes, encode(bands, self.counts))

    def stores_like(self, other: "BlockStructure") -> bool:
        """Return whether a tensor that has both structures has the same stored tensor under each."""
        if self == other:
            return True
        return self.bandings == other.bandings and np.array_equal(self.blocks.stored, other.blocks.stored)


def banding_for(extent: int, charges: Sequence[Ints]) -> Banding:
    """Return the usual banding of an axis whose positions have these charges, one array for each law."""
    return Banding.of_sectors(number_rows(np.array(charges, np.int64).reshape(-1, extent).T))


def block_lengths(bandings: Sequence[Banding], bands: Ints) -> Ints:
    """Return the shape of each of these blocks, in one phase."""
    lengths = np.empty(bands.shape, np.int64)
    for axis, banding in enumerate(bandings):
        lengths[:, axis] = banding.lengths[bands[:, axis]]
    return lengths


@lru_cache(maxsize=64)
def _list_blocks(structure: BlockStructure) -> Blocks:
    allowed = _allowed_blocks(structure.counts, structure.laws)
    codes = encode(allowed, structure.counts)
    least = codes.copy()
    permutations = np.zeros(len(codes), np.int64)
    for number, permutation in enumerate(structure.group[1:], 1):
        image = encode(allowed[:, permutation.axes], structure.counts)
        permutations[image < least] = number
        np.minimum(least, image, out=least)
    is_stored = least == codes
    stored = allowed[is_stored]
    offsets = running_total(block_lengths(structure.bandings, stored).prod(axis=1))
    return Blocks(allowed, codes, np.searchsorted(codes[is_stored], least), permutations, stored, offsets)


def _allowed_blocks(counts: Shape, laws: Laws) -> Ints:
    """Return the bands of the blocks that keep the laws. It joins two halves of the axes, and so lists no others."""
    before = list(itertools.accumulate(counts, lambda a, b: a * b, initial=1))
    middle = min(range(len(before)), key=lambda axis: max(before[axis], before[-1] // before[axis]))
    heads = _all_tuples(counts[:middle])
    tails = _all_tuples(counts[middle:])
    charges = np.zeros((len(heads) + len(tails), len(laws)), np.int64)
    for column, law in zip(charges.T, laws, strict=True):
        column[: len(heads)] = law.total - _add_charges(law.charges[:middle], heads)
        column[len(heads) :] = _add_charges(law.charges[middle:], tails)
        if law.modulus:
            column %= law.modulus
    needed, offered = np.split(number_rows(charges), [len(heads)])
    order = np.argsort(offered, kind="stable")
    starts = np.searchsorted(offered[order], needed)
    matches = np.searchsorted(offered[order], needed, side="right") - starts
    check_limit(_BLOCKS, int(matches.sum()))
    head_numbers, ranks = expand(matches)
    return np.hstack([heads[head_numbers], tails[order[starts[head_numbers] + ranks]]])


def _all_tuples(counts: Shape) -> Ints:
    check_limit(_BLOCKS, math.prod(counts))
    return np.indices(counts, np.int64).reshape(len(counts), math.prod(counts)).T


def _add_charges(charges: Sequence[Sequence[int]], bands: Ints) -> Any:
    return sum(np.array(own)[bands[:, axis]] for axis, own in enumerate(charges))
