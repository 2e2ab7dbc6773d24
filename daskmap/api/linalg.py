"""Lazy forms of `numpy.linalg`. Norms of elements are spread like any reduction; the rest runs on one device."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.linalg import Lapack
from daskmap.ops.apply import apply
from daskmap.ops.reduction import Axis, axes_of
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.expr import is_half, is_inexact
from daskmap.program.op import Primitive
from daskmap.program.values import View


class _LapackCost(NamedTuple):
    flops: int
    """The flops of GEMM that take as long, for each m · n · min(m, n) of the matrix."""
    copies: int
    """The copies of each tensor that LAPACK works in."""


_COSTS = {
    "solve": _LapackCost(flops=2, copies=2),
    "inv": _LapackCost(flops=3, copies=3),
    "cholesky": _LapackCost(flops=1, copies=2),
    "qr": _LapackCost(flops=8, copies=3),
    "eigh": _LapackCost(flops=20, copies=4),
    "svd": _LapackCost(flops=60, copies=5),
}

_lapack = lru_cache(maxsize=None)(Lapack)  # Steps are merged only if their functions are one object.


class SVDResult(NamedTuple):
    """The factors of `svd`: the left singular vectors, the singular values, and the right vectors as rows."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class EighResult(NamedTuple):
    """The results of `eigh`: the eigenvalues in ascending order, and the eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The factors of `qr`: one with orthonormal columns, and an upper triangular one."""

    Q: Tensor
    R: Tensor


@implements(np.linalg.solve)
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """Solve `a @ x == b` for `x`, on one device, as `numpy.linalg.solve` does.

    A singular matrix raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A square matrix, or a stack of them.
    b : Tensor or array_like, shape (m,) or (..., m, k)
        The right-hand sides.

    Returns
    -------
    Tensor
        The solutions, of shape (..., m) or (..., m, k).

    Examples
    --------
    >>> dm.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0]).compute()
    array([2., 3.])
    """
    left = _view_of_matrices("solve", a, must_be_square=True)
    right = view_of(b)
    core_shape = right.shape[-2:]
    if core_shape[:1] != left.shape[-1:]:
        raise ValueError(
            f"solve: a has shape {left.shape}, so b needs {left.shape[-1]} rows, but has shape {right.shape}"
        )
    stack_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return _call_lapack("solve", [left, right], [(*stack_shape, *core_shape)])[0]


@implements(np.linalg.inv)
def inv(a: TensorLike) -> Tensor:
    """Invert a matrix, on one device, as `numpy.linalg.inv` does.

    A singular matrix raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A square matrix, or a stack of them.

    Returns
    -------
    Tensor
        The inverses, in the shape of `a`.

    Examples
    --------
    >>> dm.linalg.inv([[1.0, 2.0], [0.0, 1.0]]).compute()
    array([[ 1., -2.],
           [ 0.,  1.]])
    """
    view = _view_of_matrices("inv", a, must_be_square=True)
    return _call_lapack("inv", [view], [view.shape])[0]


@implements(np.linalg.cholesky)
def cholesky(a: TensorLike, /) -> Tensor:
    """Return the Cholesky factor of a matrix, made on one device, as `numpy.linalg.cholesky` does.

    A matrix that is not positive definite raises `numpy.linalg.LinAlgError` when the program runs.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        A Hermitian, positive definite matrix, or a stack of them.

    Returns
    -------
    Tensor
        The lower triangular `L` for which `L @ L.conj().mT` is `a`.

    Examples
    --------
    >>> dm.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).compute()
    array([[2., 0.],
           [1., 3.]])
    """
    view = _view_of_matrices("cholesky", a, must_be_square=True)
    return _call_lapack("cholesky", [view], [view.shape])[0]


