"""Sizes a CPU's blocks and tiles from its caches, and picks the steps of a pass."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from daskmap.kernels.stencil.domain import Domain
from daskmap.program.box import Shape

import os
E=lambda k,v: float(os.environ.get(k,v))
_ROW_BYTES = int(E("ROW",4096))
"""Long enough for the prefetchers, and short enough that the rows around a cell stay in the first cache."""
_COPY = E("COPY",12)
"""Operations that take as long as copying a cell in or out."""
_CALL = 1e6
"""Operations that take as long as Python does for one band."""
_DEGREES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_LEAST_BUFFERS = 1 << 20


class Caches(NamedTuple):
    """Bytes."""

    second: int = 1 << 19
    last: int = 1 << 24


@cache
def caches() -> Caches:
    """As Linux reports them, or else common sizes."""
    found = {
        int((each / "level").read_text()): int((each / "size").read_text().strip().removesuffix("K")) << 10
        for each in (size.parent for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    }
    return Caches(found[2], found[max(found)]) if 2 in found else Caches()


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
    radii, cell = domain.update.radius, arrays * domain.update.dtype.itemsize
    work = domain.update.operations + len(domain.update.taps) / 2 + 2
    # The buffers of all threads stay in the last cache, and take no more than the result, which the plan has counted.
    room = min(E("L3",.5)*cache_sizes.last, max(math.prod(shape) * domain.update.dtype.itemsize, _LEAST_BUFFERS)) / threads
    near = cache_sizes.second * E("L2",.5)
    longest = near // cell if shape[0] == 1 == len(shape) - 1 else _ROW_BYTES // domain.update.dtype.itemsize

    def rated(degree: int, inner: Shape) -> tuple[tuple[float, float], Sizes]:
        blocks = (min(threads // math.gcd(threads, math.prod(inner)), shape[0]), *inner)
        lengths = [-(-extent // count) for extent, count in zip(shape, blocks, strict=True)]
        halos = [
            degree * radius * (2 if axis.wraps or length < axis.extent // 2 else length < axis.extent)
            for axis, radius, length in zip(domain.axes, radii, lengths, strict=True)
        ]
        loaded = [length + halo for length, halo in zip(lengths, halos, strict=True)]
        side = (near / (loaded[-1] * cell)) ** (1 / (len(shape) - 1))
        tile = tuple(max(round(side - radius) // 4 * 4, 4) for radius in radii[:-1])
        plane, lag = math.prod(loaded[1:]) * cell, (degree + 1) * radii[0]
        band = max(int(room / plane - lag) // tile[0], 1) * tile[0]
        computed = math.prod(length + halo / 2 for length, halo in zip(lengths, halos, strict=True))
        copies = _COPY * (math.prod(loaded) * (arrays - 1) + math.prod(lengths)) + _CALL * -(-loaded[0] // band)
        cost = -(-math.prod(blocks) // threads) * (computed * work * steps + copies * -(-steps // degree))
        excess = min(band + lag, loaded[0]) * plane / room
        return (max(excess, 1), cost), Sizes(degree, blocks, band, tile)

    def counts(extent: int, least: int, most: int) -> list[int]:
        return sorted({min(least * times, extent) for times in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64) if times <= most})

    degree = degree or int(E("DEG",0))
    degrees = [min(degree, steps)] if degree else sorted({-(-steps // -(-steps // each)) for each in _DEGREES})
    across = [counts(extent, -(-extent // 256), 64) for extent in shape[1:-1]]
    along = counts(shape[-1], -(-shape[-1] // int(longest)), 8)
    options = (rated(each, inner) for each in degrees for inner in itertools.product(*across, along))
    return min(options, key=lambda option: option[0])[1]
