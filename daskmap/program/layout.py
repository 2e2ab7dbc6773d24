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
    """For each tile, in row-major order."""
    order: tuple[int | None, ...] | None = None
    """The axes along which device numbers grow, slowest first; None marks where other indices did."""

    @property
    def has_copies(self) -> bool:
        return any(len(each) > 1 for each in self.holders)

    def tiles(self) -> list[Box]:
        axes = [list(itertools.starmap(range, itertools.pairwise(cuts))) for cuts in self.cuts]
        return list(itertools.product(*axes))

    def tile(self, number: int) -> Box:
        box = []
        for cuts in reversed(self.cuts):
            number, position = divmod(number, len(cuts) - 1)
            box.append(range(cuts[position], cuts[position + 1]))
        return tuple(reversed(box))

    def refined(self, more: Sequence[Iterable[int]]) -> "Layout":
        """With these further cuts along each axis. Each piece of a tile stays with the tile's holders."""
        if not self.holders:
            return self
        cuts = tuple(tuple(sorted({*old, *new})) for old, new in zip(self.cuts, more, strict=True))
        parents = (next(self.pieces(box))[0] for box in replace(self, cuts=cuts).tiles())
        return Layout(cuts, tuple(self.holders[parent] for parent in parents), self.order)

    def pieces(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Each tile that `box` touches, by number, with the part of `box` inside it."""
        if not volume(box):
            return
        axes, stride = [], len(self.holders)
        for axis, cuts in zip(box, self.cuts, strict=True):
            stride //= len(cuts) - 1
            touched = range(bisect_right(cuts, axis[0]) - 1, bisect_right(cuts, axis[-1]))
            axes.append([(i * stride, part) for i in touched if (part := clip_range(axis, cuts[i], cuts[i + 1]))])
        for choice in itertools.product(*axes):
            yield sum(offset for offset, _ in choice), tuple(part for _, part in choice)
