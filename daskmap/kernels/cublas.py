"""Multiplies stacks of matrices through cuBLAS. `cupy.matmul` would first make each stack contiguous."""

import itertools
import math

import numpy as np

from daskmap.kernels import loops
from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import namespace
from daskmap.kernels.formula import fill
from daskmap.kernels.precision import can_use_tf32
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.box import Shape, blocks, grow_block, slices_of, whole
from daskmap.program.expr import operand, store, where
from daskmap.program.op import Array

_TYPES = {"e": "R_16F", "E": "R_16BF", "f": "R_32F", "d": "R_64F", "F": "C_32F", "D": "C_64F"}
"""CUDA's name for each dtype, by NumPy's character for it. That of bfloat16 is E."""
_BLAS_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_INT_MAX = 2**31 - 1
_SLAB = 1 << 22
"""The most elements of an operand of `cupy.matmul`.

CuPy's kernel for integers takes at most 65,535 · 128 rows, and indexes with 32 bits.
"""


def matmul(left: Array, right: Array, out: Array) -> None:
    """Compute `out[...] = left @ right`, for stacks of one rank. `out` is contiguous.

    The operands have its dtype. Or else it is float32 and they have half precision, which takes the tensor cores.
    """
    if all(map(suits_cublas, (left, right, out))):
        matmul_scaled(left, right, out, alpha=1, beta=0)
    else:
        _matmul_in_slabs(left, right, out)


def _column_major(stack: Array) -> tuple[bool, int]:
    """Return whether cuBLAS must transpose each matrix, and the leading dimension.

    cuBLAS reads a row-major matrix as its transpose. The product is formed of those transposes, so only a column-major
    matrix needs the flag.
    """
    rows, columns = stack.shape[-2:]
    row_stride = stack.strides[-2] // stack.itemsize
    column_stride = stack.strides[-1] // stack.itemsize
    if columns == 1 or column_stride == 1:
        return False, row_stride if rows > 1 else columns
    return True, column_stride


def suits_cublas(stack: Array) -> bool:
    """Return whether each matrix has contiguous rows or columns that do not overlap, and extents of 32 bits."""
    is_transposed, leading = _column_major(stack)
    inner_axis = -2 if is_transposed else -1
    length = stack.shape[inner_axis]
    is_dense = (length == 1 or stack.strides[inner_axis] == stack.itemsize) and leading >= length
    has_valid_extents = min(stack.shape) > 0 and max(*stack.shape, leading) <= _INT_MAX
    return stack.dtype.char in _TYPES and is_dense and has_valid_extents


