"""The kernel of a batch's Op, whose index runs over the elements of the results, end to end."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Packed
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.program.box import Box
from daskmap.program.op import Array, DType

_batch = lru_cache(maxsize=8)(Batch)


@dataclass(frozen=True, slots=True)
class Products:
    pairs: Pairs
    dtype: DType
    start: int = 0
    """The element at which the first result starts."""

    def part(self, box: Box) -> "Products":
        ends = np.searchsorted(self.pairs.results.offsets, [box[0].start - self.start, box[0].stop - self.start])
        return replace(self, pairs=self.pairs.part(*ends.tolist()), start=box[0].start)

    def __call__(self, box: Box, a: Array, b: Array, c: Array | None = None, *, scalars: tuple[Any, Any]) -> Array:
        alpha, beta = scalars
        batch = _batch(self.part(box).pairs, self.dtype, on_gpu(a))
        out = aligned_empty([len(box[0])], self.dtype, on_gpu(a))
        addend = None if c is None else Packed(c, batch.pairs.results).packed(self.dtype).data
        batch(Packed(a, batch.pairs.a), Packed(b, batch.pairs.b), Scaling(alpha, beta, addend), out)
        return out
