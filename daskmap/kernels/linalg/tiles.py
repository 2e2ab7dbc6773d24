"""The steps of blocked factorisations, on matrices of one dtype that BLAS has, on either kind of device.

A matrix that one of these changes in place has contiguous rows or contiguous columns.
"""

import warnings

import numpy as np

from daskmap.kernels import cublas
from daskmap.kernels.arithmetic import combine
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu
from daskmap.kernels.formula import evaluate, fill
from daskmap.kernels.linalg.fortran import as_column_major, call, is_column_major, with_leading_dimension
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import as_contiguous, contiguous_copy, copy
from daskmap.program.box import Shape
from daskmap.program.expr import Expr, operand
from daskmap.program.op import Array

_LEAF_SIDE = 64
"""BLAS solves a larger triangle at well under the speed of a product, so it is halved down to this."""


def empty(shape: Shape, like: Array) -> Array:
    """Return an uninitialised array of another's dtype, on its device."""
    return aligned_empty(shape, like.dtype, on_gpu(like))


def zeros(shape: Shape, like: Array) -> Array:
    """Return zeros of another array's dtype, on its device. On a CPU, those that stay zero are never written."""
    return namespace_of(like).zeros(shape, like.dtype)


def column_major_copy(matrix: Array) -> Array:
    return contiguous_copy(matrix.T).T


def adjoint(matrix: Array) -> Array:
    """Return the conjugate transpose. That of a real matrix is a view."""
    if matrix.dtype.kind != "c":
        return matrix.T
    dtype = matrix.dtype
    return evaluate(Expr("conjugate", dtype, (operand(0, dtype),), (dtype,)), matrix.shape, [matrix]).T


def product(left: Array, right: Array) -> Array:
    """Return `left @ right`."""
    result = empty((len(left), right.shape[1]), left)
    multiply(left, right, result)
    return result


def gram(rows: Array) -> Array:
    """Return `rows @ adjoint(rows)`. For real rows that takes half the flops."""
    if rows.dtype.kind == "c":
        return product(rows, adjoint(rows))
    if not on_gpu(rows):
        return rows @ rows.T
    result = empty((len(rows), len(rows)), rows)
    cublas.multiply_by_transpose(rows, result)
    return result


def multiply(left: Array, right: Array, out: Array) -> None:
    """Do `out[...] = left @ right`."""
    _gemm(1, left, right, 0, out)


def subtract_product(total: Array, left: Array, right: Array) -> None:
    """Do `total -= left @ right`."""
    _gemm(-1, left, right, 1, total)


def _gemm(alpha: int, left: Array, right: Array, beta: int, out: Array) -> None:
    if not (out.size and left.size):
        if not beta:
            fill(out, 0)
    elif on_gpu(out):
        left, right = (each if cublas.suits_cublas(each) else as_contiguous(each) for each in (left, right))
        cublas.matmul_scaled(left, right, out, alpha, beta)
    elif not is_column_major(out):
        _gemm(alpha, right.T, left.T, beta, out.T)
    else:
        stored_left, is_left_transposed = as_column_major(left)
        stored_right, is_right_transposed = as_column_major(right)
        call(
            "gemm", out.dtype, "NT"[is_left_transposed], "NT"[is_right_transposed], *out.shape, len(right),
            np.array(alpha, out.dtype), *with_leading_dimension(stored_left), *with_leading_dimension(stored_right),
            np.array(beta, out.dtype), *with_leading_dimension(out),
        )  # fmt: skip


