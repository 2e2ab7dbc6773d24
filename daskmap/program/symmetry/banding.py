"""How the positions along one axis of a symmetric tensor are dealt into bands and phases.

A *sector* is the positions that have one charge. It is cut into *bands*, so that a permutation leaves most blocks
unstored. On a long axis, each band is cut into equal parts, one for each *phase*. All phases then have the same bands,
so the mapper can cut the axis between phases as if it were dense. Solomonik et al. (2014) do so by a cyclic layout.
"""

import itertools
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_128

from daskmap.program.items import Ints, running_total
from daskmap.program.symmetry.tables import expand, group_by

PADDING = -1
"""The position of a slot that only fills its band up. It always holds zero."""

_MOST_SLOTS = 128
"""An axis gets enough phases for each to have at most so many slots, unless that takes too much padding."""
_SLOTS_PER_ROOT = 6
"""A longer axis may have so many slots for each unit of the root of its extent. Longer bands are faster to copy."""
_MOST_PADDING = 0.05
_BANDS_PER_AXIS = 8
"""With so many, a symmetric pair of axes stores 9/16 of its elements."""
_SHORTEST_BAND = 4


class Banding:
    """The bands and phases of one axis. Two compare equal if each position has the same place in both."""

    def __init__(self, lengths: Ints, positions: Ints) -> None:
        self.lengths = lengths.astype(np.int64)
        """How many slots each band has in one phase."""
        self.positions = positions.astype(np.int64)
        """The position in each slot, or `PADDING`. It has a row for each phase, with the bands end to end."""
        self.phases = len(positions)
        self.extent = int(np.count_nonzero(positions != PADDING))
        self._digest = xxh3_128(self.lengths.tobytes() + self.positions.tobytes()).intdigest()

    def __hash__(self) -> int:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Banding) and (other._digest, other.phases) == (self._digest, self.phases)

    def __reduce__(self) -> tuple[Any, ...]:
        return Banding, (self.lengths, self.positions)

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def of_sectors(cls, sectors: Ints) -> "Banding":
        """Return the usual banding of an axis, given the number of each position's sector."""
        members = list(group_by(sectors).values())
        sizes = np.array([len(each) for each in members])
        phases = _count_phases(sizes)
        slots = -(-sizes // phases)
        band_length = max(-(-slots.sum() // _BANDS_PER_AXIS), _SHORTEST_BAND)
        bands = []
        for positions, slot_count in zip(members, slots.tolist(), strict=True):
            padded = np.full(phases * slot_count, PADDING)
            padded[: len(positions)] = positions
            count = max(int(np.ceil(slot_count / band_length - 0.5)), 1)
            cuts = [phases * (slot_count * band // count) for band in range(count + 1)]
            bands += [padded[start:stop].reshape(phases, -1) for start, stop in itertools.pairwise(cuts)]
        return cls(np.array([band.shape[1] for band in bands]), np.hstack(bands))

    @classmethod
    def of_bands(cls, bands: list[Ints]) -> "Banding":
        """Return the banding with one phase, whose bands have these positions."""
        return cls(np.array([len(band) for band in bands]), np.concatenate(bands)[None])

    @property
    def is_padded(self) -> bool:
        return self.extent < self.positions.size

    @cached_property
    def firsts(self) -> Ints:
        """The first position of each band."""
        return self.positions[0, running_total(self.lengths)[:-1]]

    @cached_property
    def places(self) -> Ints:
        """Three rows, with each position's phase, its band, and its slot within that band."""
        bands, slots = expand(self.lengths)
        phases, columns = np.nonzero(self.positions != PADDING)
        places = np.empty((3, self.extent), np.int64)
        places[:, self.positions[phases, columns]] = phases, bands[columns], slots[columns]
        return places

    @property
    def band_of(self) -> Ints:
        """The band of each position."""
        return self.places[1]

    def fuse(self, other: "Banding") -> "Banding":
        """Return the banding of this axis and the next as one axis, for which no stored element has to move."""
        first = self.positions[:, None, :, None]
        second = other.positions[None, :, None, :]
        positions = np.where((first == PADDING) | (second == PADDING), PADDING, first * other.extent + second)
        own_bands, _ = expand(self.lengths)
        other_bands, _ = expand(other.lengths)
        by_band = np.argsort(np.add.outer(own_bands * len(other), other_bands), axis=None, kind="stable")
        lengths = np.outer(self.lengths, other.lengths).ravel()
        return Banding(lengths, positions.reshape(self.phases * other.phases, -1)[:, by_band])


@lru_cache(maxsize=64)
def uncharged_banding(extent: int) -> Banding:
    """Return the usual banding of an axis that is one sector."""
    return Banding.of_sectors(np.zeros(extent, np.int64))


@lru_cache(maxsize=64)
def dense_banding(extent: int) -> Banding:
    """Return the banding that describes an axis of a dense tensor: each position is a phase."""
    return Banding(np.ones(1, np.int64), np.arange(extent)[:, None])


def _count_phases(sizes: Ints) -> int:
    """Return the phases for sectors of these sizes. It is a number that devices can share evenly."""
    extent = int(sizes.sum())
    counts = sorted({1, *(factor << power for factor in (2, 6) for power in range(extent.bit_length()))})
    chosen = 1
    for count in counts:
        if (-sizes % count).sum() <= _MOST_PADDING * extent:
            chosen = count
        if extent <= count * max(_MOST_SLOTS, _SLOTS_PER_ROOT * extent**0.5):
            break
    return chosen
