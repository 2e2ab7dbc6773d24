"""Defines the kernel of a batch's Op, whose index runs over the elements of the results, end to end."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import PackedMatrices
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.program.box import Box
from daskmap.program.op import Array, DType

_cached_batch = lru_cache(maxsize=8)(Batch)


@dataclass(frozen=True, slots=True)
class Products:
    """The kernel of some consecutive products of a batch. Each operand's tile holds its matrices end to end."""

    pairs: Pairs
    dtype: DType
    start: int = 0
    """The element at which the first result starts."""

    def part(self, box: Box) -> "Products":
        """Return the kernel of only those products whose results are in the box."""
        elements = box[0]
        bounds = [elements.start - self.start, elements.stop - self.start]
        start, stop = np.searchsorted(self.pairs.results.offsets, bounds).tolist()
        return replace(self, pairs=self.pairs.part(start, stop), start=elements.start)

    def __call__(self, box: Box, a: Array, b: Array, c: Array | None = None, *, scalars: tuple[Any, Any]) -> Array:
        alpha, beta = scalars
        batch = _cached_batch(self.part(box).pairs, self.dtype, on_gpu(a))
        out = aligned_empty([len(box[0])], self.dtype, on_gpu(a))
        addend = None if c is None else PackedMatrices(c, batch.pairs.results).pack(self.dtype).data
        batch(PackedMatrices(a, batch.pairs.a), PackedMatrices(b, batch.pairs.b), Scaling(alpha, beta, addend), out)
        return out