@implements(np.linalg.eigh)
def eigh(a: TensorLike, UPLO: str = "L") -> EighResult:
    """Diagonalise a Hermitian or real symmetric matrix, on one device, as `numpy.linalg.eigh` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, m)
        The matrix, or a stack of them.
    UPLO : {"L", "U"}, default "L"
        Whether to read the lower or the upper triangle.

    Returns
    -------
    eigenvalues : Tensor, shape (..., m)
        In ascending order.
    eigenvectors : Tensor, shape (..., m, m)
        One in each column. Compute the two together, and they share one factorisation.

    Examples
    --------
    >>> values, vectors = dm.compute(*dm.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]))
    >>> values
    array([1., 3.])
    """
    view = _view_of_matrices("eigh", a, must_be_square=True)
    return EighResult(*_call_lapack("eigh", [view], [view.shape[:-1], view.shape], UPLO=UPLO))


@implements(np.linalg.svd)
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return the singular value decomposition of a matrix, made on one device, as `numpy.linalg.svd` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    full_matrices : bool, default True
        Whether `U` and `Vh` are square. Otherwise they have only min(m, n) singular vectors each.
    compute_uv : bool, default True
        If False, only `S` is made and returned.

    Returns
    -------
    U, S, Vh : Tensor
        The left singular vectors as columns, the singular values in descending order, and the right vectors as rows.

    Examples
    --------
    >>> u, s, vh = dm.linalg.svd([[3.0, 0.0], [0.0, 4.0], [0.0, 0.0]], full_matrices=False)
    >>> u.shape, s.compute()
    ((3, 2), array([4., 3.]))
    """
    view = _view_of_matrices("svd", a)
    *stack_shape, rows, columns = view.shape
    value_count = min(rows, columns)
    s_shape = (*stack_shape, value_count)
    if not compute_uv:
        return _call_lapack("svd", [view], [s_shape], compute_uv=False)[0]
    u_shape = (*stack_shape, rows, rows if full_matrices else value_count)
    vh_shape = (*stack_shape, columns if full_matrices else value_count, columns)
    factors = _call_lapack("svd", [view], [u_shape, s_shape, vh_shape], full_matrices=bool(full_matrices))
    return SVDResult(*factors)


@implements(np.linalg.qr)
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """Return the QR factorisation of a matrix, made on one device, as `numpy.linalg.qr` does.

    Parameters
    ----------
    a : Tensor or array_like, shape (..., m, n)
        The matrix, or a stack of them.
    mode : {"reduced", "complete", "r"}, default "reduced"
        `Q` has min(m, n) columns if "reduced", and m if "complete". With "r", only the reduced `R` is returned.

    Returns
    -------
    Q, R : Tensor
        A matrix with orthonormal columns, and an upper triangular one.

    Examples
    --------
    >>> q, r = dm.linalg.qr([[3.0, 1.0], [4.0, 2.0], [12.0, 5.0]])
    >>> (q @ r).compute()
    array([[ 3.,  1.],
           [ 4.,  2.],
           [12.,  5.]])
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    view = _view_of_matrices("qr", a)
    *stack_shape, rows, columns = view.shape
    inner = rows if mode == "complete" else min(rows, columns)
    q_shape = (*stack_shape, rows, inner)
    r_shape = (*stack_shape, inner, columns)
    if mode == "r":
        return _call_lapack("qr", [view], [r_shape], mode=mode)[0]
    return QRResult(*_call_lapack("qr", [view], [q_shape, r_shape], mode=mode))


