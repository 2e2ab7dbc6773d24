"""Cuts one pass of a CPU over a grid into blocks, bands and time-skewed tiles, as tables and lists of copies.

A *block* is one thread's job. It overlaps its neighbours by what its cells depend on, so blocks never wait for each
other. It streams along the first axis, a *band* at a time, through two ring buffers. A band is cut into *tiles* that
fit the second cache. Each tile takes all the steps of the pass, and moves back by the radius at each, which keeps what
it reads finished and not yet overwritten (Wonnacott, 2000). Everything here concerns one axis: the rest is products.
"""

import itertools
from dataclasses import dataclass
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
    """By tile and step, the first position and the last plus one, counted from the block's first."""
    stores: list[Run]


class Cut:
    """One block's part of one axis."""

    def __init__(self, axis: Axis, radius: int, cells: range, steps: int) -> None:
        self._axis, self._radius, self._cells = axis, radius, cells
        reach = radius * np.arange(steps, -1, -1)
        lo, hi = cells.start - reach, cells.stop + reach
        if axis.wraps:
            self._loaded, self._updated = range(lo[0], hi[0]), range(lo[0], hi[0])
        else:
            self._loaded, self._updated = range(max(lo[0], -radius), min(hi[0], axis.extent + radius)), axis.updated
        self._computed = np.stack([lo, hi], axis=1)[1:].clip(self._updated.start, self._updated.stop)

    def __len__(self) -> int:
        return len(self._loaded)

    def slots(self, ring: int) -> Ints:
        """Where a ring of so many slots has each position. Beyond a mirror, that is where it has the image."""
        positions = self._positions(self._loaded)
        if self._axis.boundary is Boundary.REFLECT:
            positions = self._axis.folded(positions)
        return (positions - self._loaded.start) % ring

    def ring_for(self, band: int) -> int:
        return min(band + (len(self._computed) + 1) * self._radius, len(self))

    def bands(self, length: int, tile: int, origin: int) -> list[Band]:
        """`origin` is the position of the target's first cell."""
        loaded, cells, ring = self._loaded, self._cells, self.ring_for(length)
        skews = self._radius * np.arange(1, len(self._computed) + 1)[:, None]
        lag, bands = int(skews[-1, 0]), []
        starts = range(loaded.start, loaded.stop, length)
        for start, stop in itertools.pairwise([*starts, max(cells.stop + lag, loaded.stop)]):
            edges = np.r_[start:stop:tile, stop]
            tiles = np.stack([edges[:-1], edges[1:]], axis=1)[:, None] - skews
            tiles = tiles.clip(self._computed[:, :1], self._computed[:, 1:]) - loaded.start
            done = range(max(start - lag, cells.start), min(stop - lag, cells.stop))
            bands.append(Band(self.runs(range(start, min(stop, loaded.stop)), ring), tiles, self.runs(done, ring, origin)))
        return bands

    def columns(self, lanes: int) -> tuple[int, Ints]:
        """For the innermost axis: a margin that aligns the first cell to change, and each step's whole vectors."""
        cells = self._computed - self._loaded.start
        margin = -int(cells[0, 0]) % lanes + -(-self._radius // lanes) * lanes
        return margin, np.stack([(cells[:, 0] + margin) // lanes, -(-(cells[:, 1] + margin) // lanes)], axis=1) * lanes

    def mends(self) -> Ints:
        """For the innermost axis: the cells that are not to be updated, each with the place of its true value."""
        positions = self._positions(self._loaded)
        cells = np.flatnonzero(self._is_frozen(positions))
        return np.stack([cells, self.slots(len(self))[cells]], axis=1)

    def runs(self, cells: range, ring: int, origin: int = 0) -> list[Run]:
        axis, updated, runs = self._axis, self._updated, []
        start = cells.start
        while start < cells.stop:
            slot, period = (start - self._loaded.start) % ring, start // axis.extent
            ends = (cells.stop, start + ring - slot, (period + 1) * axis.extent, updated.start, updated.stop)
            count = min(end for end in ends if end > start) - start
            first = int(axis.folded(np.array(start))) - origin
            if period % 2 and not axis.wraps:
                array = slice(first, first - count if first >= count else None, -1)
            else:
                array = slice(first, first + count)
            is_ghost = bool(period) and axis.boundary is Boundary.CONSTANT
            runs.append(Run(slice(slot, slot + count), array, is_ghost, start not in updated))
            start += count
        return runs

    def whole(self, origin: int) -> tuple[list[Run], list[Run]]:
        """The loads and the stores of an axis that does not stream."""
        return self.runs(self._loaded, len(self)), self.runs(self._cells, len(self), origin)

    def _is_frozen(self, positions: Ints) -> np.ndarray:
        return (positions < self._updated.start) | (positions >= self._updated.stop)

    @staticmethod
    def _positions(cells: range) -> Ints:
        return np.arange(cells.start, cells.stop)
