"""Stacks of matrix products through cuBLAS. `cupy.matmul` would first make each stack contiguous."""

import itertools
import math

import numpy as np

from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import namespace
from daskmap.kernels.formula import fill
from daskmap.kernels.precision import takes_tf32
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import blocks, grow_block, slices_of, whole
from daskmap.program.op import Array

_TYPES = {"e": "R_16F", "E": "R_16BF", "f": "R_32F", "d": "R_64F", "F": "C_32F", "D": "C_64F"}
"""By NumPy's character for each dtype. That of bfloat16 is E."""
_INT_MAX = 2**31 - 1
_SLAB = 1 << 22
"""Elements. CuPy's kernel for integers takes at most 65,535 · 128 rows, and indexes with 32 bits."""


def _column_major(stack: Array) -> tuple[bool, int]:
    """cuBLAS reads a row-major matrix as its transpose: whether it must undo that, and the leading dimension."""
    (rows, columns), (down, across) = stack.shape[-2:], (s // stack.itemsize for s in stack.strides[-2:])
    if columns == 1 or across == 1:
        return False, down if rows > 1 else columns
    return True, across


def _suits_cublas(stack: Array) -> bool:
    """Whether each matrix has contiguous rows or columns that do not overlap, and extents of 32 bits."""
    is_transposed, leading = _column_major(stack)
    length, step = (each[-2 if is_transposed else -1] for each in (stack.shape, stack.strides))
    is_dense = (length == 1 or step == stack.itemsize) and leading >= length
    return stack.dtype.char in _TYPES and is_dense and min(stack.shape) > 0 and max(*stack.shape, leading) <= _INT_MAX


def matmul(left: Array, right: Array, out: Array) -> None:
    """`out[...] = left @ right`, for stacks of one rank. `out` is contiguous.

    The operands have its dtype. Or else it is float32 and they have half precision, which takes the tensor cores.
    """
    if not all(map(_suits_cublas, (left, right, out))):
        _matmul_in_slabs(left, right, out)
        return
    cupy = namespace(gpu=True)
    loops, (m, n), k = out.shape[:-2], out.shape[-2:], left.shape[-1]
    (left_transposed, left_leading), (right_transposed, right_leading) = map(_column_major, (left, right))
    stacks = [cupy.broadcast_to(stack, loops + stack.shape[-2:]) for stack in (left, right, out)]
    # One call covers the longest loop; Python walks the others.
    batched = max(range(len(loops)), key=loops.__getitem__, default=None)
    count = 1 if batched is None else loops[batched]
    steps = [0 if batched is None else stack.strides[batched] // stack.itemsize for stack in stacks]
    walked = [range(1 if axis == batched else extent) for axis, extent in enumerate(loops)]

    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    name = _TYPES[out.dtype.char]
    given_as, stored_as = (getattr(cupy.cuda.runtime, f"CUDA_{_TYPES[each.dtype.char]}") for each in (left, out))
    computed_as = getattr(cublas, f"CUBLAS_COMPUTE_{name[2:]}{'_FAST_TF32' * takes_tf32(left.dtype)}")
    modes = [cublas.CUBLAS_OP_T if each else cublas.CUBLAS_OP_N for each in (right_transposed, left_transposed)]
    one, zero = np.ones((), out.dtype), np.zeros((), out.dtype)
    for at in itertools.product(*walked):
        a, b, c = (x.data.ptr + sum(i * s for i, s in zip(at, x.strides, strict=False)) for x in stacks)
        # In column-major terms, outᵀ = rightᵀ · leftᵀ.
        cublas.gemmStridedBatchedEx(
            handle, *modes, n, m, k,
            one.ctypes.data, b, given_as, right_leading, steps[1], a, given_as, left_leading, steps[0],
            zero.ctypes.data, c, stored_as, n, steps[2], count, computed_as, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip


def _matmul_in_slabs(left: Array, right: Array, out: Array) -> None:
    """Through `cupy.matmul`, on parts that are within its limits and whose temporaries are small."""
    cupy, loops = namespace(gpu=True), out.shape[:-2]
    left, right = (cupy.broadcast_to(stack, loops + stack.shape[-2:]) for stack in (left, right))
    extents = (*out.shape[-2:], left.shape[-1])
    sides = [max(extent, 1) for extent in extents]
    while (largest := math.prod(sides) // min(sides)) > _SLAB:
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    slab = (*grow_block((1,) * len(loops), loops, _SLAB // largest), *sides)
    fill(out, 0)
    for *stacks, rows, columns, terms in map(slices_of, blocks(whole(loops + extents), slab)):
        a = as_contiguous(left[(*stacks, rows, terms)], out.dtype)
        b = as_contiguous(right[(*stacks, terms, columns)], out.dtype)
        total = out[(*stacks, rows, columns)]
        combine("add", total, cupy.matmul(a, b), out=total)
