"""The forms that span devices of the Cholesky and LU factorisations, and of the solves that follow from them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskmap.api.linalg.recipes import Form, panel_widths
from daskmap.api.numpy.grids import eye
from daskmap.api.numpy.joining import concatenate
from daskmap.api.numpy.ufuncs import where
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, view_of
from daskmap.ops.linalg.cholesky import cholesky
from daskmap.ops.linalg.elimination import lu_panels, substitute
from daskmap.program.box import Shape
from daskmap.program.op import DType


class _BlockRow(NamedTuple):
    """Some rows of a triangular system."""

    sides: Tensor
    triangle: Tensor
    """Their square on the diagonal."""
    beside: Tensor | None
    """Their coefficients of the unknowns that are solved for before them."""


def _by_panels(form: Callable[..., list[Tensor]], shape: Shape, **options: bool) -> list[Form]:
    return [partial(form, width, **options) for width in panel_widths(shape[0])]


def cholesky_forms(shape: Shape) -> list[Form]:
    return _by_panels(_cholesky, shape)


def solve_forms(shape: Shape, sides_shape: Shape) -> list[Form]:
    return _by_panels(_solve, shape)


def solve_triangular_forms(shape: Shape, sides_shape: Shape, lower: bool) -> list[Form]:
    return _by_panels(_solve_triangular, shape, lower=lower)


def inv_forms(shape: Shape) -> list[Form]:
    return _by_panels(_inv, shape)


def det_forms(shape: Shape) -> list[Form]:
    return _by_panels(_det, shape)


def slogdet_forms(shape: Shape) -> list[Form]:
    return _by_panels(_slogdet, shape)


def _cholesky(width: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    return [Tensor(cholesky(view_of(matrix.astype(dtype)), width))]


def _solve(width: int, dtype: DType, matrix: Tensor, sides: Tensor) -> list[Tensor]:
    if sides.ndim == 1:
        return [_solve(width, dtype, matrix, sides[:, None])[0][:, 0]]
    rest = view_of(sides.astype(dtype))
    rows = []
    for panel, right in lu_panels(view_of(matrix.astype(dtype)), width):
        rest, top = panel.apply(rest)
        rows.append(_BlockRow(Tensor(top), Tensor(panel.triangle), Tensor(right) if right else None))
    return [_substitute(reversed(rows), is_lower=False)]


def _solve_triangular(width: int, dtype: DType, matrix: Tensor, sides: Tensor, lower: bool) -> list[Tensor]:
    rows = []
    for start in range(0, len(matrix), width):
        own = slice(start, start + width)
        beside = matrix[own, :start] if lower else matrix[own, own.stop :]
        rows.append(_BlockRow(sides[own], matrix[own, own], beside if beside.size else None))
    return [_substitute(rows if lower else reversed(rows), lower)]


def _substitute(rows: Iterable[_BlockRow], is_lower: bool) -> Tensor:
    """Solve a triangular system, whose block rows come in the order in which their unknowns can be found."""
    known = None
    for sides, triangle, beside in rows:
        if known:
            sides = sides - beside @ Tensor(known)
        known = substitute(view_of(sides), view_of(triangle), known, is_lower)
    assert known
    return Tensor(known)


def _inv(width: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    return _solve(width, dtype, matrix, eye(len(matrix), dtype=dtype))


def _slogdet(width: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    panels = lu_panels(view_of(matrix.astype(dtype)), width)
    pivots = concatenate([Tensor(panel.pivots) for panel, _ in panels])
    is_zero = pivots == 0
    logarithms = where(is_zero, -np.inf, apply_elementwise("log", where(is_zero, 1, abs(pivots))))
    return [apply_elementwise("sign", pivots).prod(), logarithms.sum()]


def _det(width: int, dtype: DType, matrix: Tensor) -> list[Tensor]:
    sign, logarithm = _slogdet(width, dtype, matrix)
    return [sign * apply_elementwise("exp", logarithm)]