@implements(np.linalg.norm)
def norm(x: TensorLike, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Return the norms of vectors or of matrices, as `numpy.linalg.norm` does.

    Only the matrix norms 2, -2 and "nuc" need a matrix on one device. The others are spread like any reduction.

    Parameters
    ----------
    x : Tensor or array_like
        The vectors or matrices.
    ord : number, "fro" or "nuc", optional
        The order of the norm. By default, the root of the sum of squares.
    axis : int or pair of int, optional
        The axis of the vectors, or the two axes of the matrices. By default, all of `x`.
    keepdims : bool, default False
        Whether those axes stay, with an extent of 1.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> x = dm.asarray([[3, 4], [-5, 12]])
    >>> dm.linalg.norm(x, axis=1).compute()
    array([ 5., 13.])
    >>> dm.linalg.norm(x, np.inf).compute()  # The largest sum of a row's magnitudes.
    np.float64(17.0)
    """
    tensor = asarray(x)
    if is_half(tensor.dtype):  # Its squares would overflow long before the norm does.
        return norm(tensor.astype(np.float32), ord, axis, keepdims).astype(tensor.dtype)
    if not is_inexact(tensor.dtype):
        tensor = tensor.astype(float)
    np.linalg.norm(np.ones([1] * tensor.ndim), ord, axis)  # Refuses the arguments that NumPy refuses.
    axes = axes_of(tensor.ndim, axis)
    if ord in (None, "fro", "f") or (ord == 2 and len(axes) == 1):
        reals = abs(tensor) if tensor.dtype.kind == "c" else tensor
        norms = apply_elementwise("sqrt", (reals**2).sum(axes))
    elif len(axes) == 1:
        norms = _vector_norms(abs(tensor), ord, axes)
    else:
        norms = _matrix_norms(tensor, ord, axes)
    return norms.reshape(collapse_axes(tensor.shape, axes)) if keepdims else norms


def _vector_norms(magnitudes: Tensor, order: float, axes: Shape) -> Tensor:
    if order == math.inf:
        return _max_or_zero(magnitudes, axes)
    if order == -math.inf:
        return magnitudes.min(axes)
    if order == 0:
        return (magnitudes != 0).sum(axes, magnitudes.dtype)
    if order == 1:
        return magnitudes.sum(axes)
    power = float(order)
    return (magnitudes**power).sum(axes) ** (1 / power)


def _matrix_norms(tensor: Tensor, order: Any, axes: Shape) -> Tensor:
    """Return the sum, the largest or the least of each matrix's singular values, column sums or row sums."""
    stack_axes = [axis for axis in range(tensor.ndim) if axis not in axes]
    matrices = tensor.transpose(*stack_axes, *axes)
    if order in (2, -2, "nuc"):
        terms = svd(matrices, compute_uv=False)
    else:
        summed_axis = -2 if abs(order) == 1 else -1
        terms = abs(matrices).sum(summed_axis)
    if order == "nuc":
        return terms.sum(-1)
    return _max_or_zero(terms, (-1,)) if order > 0 else terms.min(-1)


def _max_or_zero(magnitudes: Tensor, axes: Shape) -> Tensor:
    """Return the maximum along the axes. If they are empty, which `max` refuses, the norm is 0."""
    is_empty = any(magnitudes.shape[axis] == 0 for axis in axes)
    return magnitudes.sum(axes) if is_empty else magnitudes.max(axes)


def _view_of_matrices(caller: str, a: TensorLike, must_be_square: bool = False) -> View:
    """Return the expression of a tensor, after checking that its last two axes are matrices."""
    view = view_of(a)
    if len(view.shape) < 2 or (must_be_square and view.shape[-1] != view.shape[-2]):
        kind = "square matrices" if must_be_square else "matrices"
        raise np.linalg.LinAlgError(f"{caller} takes {kind}, in the last two axes, and this has shape {view.shape}")
    return view


def _call_lapack(name: str, operands: list[View], result_shapes: list[Shape], **options: Any) -> list[Tensor]:
    """Return the lazy results of the function of this name in `numpy.linalg`, which is one step on one device."""
    function = _lapack(name, tuple(options.items()))

    # A trial on 1 × 1 matrices lets NumPy settle the dtypes of the results, or refuse.
    trial = function(*(np.ones((1, 1), view.dtype) for view in operands))
    returns_tuple = isinstance(trial, tuple)
    dtypes = [each.dtype for each in trial] if returns_tuple else [trial.dtype]
    declared = list(zip(result_shapes, dtypes, strict=True))

    cost = _COSTS[name]
    shape = operands[0].shape
    flops = cost.flops * math.prod(shape) * min(shape[-2:])
    views = apply(
        function,
        operands,
        declared,
        returns_tuple,
        label=name,
        flops=flops,
        copies=cost.copies,
        primitive=Primitive.LINALG,
    )
    return [Tensor(view) for view in views]
