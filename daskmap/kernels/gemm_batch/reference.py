"""`out[i] = alpha · op(a[i]) @ op(b[i]) + beta · c[i]`, by one call of the array library for each product.

This is the contract of the kernels beside it, and the path of large products and of other dtypes. `c` is `out`
itself or lies apart from it, as `a` and `b` do. Without `c`, `out` is not read.
"""

from collections.abc import Iterable

from daskmap.kernels.arrays import namespace_of
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, Packed
from daskmap.kernels.gemm_batch.shapes import Transposes


def multiply(
    numbers: Iterable[int], a: Matrices, b: Matrices, transposes: Transposes, scaling: Scaling, out: Packed
) -> None:
    xp, (alpha, beta, c) = namespace_of(out.data), scaling
    for n in numbers:
        left, right = (
            (x[n].T if is_transposed else x[n]).astype(out.dtype, copy=False)
            for x, is_transposed in zip((a, b), transposes, strict=True)
        )
        target = out[n]
        total = xp.matmul(left, right, out=target) if c is None else xp.matmul(left, right)
        if alpha != 1:
            xp.multiply(total, out.dtype.type(alpha), out=total)
        if c is not None:
            xp.add(total, xp.multiply(Packed(c, out.shapes)[n], out.dtype.type(beta), out=target), out=target)
