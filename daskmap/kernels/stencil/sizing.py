"""Sizes a CPU's blocks and tiles from its caches, and picks the steps of a pass."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.rows import MOST_ROWS, padding
from daskmap.program.box import Shape

_ROW_BYTES = 4096
"""Long enough for the prefetchers, and short enough that the rows around a cell stay in the first cache."""
_LEAST_RINGS, _MOST_RINGS = 1 << 20, 5 << 20
"""Bytes of a thread's buffers. Larger ones are slower even within the last cache."""
_MEMORY, _CALL = 10, 1e6
"""Operations that take as long as a cell's trip to or from memory, and as Python does for one band."""
_DEGREES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Caches(NamedTuple):
    """Bytes for each processor."""

    second: int = 1 << 19
    third: int = 1 << 21


@cache
def caches() -> Caches:
    """As Linux reports them, or else common sizes."""
    shares = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, sharers = ((size.parent / name).read_text() for name in ("level", "shared_cpu_map"))
        total = int(size.read_text().strip().removesuffix("K")) << 10
        shares[int(level)] = total // max(int(sharers.replace(",", ""), 16).bit_count(), 1)
    return Caches(shares[2], shares.get(3, 0)) if shares.get(2) else Caches()


@dataclass(frozen=True, slots=True)
class Sizes:
    degree: int
    """The most steps in one pass."""
    blocks: Shape
    """Their count along each axis."""
    band: int
    tile: Shape
    """Along each axis but the innermost."""


@lru_cache(maxsize=256)
def sizes_for(
    domain: Domain, shape: Shape, arrays: int, steps: int, threads: int, cache_sizes: Caches, degree: int | None
) -> Sizes:
    """For a box of `shape`, and so many `arrays`: the grid's two buffers and the coefficients."""
    update, size = domain.update, domain.update.dtype.itemsize
    radii, cell, work = update.radius, arrays * size, update.work + 2
    cached = min(max(sum(cache_sizes), _LEAST_RINGS), _MOST_RINGS)
    planned = max(math.prod(shape) * size / threads, _LEAST_RINGS)  # A plan has room for one more result.

    def tile_for(row: int) -> Shape:
        """Half of the second cache holds the rows that it reads."""
        planes = [max(2 * radii[0], 4)] * (len(shape) == 3)
        rows = cache_sizes.second // (2 * row * cell * math.prod(n + 2 * radii[0] for n in planes)) - 2 * radii[-2]
        return *planes, max(rows // MOST_ROWS, 1) * MOST_ROWS

    def rated(degree: int, inner: Shape) -> tuple[tuple[float, float], Sizes]:
        blocks = (min(threads // math.gcd(threads, math.prod(inner)), shape[0]), *inner)
        lengths = [-(-extent // count) for extent, count in zip(shape, blocks, strict=True)]
        sides = (2 if axis.wraps else 2 - 2 / count for axis, count in zip(domain.axes, blocks, strict=True))
        halos = [round(degree * radius * each) for radius, each in zip(radii, sides, strict=True)]
        loaded = [length + halo for length, halo in zip(lengths, halos, strict=True)]
        row = max(loaded[-1] / cached, (loaded[-1] + padding(update)) / planned)
        tile, lag = tile_for(loaded[-1]), (degree + 1) * radii[0]
        plane = math.prod(loaded[1:-1]) * row * cell  # As a share of the room.
        band = max(int(1 / plane - lag) // tile[0], 1) * tile[0]
        computed = math.prod(n + halo * (1 - 1 / degree) / 2 for n, halo in zip(lengths, halos, strict=True))
        passing = _MEMORY * (math.prod(loaded) * (arrays - 1) + math.prod(lengths)) + _CALL * -(-loaded[0] // band)
        cost = -(-math.prod(blocks) // threads) * (computed * work * steps + passing * -(-steps // degree))
        return (max(min(band + lag, loaded[0]) * plane, 1), cost), Sizes(degree, blocks, band, tile)

    def counts(extent: int, longest: int, most: int) -> list[int]:
        return sorted({min(-(-extent // longest) * times, extent) for times in _MULTIPLES if times <= most})

    # A line has no rows to keep around, so its blocks fill the second cache.
    longest = cache_sizes.second // (2 * cell) if shape[:-1] == (1,) else _ROW_BYTES // size
    choices = [*(counts(extent, 256, 64) for extent in shape[1:-1]), counts(shape[-1], longest, 1 + (radii[-2] > 4))]
    choices[-1] += [min(threads * -(-choices[-1][0] // threads), shape[-1])] * (shape[0] < threads)
    degrees = [min(degree, steps)] if degree else sorted({-(-steps // -(-steps // each)) for each in _DEGREES})
    options = (rated(each, inner) for each in degrees for inner in itertools.product(*choices))
    return min(options, key=lambda option: option[0])[1]
