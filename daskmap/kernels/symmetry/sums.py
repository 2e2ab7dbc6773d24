"""The kernel of a sum of terms, each of which is a permuted tensor or a product of two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.symmetry.copies import BlockCopies
from daskmap.kernels.symmetry.places import TermBox
from daskmap.kernels.symmetry.products import ProductSchedule
from daskmap.kernels.symmetry.schedules import cached
from daskmap.kernels.symmetry.tiles import make_tile
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, DType
from daskmap.program.spans import Span
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.symmetry.terms import Term, pair_blocks


class WiredTerm(NamedTuple):
    """A term, and its place in an Op."""

    term: Term
    indices: tuple[int | None, ...]
    """The Op's index that runs over the phases of each of the term's, if it has several."""
    reads: tuple[Shape, ...]
    """For each factor, which of the Op's tiles are its own."""
    windows: tuple[Span, ...]
    """For each factor, how its last axis is read."""


@dataclass(frozen=True)
class SumTerms:
    """Its scalars are the terms' coefficients. The first indices of its box are the axes of the stored result."""

    result: BlockStructure
    terms: tuple[WiredTerm, ...]
    dtype: DType
    """The `copying_dtype` of the result."""

    def __call__(self, box: Box, *tiles: Array, scalars: Sequence[Any]) -> Array:
        gpu = on_gpu(tiles[0])
        operands = [as_contiguous(tile, self.dtype) for tile in tiles]
        lo = [each.start for each in box]
        hi = [each.stop for each in box]

        def add_terms(total: Array, blocks: range, held: range) -> None:
            for wired, scale in zip(self.terms, scalars, strict=True):
                phases = tuple(1 if index is None else len(box[index]) for index in wired.indices)
                windows = tuple(range(*span.segments(lo, hi)[0][0]) for span in wired.windows)
                schedule = cached(_schedule, TermBox(wired.term, phases, blocks, held, windows), self.dtype, gpu=gpu)
                schedule.add_into(total, scale, [[operands[read] for read in reads] for reads in wired.reads])

        return make_tile(self.result, box, self.dtype, gpu, add_terms)


class _PermuteSchedule:
    """The tables by which one device adds a permuted or broadcast tensor to a box."""

    def __init__(self, box: TermBox, gpu: bool) -> None:
        bands = box.term.result_bands(slice(box.blocks.start, box.blocks.stop))
        places = box.locate_factor(0, bands)
        extents = box.extents(bands, range(box.term.result.rank))
        target = box.locate_result(bands)
        self._by_read = {}
        for read in np.unique(places.reads[places.signs != 0]).tolist():
            own = (places.reads == read) & (places.signs != 0)
            source = places.within.select(own)
            self._by_read[read] = BlockCopies(extents[own], source, target.select(own), places.signs[own], gpu)
        self.nbytes = extents.nbytes + sum(copies.nbytes for copies in self._by_read.values())

    def add_into(self, total: Array, scale: Any, tiles: Sequence[Sequence[Array]]) -> None:
        for read, copies in self._by_read.items():
            copies(tiles[0][read], total, scale, adds=True)


class _NoSchedule:
    """That of a product which adds nothing to a box."""

    nbytes = 1024

    def add_into(self, total: Array, scale: Any, tiles: Sequence[Sequence[Array]]) -> None:
        pass


def _schedule(box: TermBox, dtype: DType, gpu: bool) -> _PermuteSchedule | ProductSchedule | _NoSchedule:
    if len(box.term.factors) == 1:
        return _PermuteSchedule(box, gpu)
    classes = pair_blocks(box.term).result_classes[box.blocks.start : box.blocks.stop]
    return ProductSchedule(box, dtype, gpu) if classes.max() >= 0 else _NoSchedule()