def solve_in_place(triangle: Array, sides: Array, is_lower: bool, has_unit_diagonal: bool = False) -> None:
    """Do `sides[...] = inv(triangle) @ sides`. The other half of the triangle's matrix is not read."""
    if not sides.size:
        return
    if on_gpu(sides):
        from cupyx.scipy.linalg import solve_triangular

        copy(solve_triangular(triangle, sides, lower=is_lower, unit_diagonal=has_unit_diagonal), sides)
    elif len(triangle) <= _LEAF_SIDE:
        _trsm(triangle, sides, is_lower, has_unit_diagonal)
    else:
        halves = slice(len(triangle) // 2), slice(len(triangle) // 2, None)
        first, second = halves if is_lower else halves[::-1]
        solve_in_place(triangle[first, first], sides[first], is_lower, has_unit_diagonal)
        subtract_product(sides[second], triangle[second, first], sides[first])
        solve_in_place(triangle[second, second], sides[second], is_lower, has_unit_diagonal)


def _trsm(triangle: Array, matrix: Array, is_lower: bool, has_unit_diagonal: bool) -> None:
    """Do as `solve_in_place` does, by one call on a CPU."""
    side = "L"
    if not is_column_major(matrix):
        side = "R"
        matrix = matrix.T
        triangle = triangle.T
        is_lower = not is_lower
    stored, is_transposed = as_column_major(triangle)
    call(
        "trsm", matrix.dtype, side, "UL"[is_lower != is_transposed], "NT"[is_transposed], "NU"[has_unit_diagonal],
        *matrix.shape, np.ones((), matrix.dtype), *with_leading_dimension(stored), *with_leading_dimension(matrix),
    )  # fmt: skip


def check_not_singular(triangle: Array) -> None:
    """Raise NumPy's error if there is a zero on the diagonal."""
    if not to_device(triangle.diagonal(), gpu=False).all():
        raise np.linalg.LinAlgError("Singular matrix")


def factor_lu(panel: Array) -> tuple[Array, Array]:
    """Return the LU factors of a tall matrix in one array, and on the host the row that each pivot was swapped with."""
    packed = column_major_copy(panel)
    if on_gpu(panel):
        from cupyx.scipy.linalg import lu_factor

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A zero pivot is for the caller.
            packed, swaps = lu_factor(packed, overwrite_a=True, check_finite=False)
        return packed, to_device(swaps, gpu=False)
    swaps = np.empty(panel.shape[1], np.intc)
    call("getrf", panel.dtype, *packed.shape, *with_leading_dimension(packed), swaps, 0)
    return packed, swaps - 1


def factor_reflectors(panel: Array) -> tuple[Array, Array]:
    """Overwrite a tall, column-major matrix with its Householder vectors V, and return the triangles T and R.

    The matrix was `(I - V @ T @ adjoint(V))[:, :columns] @ R`.
    """
    xp = namespace_of(panel)
    columns = panel.shape[1]
    if on_gpu(panel):
        transposed, scales = xp.linalg.qr(panel, mode="raw")
        copy(transposed.T, panel)
    else:
        coupling = np.zeros((columns, columns), panel.dtype, order="F")
        work = np.empty_like(coupling)
        call("geqrt", panel.dtype, *panel.shape, columns, *with_leading_dimension(panel), coupling, columns, work, 0)
    top = panel[:columns]
    triangle = xp.triu(top)
    combine("add", xp.tril(top, -1), xp.eye(columns, dtype=panel.dtype), out=top)
    return (_coupling_of(panel, scales) if on_gpu(panel) else coupling), triangle


def _coupling_of(vectors: Array, scales: Array) -> Array:
    """Return T from its diagonal D, which cuSOLVER gives. With U the strict upper part of VᴴV, (I + DU) T = D."""
    coupling = namespace_of(scales).diag(scales)
    system = product(coupling, product(adjoint(vectors), vectors))
    solve_in_place(system, coupling, is_lower=False, has_unit_diagonal=True)
    return coupling


def reflect(vectors: Array, coupling: Array, top: Array, rest: Array) -> None:
    """Multiply the matrix of the rows `top` and `rest` by `I - V @ T @ adjoint(V)`, in place."""
    upper = vectors[: len(top)]
    lower = vectors[len(top) :]
    projections = product(adjoint(upper), top)
    _gemm(1, adjoint(lower), rest, 1, projections)
    weights = product(coupling, projections)
    subtract_product(top, upper, weights)
    subtract_product(rest, lower, weights)
