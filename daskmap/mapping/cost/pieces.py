"""Counts the pieces along a span that does not read its axes as they lie: a slice, a roll, a join or a reshape.

The cuts of its boxes and those of the tensor's tiles need have nothing in common, and the work may fall on a few of
either. So this intersects a sample of real boxes with the tiles, which it takes to be cut evenly.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from daskmap.mapping.space.grids import Floats, Grids, distinct_columns
from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.op import Index, Op
from daskmap.program.spans import Interval, Span

_SAMPLE_FRACTIONS = np.arange(8) * (math.sqrt(5) - 1) / 2 % 1
"""Where the sampled boxes lie. Multiples of the golden ratio are spread evenly, and fall in step with no grid."""


class SpanPieces(NamedTuple):
    """About how many pieces there are along one span in one pass."""

    of_busiest_device: Floats
    of_busiest_tile: Floats


def is_irregular(span: Span, shape: Shape, op: Op) -> bool:
    """Return whether the span's pieces need a sample. `shape` is that of the axes that it covers."""
    if span.is_halo or span.items is not None or not (math.prod(shape) and op.points):
        return False
    extents = tuple(op.indices[index].extent for index in span.indices)
    return not (span.is_identity and shape == (extents or (1,)))


def sample_pieces(span: Span, shape: Shape, tile_counts: Ints, grids: Grids) -> SpanPieces:
    """Return the counts for each pair of a tiling and a mapping. `tile_counts` has a row for each axis of the span."""
    # Few of the tilings and of the mappings differ along one span.
    tilings = tile_counts.reshape(len(shape), -1)
    first_tilings, which_tiling = distinct_columns(tilings)
    indices = list(span.indices)
    first_cuts, which_cuts = _distinct_cuts(grids, indices)
    pairs = which_tiling.reshape(tile_counts.shape[1:]), which_cuts

    # These arrays have the axes (sample, tiling, cuts).
    tiles = tilings[:, first_tilings, None]
    lo, hi, box_count = _sample_boxes(span, grids.op, grids.cuts[:, first_cuts])
    pieces = np.zeros((len(_SAMPLE_FRACTIONS), len(first_tilings), len(first_cuts)))
    for segment in span.segments(lo, hi):
        pieces += math.prod(map(_tiles_touched, segment, shape, tiles))

    mean = pieces.mean(axis=0)
    further_boxes = np.minimum(grids.rounds[indices].prod(axis=0), box_count[which_cuts]) - 1
    of_busiest_device = pieces.max(axis=0)[pairs] + further_boxes * mean[pairs]
    of_busiest_tile = mean * box_count * _largest_share(span, grids.op, shape, tiles)
    return SpanPieces(of_busiest_device, np.maximum(of_busiest_tile, 1)[pairs])


def _distinct_cuts(grids: Grids, indices: list[int]) -> tuple[Ints, Ints]:
    """Return a mapping for each distinct way to cut these indices, and which of those ways each mapping takes."""
    if not indices:
        return np.zeros(1, np.int64), np.zeros(len(grids), np.int64)
    return distinct_columns(grids.cuts[indices])


def _sample_boxes(span: Span, op: Op, cuts: Ints) -> tuple[dict[int, Ints], dict[int, Ints], Ints]:
    """Return the bounds of a sample of the boxes that read anything, and how many such boxes there are."""
    lo = {}
    hi = {}
    box_count = np.ones(cuts.shape[1], np.int64)
    fractions = _SAMPLE_FRACTIONS[:, None, None]
    for number in span.indices:
        index = op.indices[number]
        parts = cuts[number]
        reading = span.reading_range(index.extent)
        first = _part_at(reading[0], index, parts)
        count = _part_at(reading[-1], index, parts) - first + 1
        # What is left of each fraction places the box along the next index.
        offsets, fractions = np.divmod(fractions * count, 1)
        position = first + offsets.astype(np.int64)
        lo[number] = index.cut(position, parts)
        hi[number] = index.cut(position + 1, parts)
        box_count = box_count * count
    return lo, hi, box_count


def _part_at(point: Any, index: Index, parts: Ints) -> Ints:
    """Return the part in which a point lies, if the index is cut evenly into so many."""
    return ((point // index.grain + 1) * parts - 1) // index.units


def _tiles_touched(interval: Interval, extent: int, tiles: Ints) -> Ints:
    """Return how many of an axis's tiles have an element of the interval."""
    start, stop, step = interval
    elements = np.maximum(-((start - stop) // step), 0)
    axis = Index("", extent)
    spanned = _part_at(stop - 1, axis, tiles) - _part_at(start, axis, tiles) + 1
    return np.clip(spanned, 0, elements)


def _largest_share(span: Span, op: Op, shape: Shape, tiles: Ints) -> Floats:
    """Return the largest fraction of all that the span reads that lies in one tile."""
    reading = (span.reading_range(op.indices[index].extent) for index in span.indices)
    elements_read = math.prod(map(len, reading))
    longest_tile = math.prod(np.ceil(extent / count) for extent, count in zip(shape, tiles, strict=True))
    return np.minimum(np.ceil(longest_tile / span.stride) / elements_read, 1)
