"""Which devices hold which boxes of a tensor."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from daskmap.program.box import Box, clip_range, volume
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Layout:
    """A tensor cut into tiles, and the devices that hold each. An empty tensor has no tiles."""

    cuts: tuple[tuple[int, ...], ...]
    """For each axis, strictly ascending points from 0 to the extent."""
    holders: tuple[tuple[Device, ...], ...]
    """The devices that hold each tile. The tiles are in row-major order."""
    order: tuple[int | None, ...] | None = None
    """The axes along which device numbers grow, slowest first; None marks where other indices did."""

    @property
    def has_copies(self) -> bool:
        """Whether some tile is on several devices."""
        return any(len(each) > 1 for each in self.holders)

    def tiles(self) -> list[Box]:
        """Return the boxes of the tiles, in row-major order."""
        axes = [list(itertools.starmap(range, itertools.pairwise(cuts))) for cuts in self.cuts]
        return list(itertools.product(*axes))

    def tile(self, number: int) -> Box:
        """Return the box of the tile with this number."""
        box = []
        for cuts in reversed(self.cuts):
            number, position = divmod(number, len(cuts) - 1)
            box.append(range(cuts[position], cuts[position + 1]))
        return tuple(reversed(box))

    def refine(self, more: Sequence[Iterable[int]]) -> "Layout":
        """Return the layout with further cuts along each axis. Each piece of a tile stays with the tile's holders."""
        if not self.holders:
            return self
        cuts = tuple(tuple(sorted({*old, *new})) for old, new in zip(self.cuts, more, strict=True))
        parents = (next(self.pieces(box))[0] for box in replace(self, cuts=cuts).tiles())
        return Layout(cuts, tuple(self.holders[parent] for parent in parents), self.order)

    def pieces(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number of each tile that `box` touches, with the part of `box` inside it."""
        if not volume(box):
            return
        parts_by_axis = []
        stride = len(self.holders)
        for axis, cuts in zip(box, self.cuts, strict=True):
            stride //= len(cuts) - 1
            parts = []
            for position in range(bisect_right(cuts, axis[0]) - 1, bisect_right(cuts, axis[-1])):
                if part := clip_range(axis, cuts[position], cuts[position + 1]):
                    parts.append((position * stride, part))
            parts_by_axis.append(parts)
        for choice in itertools.product(*parts_by_axis):
            yield sum(offset for offset, _ in choice), tuple(part for _, part in choice)
