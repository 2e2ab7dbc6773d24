"""`numpy.linalg`, lazily. Norms of elements are spread like any reduction; the rest runs on one device."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.api.creation import asarray
from daskmap.api.dispatch import implements
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike, view_of
from daskmap.kernels.linalg import Lapack
from daskmap.ops.apply import apply
from daskmap.ops.reduction import Axis, axes_of
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.expr import is_half, is_inexact
from daskmap.program.op import Primitive
from daskmap.program.values import View

_COSTS = {"solve": (2, 2), "inv": (3, 3), "cholesky": (1, 2), "qr": (8, 3), "eigh": (20, 4), "svd": (60, 5)}
"""Flops of GEMM for each m · n · min(m, n) of the matrix; and the copies that LAPACK works in."""

_lapack = lru_cache(maxsize=None)(Lapack)  # Steps are merged only if their functions are one object.


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def _matrices(name: str, a: TensorLike, must_be_square: bool = False) -> View:
    if len((view := view_of(a)).shape) < 2 or (must_be_square and view.shape[-1] != view.shape[-2]):
        kind = "square matrices" if must_be_square else "matrices"
        raise np.linalg.LinAlgError(f"{name} takes {kind}, in the last two axes, and this has shape {view.shape}")
    return view


def _step(name: str, views: list[View], shapes: list[Shape], **options: Any) -> list[Tensor]:
    function, (flops, copies), shape = _lapack(name, tuple(options.items())), _COSTS[name], views[0].shape
    samples = function(*(np.ones((1, 1), view.dtype) for view in views))  # NumPy settles the dtypes, or refuses.
    several = isinstance(samples, tuple)
    declared = [(extents, each.dtype) for extents, each in zip(shapes, samples if several else [samples], strict=True)]
    work = flops * math.prod(shape) * min(shape[-2:])
    return [Tensor(each) for each in apply(function, views, declared, several, name, work, copies, Primitive.LINALG)]


@implements(np.linalg.solve)
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """`numpy.linalg.solve`."""
    left, right = _matrices("solve", a, must_be_square=True), view_of(b)
    core = right.shape[-2:]
    if core[:1] != left.shape[-1:]:
        raise ValueError(
            f"solve: a has shape {left.shape}, so b needs {left.shape[-1]} rows, but has shape {right.shape}"
        )
    return _step("solve", [left, right], [(*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *core)])[0]


@implements(np.linalg.inv)
def inv(a: TensorLike) -> Tensor:
    """`numpy.linalg.inv`."""
    return _step("inv", [view := _matrices("inv", a, must_be_square=True)], [view.shape])[0]


@implements(np.linalg.cholesky)
def cholesky(a: TensorLike, /) -> Tensor:
    """`numpy.linalg.cholesky`."""
    return _step("cholesky", [view := _matrices("cholesky", a, must_be_square=True)], [view.shape])[0]


@implements(np.linalg.eigh)
def eigh(a: TensorLike, UPLO: str = "L") -> EighResult:
    """`numpy.linalg.eigh`."""
    view = _matrices("eigh", a, must_be_square=True)
    return EighResult(*_step("eigh", [view], [view.shape[:-1], view.shape], UPLO=UPLO))


@implements(np.linalg.svd)
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """`numpy.linalg.svd`."""
    *batch, rows, columns = (view := _matrices("svd", a)).shape
    values = (*batch, least := min(rows, columns))
    if not compute_uv:
        return _step("svd", [view], [values], compute_uv=False)[0]
    u, vh = (*batch, rows, rows if full_matrices else least), (*batch, columns if full_matrices else least, columns)
    return SVDResult(*_step("svd", [view], [u, values, vh], full_matrices=bool(full_matrices)))


@implements(np.linalg.qr)
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """`numpy.linalg.qr`, in the modes "reduced", "complete" and "r"."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    *batch, rows, columns = (view := _matrices("qr", a)).shape
    inner = rows if mode == "complete" else min(rows, columns)
    q, r = (*batch, rows, inner), (*batch, inner, columns)
    return _step("qr", [view], [r], mode=mode)[0] if mode == "r" else QRResult(*_step("qr", [view], [q, r], mode=mode))


@implements(np.linalg.norm)
def norm(x: TensorLike, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`numpy.linalg.norm`. Only the matrix norms 2, -2 and "nuc" need a matrix on one device."""
    tensor = asarray(x)
    if is_half(tensor.dtype):  # Its squares would overflow long before the norm does.
        return norm(tensor.astype(np.float32), ord, axis, keepdims).astype(tensor.dtype)
    tensor = tensor if is_inexact(tensor.dtype) else tensor.astype(float)
    np.linalg.norm(np.ones([1] * tensor.ndim), ord, axis)  # It refuses what NumPy refuses.
    axes = axes_of(tensor.ndim, axis)
    if ord in (None, "fro", "f") or (ord == 2 and len(axes) == 1):
        made = apply_elementwise("sqrt", ((abs(tensor) if tensor.dtype.kind == "c" else tensor) ** 2).sum(axes))
    else:
        made = _of_vectors(abs(tensor), ord, axes) if len(axes) == 1 else _of_matrices(tensor, ord, axes)
    return made.reshape(collapse_axes(tensor.shape, axes)) if keepdims else made


def _largest(sizes: Tensor, axes: Shape) -> Tensor:
    """Of none, it is 0."""
    return sizes.max(axes) if all(sizes.shape[axis] for axis in axes) else sizes.sum(axes)


def _of_vectors(sizes: Tensor, order: float, axes: Shape) -> Tensor:
    if abs(order) == math.inf:
        return _largest(sizes, axes) if order > 0 else sizes.min(axes)
    if order == 0:
        return (sizes != 0).sum(axes, sizes.dtype)
    return sizes.sum(axes) if order == 1 else (sizes ** float(order)).sum(axes) ** (1 / float(order))


def _of_matrices(tensor: Tensor, order: Any, axes: Shape) -> Tensor:
    matrices = tensor.transpose(*(n for n in range(tensor.ndim) if n not in axes), *axes)
    is_spectral = order in (2, -2, "nuc")
    parts = svd(matrices, compute_uv=False) if is_spectral else abs(matrices).sum(-2 if abs(order) == 1 else -1)
    return parts.sum(-1) if order == "nuc" else _largest(parts, (-1,)) if order > 0 else parts.min(-1)
