"""Sizes a CPU's blocks and tiles from its caches, and picks the steps of a pass."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.rows import MAX_ROWS, padding
from daskmap.program.box import Shape

_ROW_BYTES = 4096
"""A row this long suits the prefetchers, and is short enough that the rows around a cell stay in the first cache."""
_MAX_PLANE_ROWS = 256
"""The most rows in each plane of a block, if the grid has three axes."""
_MIN_RING_BYTES = 1 << 20
_MAX_RING_BYTES = 5 << 20
"""The bounds on all the buffers of one thread. Larger ones are slower even within the last cache."""
_MEMORY_COST = 10
"""The operations that take as long as a cell's trip to or from memory."""
_BAND_COST = 1e6
"""The operations that take as long as Python does for one band."""
_DEGREES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
"""The counts of blocks to try along an axis, as multiples of the fewest."""


class Caches(NamedTuple):
    """One processor's share of the second-level and third-level caches, in bytes."""

    second: int = 1 << 19
    third: int = 1 << 21


@cache
def caches() -> Caches:
    """Return the sizes that Linux reports, or else common ones."""
    shares = {}
    for size_file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level = int(size_file.with_name("level").read_text())
        cpu_mask = size_file.with_name("shared_cpu_map").read_text().replace(",", "")
        sharers = int(cpu_mask, 16).bit_count()
        kibibytes = int(size_file.read_text().strip().removesuffix("K"))
        shares[level] = (kibibytes << 10) // max(sharers, 1)
    return Caches(shares[2], shares.get(3, 0)) if shares.get(2) else Caches()


@dataclass(frozen=True, slots=True)
class Sizes:
    """How the passes of a sweep are cut. `skewing.py` says what blocks, bands and tiles are."""

    degree: int
    """The most steps in one pass."""
    blocks: Shape
    """The number of blocks along each axis."""
    band: int
    """The length of a band along the first axis."""
    tile: Shape
    """The length of a tile along each axis but the innermost."""


@lru_cache(maxsize=256)
def sizes_for(
    domain: Domain, shape: Shape, arrays: int, steps: int, threads: int, cache_sizes: Caches, degree: int | None
) -> Sizes:
    """Return the sizes that should be fastest on a box of `shape`, of those whose buffers fit.

    `arrays` counts the grid's two buffers and the coefficients.
    """
    model = _SizingModel(domain, shape, arrays, steps, threads, cache_sizes)
    degrees = [min(degree, steps)] if degree else _even_degrees(steps)
    options = itertools.product(degrees, model.block_grids())
    estimates = (model.estimate(each, blocks) for each, blocks in options)
    return min(estimates, key=lambda each: (each.overflow, each.cost)).sizes


