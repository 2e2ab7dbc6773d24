"""Boxes of elements, and layouts that say which devices hold which boxes of a tensor."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from daskmap.topology import Device

Shape = tuple[int, ...]
Slices = tuple[slice, ...]
Box = tuple[range, ...]
"""An ascending range, perhaps strided, for each axis."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def slices_of(box: Box) -> Slices:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in box)


def within(inner: Box, outer: Box) -> Slices:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple(
        slice((a.start - b.start) // b.step, -((b.start - a.stop) // b.step), max(a.step // b.step, 1))
        for a, b in zip(inner, outer, strict=True)
    )


def _clip(axis: range, start: int, stop: int) -> range:
    return axis[bisect_left(axis, start) : bisect_left(axis, stop)]


def blocks(box: Box, shape: Shape) -> Iterator[Box]:
    """The parts of `box` in each block of a regular grid."""

    def parts(axis: range, length: int) -> Iterator[range]:
        while axis:
            yield (part := _clip(axis, 0, (axis.start // length + 1) * length))
            axis = axis[len(part) :]

    return itertools.product(*map(parts, box, shape))


def grown(chunks: Shape, shape: Shape, elements: int) -> Shape:
    """A block of as many chunks as fit in `elements`, and one at least. The last axes grow first."""
    block = list(chunks)
    for axis in reversed(range(len(shape))):
        block[axis] *= max(min(elements // math.prod(block), -(-shape[axis] // chunks[axis])), 1)
    return tuple(block)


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
            axes.append([(i * stride, part) for i in touched if (part := _clip(axis, cuts[i], cuts[i + 1]))])
        for choice in itertools.product(*axes):
            yield sum(offset for offset, _ in choice), tuple(part for _, part in choice)
