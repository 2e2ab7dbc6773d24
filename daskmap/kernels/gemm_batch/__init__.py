"""Many small matrix products of unequal sizes, after Li, Liang, Yan, Jia and Li (PPoPP 2019).

`reference.py` has the contract. Callers check the arguments.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskmap.kernels.codegen.cpu import is_affordable
from daskmap.kernels.gemm_batch import cpu, cuda, reference
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, Packed
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.program.op import Array, DType

GENERATED = "fdFD"
"""The dtypes that have kernels."""


class Batch:
    """What depends on the shapes, the dtype and the kind of device alone."""

    def __init__(self, pairs: Pairs, dtype: DType, gpu: bool) -> None:
        self.pairs, self.dtype, self._gpu, backend = pairs, dtype, gpu, cuda if gpu else cpu
        has_result = pairs.m * pairs.n > 0
        has_kernel = dtype.char in GENERATED and is_affordable(gpu)
        is_small = has_kernel & ~backend.suits_blas(pairs.m, pairs.n, pairs.k, dtype)
        small, self._large = np.flatnonzero(has_result & is_small), np.flatnonzero(has_result & ~is_small).tolist()
        self._kernel = backend.Kernel(pairs, small, dtype) if len(small) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel holds the addresses of its tables, so a copy is scheduled anew."""
        return Batch, (self.pairs, self.dtype, self._gpu)

    def __call__(self, a: Matrices, b: Matrices, scaling: Scaling, out: Array) -> None:
        """`out` is flat and contiguous."""
        if self._kernel:
            self._kernel(a.located(self.dtype), b.located(self.dtype), scaling, out)
        if self._large:
            reference.multiply(self._large, a, b, self.pairs.transposes, scaling, Packed(out, self.pairs.results))

    def single_launch(self, a: Matrices, b: Matrices, out: Array) -> Callable[[], None] | None:
        """The unscaled call, if it is one launch on a GPU that reads these very arrays."""
        are_in_place = all(isinstance(each, Packed) and each.packed(self.dtype) is each for each in (a, b))
        if not isinstance(self._kernel, cuda.Kernel) or self._large or not are_in_place:
            return None
        return self._kernel.bound(a.located(self.dtype), b.located(self.dtype), Scaling(), out)
