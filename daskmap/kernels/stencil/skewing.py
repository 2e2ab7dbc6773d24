"""Cuts one pass of a CPU over a grid into blocks, bands and time-skewed tiles, as tables and lists of copies.

A *block* is one thread's job. It overlaps its neighbours by what its cells depend on, so blocks never wait for each
other. It streams along the first axis, a *band* at a time, through two ring buffers. A band is cut into *tiles* that
fit the second cache. Each tile takes all the steps of the pass, and moves back by the radius at each, which keeps what
it reads finished and not yet overwritten (Wonnacott, 2000). Everything here concerns one axis: the rest is products.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskmap.kernels.stencil.domain import Axis, Boundary
from daskmap.program.items import Ints


class Run(NamedTuple):
    """Cells that are neighbours both in a buffer and in an array."""

    buffer: slice
    array: slice
    is_ghost: bool
    """Whether it lies beyond a constant boundary. Coefficients then come from its mirror image."""
    is_frozen: bool


@dataclass(frozen=True, slots=True)
class Band:
    loads: list[Run]
    tiles: Ints
    """By tile and step, the first position and the last plus one."""
    stores: list[Run]


class Cut:
    """One block's part of one axis. Its positions count from the first that the block loads."""

    def __init__(self, axis: Axis, radius: int, cells: range, origin: int, steps: int, band: int | None) -> None:
        """The target starts at the cell `origin`. An axis that does not stream has no `band`."""
        self.axis, self.radius, self._cells, self._origin = axis, radius, cells, origin
        reach = radius * np.arange(steps, -1, -1)
        lo, hi = cells.start - reach, cells.stop + reach
        if axis.wraps:
            self._loaded = self._updated = range(lo[0], hi[0])
        else:
            ghosts = 0 if axis.boundary is Boundary.FIXED else radius
            self._loaded, self._updated = range(max(lo[0], -ghosts), min(hi[0], axis.extent + ghosts)), axis.updated
        self.has_ghosts = self._loaded.start < 0 or self._loaded.stop > axis.extent
        changing = np.stack([lo, hi], axis=1)[1:].clip(self._updated.start, self._updated.stop)
        self.computed = changing.clip(self._loaded.start, self._loaded.stop) - self._loaded.start
        """For each step, the first position and the last plus one."""
        self._band = band or len(self._loaded)
        self.ring = min(self._band + (steps + 1) * radius, len(self._loaded))
        """The positions that a buffer holds."""
        self._bands: dict[int, list[Band]] = {}

    def _indices(self) -> Ints:
        return np.arange(self._loaded.start, self._loaded.stop)

    def sources(self) -> Ints:
        """Where the grid has each position."""
        return self.axis.folded(self._indices())

    def targets(self) -> Ints:
        return self._indices() - self._origin

    def slots(self) -> Ints:
        """Where a buffer has each position. Beyond a mirror, that is where it has the image."""
        indices = self.sources() if self.axis.boundary is Boundary.REFLECT else self._indices()
        return (indices - self._loaded.start) % self.ring

    def bands(self, tile: int) -> list[Band]:
        """For an outer axis."""
        if tile not in self._bands:
            end = max(self._cells.stop + self.radius * len(self.computed), self._loaded.stop)
            edges = itertools.pairwise([*self._loaded[:: self._band], end])
            self._bands[tile] = [self._band_between(start, stop, tile) for start, stop in edges]
        return self._bands[tile]

    def _band_between(self, start: int, stop: int, tile: int) -> Band:
        skews, breaks = self.radius * np.arange(1, len(self.computed) + 1), (self._updated.start, self._updated.stop)
        edges = np.r_[start:stop:tile, stop] - self._loaded.start
        tiles = np.stack([edges[:-1], edges[1:]], axis=1)[:, None] - skews[:, None]
        loaded = range(start, min(stop, self._loaded.stop))
        done = range(max(start - skews[-1], self._cells.start), min(stop - skews[-1], self._cells.stop))
        tiles = tiles.clip(self.computed[:, :1], self.computed[:, 1:])
        return Band(self._runs(loaded, 0, *breaks), tiles, self._runs(done, self._origin, *breaks))

    @cached_property
    def row(self) -> tuple[list[Run], list[Run]]:
        """For the innermost axis: its loads and its stores."""
        return self._runs(self._loaded, 0), self._runs(self._cells, self._origin)

    def mends(self, is_last: bool = False) -> Ints:
        """For the innermost axis: the positions that are not to be updated, each with that of its true value."""
        kept, updated = self._cells if is_last else self._loaded, self._updated
        cells = np.r_[kept.start : min(updated.start, kept.stop), max(updated.stop, kept.start) : kept.stop]
        images = self.axis.folded(cells) if self.axis.boundary is Boundary.REFLECT else cells
        return np.stack([cells, images], axis=1) - self._loaded.start

    def _runs(self, cells: range, origin: int, *breaks: int) -> list[Run]:
        axis, start, runs = self.axis, cells.start, []
        while start < cells.stop:
            slot, period = (start - self._loaded.start) % self.ring, start // axis.extent
            ends = (cells.stop, start + self.ring - slot, (period + 1) * axis.extent, *breaks)
            count = min(end for end in ends if end > start) - start
            first = int(axis.folded(np.array(start))) - origin
            if period % 2 and not axis.wraps:
                array = slice(first, first - count if first >= count else None, -1)
            else:
                array = slice(first, first + count)
            is_ghost = bool(period) and axis.boundary is Boundary.CONSTANT
            runs.append(Run(slice(slot, slot + count), array, is_ghost, start not in self._updated))
            start += count
        return runs