def matmul_scaled(left: Array, right: Array, out: Array, alpha: complex | np.generic, beta: complex) -> None:
    """Compute `out[...] = alpha * left @ right + beta * out`, for stacks that suit cuBLAS. A beta of 0 reads no `out`.

    One strided batched GEMM covers the longest axis of the stacks, and Python walks the rest.
    """
    is_out_transposed, out_leading = _column_major(out)
    if is_out_transposed:  # cuBLAS has no flag for that, but outᵀ = rightᵀ @ leftᵀ.
        left, right, out = (stack.swapaxes(-1, -2) for stack in (right, left, out))
    cupy = namespace(gpu=True)
    cublas = cupy.cuda.cublas
    batch_shape = out.shape[:-2]
    m, n = out.shape[-2:]
    k = left.shape[-1]
    left_transposed, left_leading = _column_major(left)
    right_transposed, right_leading = _column_major(right)
    left_mode = cublas.CUBLAS_OP_T if left_transposed else cublas.CUBLAS_OP_N
    right_mode = cublas.CUBLAS_OP_T if right_transposed else cublas.CUBLAS_OP_N

    stacks = [_broadcast_stack(stack, batch_shape) for stack in (left, right, out)]
    longest = max(range(len(batch_shape)), key=batch_shape.__getitem__, default=None)
    count = 1 if longest is None else batch_shape[longest]
    left_step, right_step, out_step = (
        0 if longest is None else stack.strides[longest] // stack.itemsize for stack in stacks
    )
    other_axes = [range(1 if axis == longest else extent) for axis, extent in enumerate(batch_shape)]

    handle = cupy.cuda.get_cublas_handle()
    operand_type = getattr(cupy.cuda.runtime, f"CUDA_{_TYPES[left.dtype.char]}")
    out_type = getattr(cupy.cuda.runtime, f"CUDA_{_TYPES[out.dtype.char]}")
    precision = _TYPES[out.dtype.char][2:] + ("_FAST_TF32" if can_use_tf32(left.dtype) else "")
    compute_type = getattr(cublas, f"CUBLAS_COMPUTE_{precision}")
    alpha_array = np.array(alpha, out.dtype)
    beta_array = np.array(beta, out.dtype)
    for position in itertools.product(*other_axes):
        left_address, right_address, out_address = (_matrix_address(stack, position) for stack in stacks)
        # In column-major terms, outᵀ = rightᵀ · leftᵀ.
        cublas.gemmStridedBatchedEx(
            handle, right_mode, left_mode, n, m, k,
            alpha_array.ctypes.data,
            right_address, operand_type, right_leading, right_step,
            left_address, operand_type, left_leading, left_step,
            beta_array.ctypes.data,
            out_address, out_type, out_leading, out_step,
            count, compute_type, cublas.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip


def multiply_by_transpose(matrix: Array, out: Array) -> None:
    """Compute `out[...] = matrix @ matrix.T` in half the flops. `out` is contiguous, and has the matrix's dtype."""
    if not suits_cublas(matrix):
        matmul(matrix, matrix.T, out)
        return
    cupy = namespace(gpu=True)
    cublas = cupy.cuda.cublas
    n, k = matrix.shape
    is_column_major, leading = _column_major(matrix)
    mode = cublas.CUBLAS_OP_N if is_column_major else cublas.CUBLAS_OP_T
    one = np.ones((), out.dtype)
    zero = np.zeros((), out.dtype)
    syrk = getattr(cublas, f"{_BLAS_PREFIXES[out.dtype.char]}syrk")
    # What is the upper triangle to cuBLAS is the lower one of a row-major matrix.
    syrk(
        cupy.cuda.get_cublas_handle(), cublas.CUBLAS_FILL_MODE_UPPER, mode, n, k,
        one.ctypes.data, matrix.data.ptr, leading,
        zero.ctypes.data, out.data.ptr, n,
    )  # fmt: skip
    _mirror_lower_triangle(out)


def _mirror_lower_triangle(matrix: Array) -> None:
    """Copy the lower triangle onto the upper. The lower is stored again as it is, so threads may go in any order."""
    numbers = to_device(np.arange(len(matrix), dtype=np.int32), gpu=True)
    is_lower = operand(0, numbers.dtype) >= operand(1, numbers.dtype)
    value = where(is_lower, operand(2, matrix.dtype), operand(3, matrix.dtype))
    loops.run((store(4, value),), [numbers[:, None], numbers[None, :], matrix, matrix.T, matrix])


def _broadcast_stack(stack: Array, batch_shape: Shape) -> Array:
    return namespace(gpu=True).broadcast_to(stack, batch_shape + stack.shape[-2:])


def _matrix_address(stack: Array, position: Shape) -> int:
    offset = sum(index * stride for index, stride in zip(position, stack.strides, strict=False))
    return stack.data.ptr + offset


def _matmul_in_slabs(left: Array, right: Array, out: Array) -> None:
    """Multiply through `cupy.matmul`, on parts that are within its limits and whose temporaries are small."""
    cupy = namespace(gpu=True)
    batch_shape = out.shape[:-2]
    left = _broadcast_stack(left, batch_shape)
    right = _broadcast_stack(right, batch_shape)
    extents = (*out.shape[-2:], left.shape[-1])
    slabs = blocks(whole(batch_shape + extents), _slab_shape(batch_shape, extents))
    fill(out, 0)
    for *batch, rows, columns, terms in map(slices_of, slabs):
        left_slab = as_contiguous(left[(*batch, rows, terms)], out.dtype)
        right_slab = as_contiguous(right[(*batch, terms, columns)], out.dtype)
        total = out[(*batch, rows, columns)]
        combine("add", total, cupy.matmul(left_slab, right_slab), out=total)


def _slab_shape(batch_shape: Shape, extents: Shape) -> Shape:
    """Halve the longest of m, n and k until the largest matrix fits a slab, then take as many products as fit."""
    sides = [max(extent, 1) for extent in extents]
    while (largest_matrix := math.prod(sides) // min(sides)) > _SLAB:
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    batch = grow_block((1,) * len(batch_shape), batch_shape, _SLAB // largest_matrix)
    return (*batch, *sides)