def _even_degrees(steps: int) -> list[int]:
    """Return the degrees to try, each lowered as far as it can be without another pass."""
    pass_counts = {-(-steps // degree) for degree in _DEGREES}
    return sorted({-(-steps // passes) for passes in pass_counts})


def _block_counts(extent: int, longest: int, most_multiple: int) -> list[int]:
    """Return the counts of blocks to try along one axis, so that none is longer than `longest`."""
    fewest = -(-extent // longest)
    return sorted({min(fewest * multiple, extent) for multiple in _MULTIPLES if multiple <= most_multiple})


class _Estimate(NamedTuple):
    sizes: Sizes
    overflow: float
    """The size of a thread's buffers over their budget, or 1 if they fit."""
    cost: float
    """The time of the busiest thread, in operations."""


class _SizingModel:
    """Lists the ways to cut one sweep into blocks, and estimates the memory and the time of each."""

    def __init__(
        self, domain: Domain, shape: Shape, arrays: int, steps: int, threads: int, cache_sizes: Caches
    ) -> None:
        self._domain = domain
        self._shape = shape
        self._arrays = arrays
        self._steps = steps
        self._threads = threads
        self._second_cache = cache_sizes.second
        self._radii = domain.update.radius
        self._itemsize = domain.update.dtype.itemsize
        self._cell_bytes = arrays * self._itemsize
        self._padding = padding(domain.update)
        # A thread's buffers have two budgets: its caches, and its part of the one more result that a plan allows for.
        self._cache_budget = min(max(sum(cache_sizes), _MIN_RING_BYTES), _MAX_RING_BYTES)
        self._plan_budget = max(math.prod(shape) * self._itemsize / threads, _MIN_RING_BYTES)

    def block_grids(self) -> list[Shape]:
        """Return the counts of blocks to try. The first axis is cut only to share the blocks evenly among threads."""
        middle_counts = [_block_counts(extent, _MAX_PLANE_ROWS, _MULTIPLES[-1]) for extent in self._shape[1:-1]]
        grids = []
        for across in itertools.product(*middle_counts, self._innermost_counts()):
            along_stream = self._threads // math.gcd(self._threads, math.prod(across))
            grids.append((min(along_stream, self._shape[0]), *across))
        return grids

    def _innermost_counts(self) -> list[int]:
        # A line has no rows to keep around, so its blocks fill the second cache.
        if self._shape[:-1] == (1,):
            longest = self._second_cache // (2 * self._cell_bytes)
        else:
            longest = _ROW_BYTES // self._itemsize
        reads_many_rows = self._radii[-2] > 4
        counts = _block_counts(self._shape[-1], longest, most_multiple=2 if reads_many_rows else 1)
        if self._shape[0] < self._threads:
            for_each_thread = -(-counts[0] // self._threads)
            counts.append(min(self._threads * for_each_thread, self._shape[-1]))
        return counts

    def estimate(self, degree: int, blocks: Shape) -> _Estimate:
        """Choose the tile and the band for this degree and these blocks, and rate the outcome."""
        written = [-(-extent // count) for extent, count in zip(self._shape, blocks, strict=True)]
        halos = self._halos(degree, blocks)
        loaded = [length + halo for length, halo in zip(written, halos, strict=True)]
        tile = self._tile(loaded[-1])

        # A ring holds a band and the planes by which the last step lags. The band takes what is left of the budget.
        lag = (degree + 1) * self._radii[0]
        plane_share = self._plane_share(loaded)
        tiles_in_band = max(int(1 / plane_share - lag) // tile[0], 1)
        band = tiles_in_band * tile[0]
        overflow = max(min(band + lag, loaded[0]) * plane_share, 1)

        # The halo shrinks with each step of a pass, so on average about half of it is computed.
        computed = math.prod(n + halo * (1 - 1 / degree) / 2 for n, halo in zip(written, halos, strict=True))
        step_cost = computed * (self._domain.update.work + 2)
        cells_moved = math.prod(loaded) * (self._arrays - 1) + math.prod(written)
        bands = -(-loaded[0] // band)
        pass_cost = _MEMORY_COST * cells_moved + _BAND_COST * bands
        passes = -(-self._steps // degree)
        blocks_per_thread = -(-math.prod(blocks) // self._threads)
        cost = blocks_per_thread * (step_cost * self._steps + pass_cost * passes)
        return _Estimate(Sizes(degree, blocks, band, tile), overflow, cost)

    def _halos(self, degree: int, blocks: Shape) -> list[int]:
        """Return, along each axis, the cells that an average block loads beyond those that it writes."""
        halos = []
        for axis, radius, count in zip(self._domain.axes, self._radii, blocks, strict=True):
            sides = 2 if axis.wraps else 2 - 2 / count
            halos.append(round(degree * radius * sides))
        return halos

    def _plane_share(self, loaded: list[int]) -> float:
        """Return the share of the tighter budget that one plane of all the buffers takes."""
        of_caches = loaded[-1] / self._cache_budget
        of_plan = (loaded[-1] + self._padding) / self._plan_budget
        return math.prod(loaded[1:-1]) * max(of_caches, of_plan) * self._cell_bytes

    def _tile(self, row_length: int) -> Shape:
        """Return the tile for which half of the second cache holds the rows that it reads."""
        planes = [max(2 * self._radii[0], 4)] if len(self._shape) == 3 else []
        planes_read = math.prod(count + 2 * self._radii[0] for count in planes)
        rows_read = self._second_cache // (2 * row_length * self._cell_bytes * planes_read)
        rows = rows_read - 2 * self._radii[-2]
        return *planes, max(rows // MAX_ROWS, 1) * MAX_ROWS
