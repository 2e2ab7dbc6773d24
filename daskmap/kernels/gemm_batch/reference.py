"""Computes `out[i] = alpha · op(a[i]) @ op(b[i]) + beta · c[i]`, by one call of BLAS for each product.

This is the contract of the kernels beside it, and the path of large products and of other dtypes. `c` is `out`
itself or lies apart from it, as `a` and `b` do. Without `c`, `out` is not read.
"""

from collections.abc import Iterable

import numpy as np

from daskmap.kernels import cublas
from daskmap.kernels.arithmetic import combine, convert
from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Operand, PackedMatrices
from daskmap.kernels.gemm_batch.shapes import Transposes
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import copy
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array


def multiply(
    numbers: Iterable[int], a: Operand, b: Operand, transposes: Transposes, scaling: Scaling, out: PackedMatrices
) -> None:
    """Make the products that have these numbers, and leave the other results as they are."""
    gpu = on_gpu(out.data)
    has_c = scaling.c is not None
    alpha = beta = None
    if scaling.alpha != 1 or has_c:
        alpha = to_device(np.full((1, 1), scaling.alpha, out.dtype), gpu)
        beta = to_device(np.full((1, 1), scaling.beta, out.dtype), gpu)
    transposes_a, transposes_b = transposes
    for n in numbers:
        left = convert(a[n].T if transposes_a else a[n], out.dtype)
        right = convert(b[n].T if transposes_b else b[n], out.dtype)
        target = out[n]
        total = aligned_empty(target.shape, out.dtype, gpu) if has_c else target
        multiply_into(left, right, total)
        if scaling.alpha != 1:
            combine("multiply", total, alpha, out=total)
        if has_c:
            c = PackedMatrices(scaling.c, out.shapes)[n]
            combine("multiply", c, beta, out=target)
            combine("add", total, target, out=target)


def multiply_into(left: Array, right: Array, out: Array) -> None:
    """Set a contiguous matrix to the product of two."""
    if not on_gpu(out):
        np.matmul(left, right, out=out)
    elif working_dtype(out.dtype) == out.dtype:
        cublas.matmul(left, right, out)
    else:  # cuBLAS sums half precision into float32.
        wide = aligned_empty(out.shape, working_dtype(out.dtype), gpu=True)
        cublas.matmul(left, right, wide)
        copy(wide, out)
