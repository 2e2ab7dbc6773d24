"""Stacks of matrix products through cuBLAS. `cupy.matmul` would first make each stack contiguous."""

import itertools

import numpy as np

from daskmap.kernels.arrays import namespace
from daskmap.kernels.precision import takes_tf32
from daskmap.program.op import Array

_TYPES = {"f": "R_32F", "d": "R_64F", "F": "C_32F", "D": "C_64F"}
_INT_MAX = 2**31 - 1


def _column_major(stack: Array) -> tuple[bool, int]:
    """cuBLAS reads a row-major matrix as its transpose: whether it must undo that, and the leading dimension."""
    (rows, columns), (down, across) = stack.shape[-2:], (s // stack.itemsize for s in stack.strides[-2:])
    if columns == 1 or across == 1:
        return False, down if rows > 1 else columns
    return True, across


def matmul(left: Array, right: Array, out: Array) -> None:
    """`out[...] = left @ right`, where each matrix has a unit stride and `out` is contiguous."""
    cupy = namespace(gpu=True)
    loops, (m, n), k = out.shape[:-2], out.shape[-2:], left.shape[-1]
    (left_transposed, left_leading), (right_transposed, right_leading) = map(_column_major, (left, right))
    if out.dtype.char not in _TYPES or max(*out.shape, k, left_leading, right_leading) > _INT_MAX:
        out[...] = cupy.matmul(left, right)
        return

    stacks = [cupy.broadcast_to(stack, loops + stack.shape[-2:]) for stack in (left, right, out)]
    # One call covers the longest loop; Python walks the others.
    batched = max(range(len(loops)), key=loops.__getitem__, default=None)
    count = 1 if batched is None else loops[batched]
    steps = [0 if batched is None else stack.strides[batched] // out.itemsize for stack in stacks]
    walked = [range(1 if axis == batched else extent) for axis, extent in enumerate(loops)]

    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    name = _TYPES[out.dtype.char]
    stored_as = getattr(cupy.cuda.runtime, f"CUDA_{name}")
    computed_as = getattr(cublas, f"CUBLAS_COMPUTE_{name[2:]}{'_FAST_TF32' * takes_tf32(out.dtype)}")
    modes = [cublas.CUBLAS_OP_T if each else cublas.CUBLAS_OP_N for each in (right_transposed, left_transposed)]
    one, zero = np.ones((), out.dtype), np.zeros((), out.dtype)
    for at in itertools.product(*walked):
        a, b, c = (x.data.ptr + sum(i * s for i, s in zip(at, x.strides, strict=False)) for x in stacks)
        # In column-major terms, outᵀ = rightᵀ · leftᵀ.
        cublas.gemmStridedBatchedEx(
            handle, *modes, n, m, k,
            one.ctypes.data, b, stored_as, right_leading, steps[1], a, stored_as, left_leading, steps[0],
            zero.ctypes.data, c, stored_as, n, steps[2], count, computed_as, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
