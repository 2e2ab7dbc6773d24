"""Multiplies many small matrices of unequal sizes, after Li, Liang, Yan, Jia and Li (PPoPP 2019).

`reference.py` has the contract. Callers check the arguments.

Each result is cut into *tiles*, which here are a kernel's units of work, and the tiles are put into groups. One
generated kernel walks the tables of products, tiles and groups. For a GPU, `tiling.py` and `batching.py` make the
tables, `selection.py` picks their policy, and `persistent.py` is the kernel. For a CPU, `cpu.py` and `microkernels.py`
do the same, on as many threads as BLAS is allowed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from daskmap.kernels.codegen.cpu import can_generate
from daskmap.kernels.gemm_batch import cpu, cuda, reference
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, Operand, PackedMatrices
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.program.op import Array, DType

KERNEL_DTYPES = "fdFD"
"""The character codes of the dtypes that have generated kernels."""

BatchKernel = cpu.CpuKernel | cuda.CudaKernel


def make_kernel(pairs: Pairs, products: Array, dtype: DType, gpu: bool) -> BatchKernel:
    """Return a kernel, for the current GPU or for the CPU, that multiplies the pairs whose numbers are `products`."""
    return cuda.CudaKernel(pairs, products, dtype) if gpu else cpu.CpuKernel(pairs, products, dtype)


class Batch:
    """A batch of products, scheduled for its shapes, its dtype and a kind of device.

    One generated kernel makes all the small products. Each of the others is a call of BLAS or cuBLAS.
    """

    def __init__(self, pairs: Pairs, dtype: DType, gpu: bool) -> None:
        self.pairs = pairs
        self.dtype = dtype
        self._gpu = gpu
        has_result = pairs.m * pairs.n > 0
        has_kernel = dtype.char in KERNEL_DTYPES and can_generate(gpu)
        is_large = cuda.is_large if gpu else cpu.is_large
        is_small = has_kernel & ~is_large(pairs.m, pairs.n, pairs.k, dtype)
        small = np.flatnonzero(has_result & is_small)
        self._large = np.flatnonzero(has_result & ~is_small).tolist()
        self._kernel = make_kernel(pairs, small, dtype, gpu) if len(small) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Have a copy schedule itself anew, since a kernel holds the addresses of its tables."""
        return Batch, (self.pairs, self.dtype, self._gpu)

    def __call__(self, a: Operand, b: Operand, scaling: Scaling, out: Array) -> None:
        """Write the results end to end into `out`, which is flat and contiguous."""
        if self._kernel:
            self._kernel(a.locate(self.dtype), b.locate(self.dtype), scaling, out)
        if self._large:
            results = PackedMatrices(out, self.pairs.results)
            reference.multiply(self._large, a, b, self.pairs.transposes, scaling, results)

    def bind_launch(self, a: Matrices, b: Matrices, out: Array) -> Callable[[], None] | None:
        """Return the unscaled call with its arguments bound, or None unless it is one GPU launch on these arrays."""
        are_in_place = all(isinstance(each, PackedMatrices) and each.pack(self.dtype) is each for each in (a, b))
        if not isinstance(self._kernel, cuda.CudaKernel) or self._large or not are_in_place:
            return None
        return self._kernel.bind(a.locate(self.dtype), b.locate(self.dtype), Scaling(), out)
