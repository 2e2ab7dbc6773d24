"""The span by which a run of one tensor's stored blocks reads only the part of another's that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_128

from daskmap.program.items import Ints
from daskmap.program.spans import Window
from daskmap.program.symmetry.terms import Factor, Term, elements_read

_MOST_SAMPLED_PARTS = 256


@dataclass(frozen=True, kw_only=True)
class Reach(Window):
    """A window whose place and width come from a table. Its index runs over the stored blocks of a result."""

    digest: int
    offsets: Ints = field(compare=False)
    """Where each of the result's blocks starts, and the last ends."""
    starts: Ints = field(compare=False)
    """For each block, the first element that it or a later block reads."""
    stops: Ints = field(compare=False)
    """For each block, the end of what it or an earlier block reads."""

    @classmethod
    def of(cls, index: int, uses: Sequence[tuple[Term, Factor]]) -> "Reach":
        """Return the span by which terms of one result read a stored tensor, given each term with its factor."""
        offsets = uses[0][0].result.blocks.offsets
        extent = uses[0][1].structure.stored_shape[-1]
        all_starts, all_stops = zip(*(elements_read(term, factor) for term, factor in uses), strict=True)
        starts = np.minimum.accumulate(np.min(all_starts, axis=0)[::-1])[::-1]
        stops = np.maximum.accumulate(np.max(all_stops, axis=0))
        # No interval is empty, even where no block reads anything. All the blocks together read the whole axis.
        starts = np.minimum(starts, np.maximum(stops, 1) - 1)
        stops = np.maximum(stops, starts + 1)
        starts[0] = 0
        stops[-1] = extent
        digest = xxh3_128(np.concatenate([offsets, starts, stops]).tobytes()).intdigest()
        return cls(index, width=1, before=0, extent=extent, digest=digest, offsets=offsets, starts=starts, stops=stops)

    @property
    def keeps_positions(self) -> bool:
        return False

    def after_widening(self, reach: Window) -> Window:
        """No window slides along stored blocks, so a chain never widens them."""
        return self

    def reach(self, lo: Any, hi: Any) -> tuple[Any, Any]:
        first, last = (np.searchsorted(self.offsets[1:-1], each, side="right") for each in (lo, hi - 1))
        return self.starts[first], self.stops[last]

    def longest(self, lengths: Any, parts: Ints) -> Any:
        distinct, which = np.unique(np.ceil(lengths[self.index]), return_inverse=True)
        return np.array([_longest_read(self, length) for length in distinct.tolist()], float)[which]

    def mean_fraction(self, parts: int) -> float:
        """Return how much of the axis one of so many equal boxes reads, on average."""
        return _mean_read(self, parts) / self.extent

    def overlap(self, parts: Ints, lengths: Any) -> Any:
        counts, which = np.unique(parts[self.index], return_inverse=True)
        return np.array([max(count * self.mean_fraction(count), 1.0) for count in counts.tolist()])[which]

    def extra_pieces(self, inner_cuts: Any, tiles: Ints, boxes: Ints, lengths: Any) -> Any:
        counts, which = np.unique(boxes, return_inverse=True)
        fractions = np.array([self.mean_fraction(count) for count in counts.tolist()])[which]
        return boxes * np.minimum(np.ceil(fractions * tiles), tiles - 1)


@lru_cache(maxsize=4096)
def _longest_read(span: Reach, length: int) -> int:
    """Return the most that a box of this length reads. It then starts at the last element of a block."""
    last_elements = span.offsets[1:] - 1
    start, stop = span.reach(last_elements, last_elements + length)
    return int((stop - start).max())


@lru_cache(maxsize=4096)
def _mean_read(span: Reach, parts: int) -> float:
    numbers = np.linspace(0, parts - 1, min(parts, _MOST_SAMPLED_PARTS)).round()
    length = span.offsets[-1] / parts
    start, stop = span.reach(np.floor(numbers * length), np.ceil((numbers + 1) * length))
    return float(np.mean(stop - start))
