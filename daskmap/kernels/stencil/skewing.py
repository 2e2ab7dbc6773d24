"""Cuts one pass of a CPU over a grid into blocks, bands and time-skewed tiles, as tables and lists of copies.

A *block* is one thread's job. It overlaps its neighbours by what its cells depend on, so blocks never wait for each
other. It streams along the first axis, a *band* at a time, through two ring buffers. A band is cut into *tiles* that
fit the second cache. Each tile takes all the steps of the pass, and moves back by the radius at each, which keeps what
it reads finished and not yet overwritten (Wonnacott, 2000).

Everything here concerns one axis. The blocks, bands and tiles of a grid are Cartesian products of those of its axes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daskmap.kernels.stencil.domain import Boundary, GridAxis
from daskmap.program.items import Ints


class CellRun(NamedTuple):
    """Cells that are neighbours both in a buffer and in an array, so that one copy moves them."""

    buffer: slice
    array: slice
    is_ghost: bool
    """Whether they lie beyond a constant boundary. Coefficients then come from their mirror image."""
    is_frozen: bool
    """Whether they lie outside the updated cells. Only the runs of an outer axis are cut so that all or none do."""


@dataclass(frozen=True, slots=True)
class Band:
    """One band's part of an outer axis: what to copy into the buffers, to compute, and to copy out."""

    loads: list[CellRun]
    tiles: Ints
    """By tile and step, the first position and the last plus one."""
    stores: list[CellRun]


class AxisCut:
    """One block's part of one axis.

    *Cells* count from the start of the grid, and *positions* from the first cell that the block loads.
    """

    def __init__(self, axis: GridAxis, radius: int, cells: range, origin: int, steps: int, band: int | None) -> None:
        """The block writes `cells` to a target that starts at the cell `origin`. Only a streamed axis has a `band`."""
        self.axis = axis
        self.radius = radius
        self._written = cells
        self._origin = origin

        first_needed = cells.start - radius * steps
        end_needed = cells.stop + radius * steps
        if axis.wraps:
            self._loaded = range(first_needed, end_needed)
            self._updated = self._loaded
        else:
            ghosts = 0 if axis.boundary is Boundary.FIXED else radius
            self._loaded = range(max(first_needed, -ghosts), min(end_needed, axis.extent + ghosts))
            self._updated = axis.updated
        self.has_ghosts = self._loaded.start < 0 or self._loaded.stop > axis.extent
        self.has_constant_ghosts = self.has_ghosts and axis.boundary is Boundary.CONSTANT

        # Each step computes what the later ones read, which is a radius less on each side than the step before.
        reaches = radius * np.arange(steps - 1, -1, -1)
        needed = np.stack([cells.start - reaches, cells.stop + reaches], axis=1)
        changing = needed.clip(self._updated.start, self._updated.stop)
        self.computed = changing.clip(self._loaded.start, self._loaded.stop) - self._loaded.start
        """For each step, the first position and the last plus one."""

        self._band_length = band or len(self._loaded)
        self.ring_length = min(self._band_length + (steps + 1) * radius, len(self._loaded))
        """The number of positions that a buffer holds."""
        self._bands_by_tile: dict[int, list[Band]] = {}

    def _loaded_cells(self) -> Ints:
        return np.arange(self._loaded.start, self._loaded.stop)

    def grid_indices(self) -> Ints:
        """Return where the grid has each position."""
        return self.axis.fold(self._loaded_cells())

    def target_indices(self) -> Ints:
        """Return where the target has each position, or would have if it were long enough."""
        return self._loaded_cells() - self._origin

    def ring_indices(self) -> Ints:
        """Return where a buffer has each position. Beyond a mirror, that is where it has the image."""
        cells = self.grid_indices() if self.axis.boundary is Boundary.REFLECT else self._loaded_cells()
        return (cells - self._loaded.start) % self.ring_length

    def bands(self, tile: int) -> list[Band]:
        """Return the bands of an outer axis, with tiles of that length."""
        if tile not in self._bands_by_tile:
            # The last band reaches so far that its last step, which lags the most, finishes the written cells.
            steps = len(self.computed)
            end = max(self._written.stop + self.radius * steps, self._loaded.stop)
            edges = [*self._loaded[:: self._band_length], end]
            bands = [self._make_band(start, stop, tile) for start, stop in itertools.pairwise(edges)]
            self._bands_by_tile[tile] = bands
        return self._bands_by_tile[tile]

    def _make_band(self, start: int, stop: int, tile: int) -> Band:
        skews = self.radius * np.arange(1, len(self.computed) + 1)
        edges = np.r_[start:stop:tile, stop] - self._loaded.start
        unskewed = np.stack([edges[:-1], edges[1:]], axis=1)
        skewed = unskewed[:, None] - skews[:, None]
        tiles = skewed.clip(self.computed[:, :1], self.computed[:, 1:])

        lag = skews[-1]
        loaded = range(start, min(stop, self._loaded.stop))
        finished = range(max(start - lag, self._written.start), min(stop - lag, self._written.stop))
        breaks = (self._updated.start, self._updated.stop)
        loads = self._split_into_runs(loaded, 0, breaks)
        stores = self._split_into_runs(finished, self._origin, breaks)
        return Band(loads, tiles, stores)

    @cached_property
    def row_runs(self) -> tuple[list[CellRun], list[CellRun]]:
        """The loads and the stores of the innermost axis, which has no bands."""
        loads = self._split_into_runs(self._loaded, 0)
        stores = self._split_into_runs(self._written, self._origin)
        return loads, stores

    def fixups(self, is_last: bool = False) -> Ints:
        """Return the positions of the innermost axis that are not to be updated, each with that of its true value.

        `is_last` is for a step that writes the target itself, which has only the written cells.
        """
        row = self._written if is_last else self._loaded
        before = slice(row.start, min(self._updated.start, row.stop))
        after = slice(max(self._updated.stop, row.start), row.stop)
        cells = np.r_[before, after]
        images = self.axis.fold(cells) if self.axis.boundary is Boundary.REFLECT else cells
        return np.stack([cells, images], axis=1) - self._loaded.start

    def _split_into_runs(self, cells: range, origin: int, breaks: Sequence[int] = ()) -> list[CellRun]:
        """Cut the cells where the ring wraps, where they pass an end of the grid, and at the `breaks`.

        The array that they are copied from or to starts at the cell `origin`.
        """
        axis = self.axis
        runs = []
        start = cells.start
        while start < cells.stop:
            in_ring = (start - self._loaded.start) % self.ring_length
            image = start // axis.extent  # The grid itself is image 0, and its copies or reflections lie around it.
            ring_end = start + self.ring_length - in_ring
            image_end = (image + 1) * axis.extent
            ends = (cells.stop, ring_end, image_end, *breaks)
            count = min(end for end in ends if end > start) - start
            first = int(axis.fold(np.array(start))) - origin
            is_reversed = image % 2 and not axis.wraps
            if is_reversed:
                in_array = slice(first, first - count if first >= count else None, -1)
            else:
                in_array = slice(first, first + count)
            is_ghost = image != 0 and axis.boundary is Boundary.CONSTANT
            is_frozen = start not in self._updated
            runs.append(CellRun(slice(in_ring, in_ring + count), in_array, is_ghost, is_frozen))
            start += count
        return runs
