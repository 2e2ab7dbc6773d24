"""NumPy's counts and covariances, built from reductions and products."""

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.dispatch import implements
from daskmap.api.inputs import asarray
from daskmap.api.numpy.axes import prepend_axes
from daskmap.api.numpy.elementwise import clip
from daskmap.api.numpy.joining import concatenate
from daskmap.api.operands import apply_elementwise
from daskmap.api.tensor import Tensor, TensorLike
from daskmap.ops.reduction import Axis


@implements(np.count_nonzero)
def count_nonzero(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Count the elements of `a` that are not 0. `axis` and `keepdims` are as for `sum`.

    Examples
    --------
    >>> dm.count_nonzero([[0, 7], [3, 4]], axis=1).compute()
    array([1, 2])
    """
    return (asarray(a) != 0).sum(axis, keepdims=keepdims)


@implements(np.cov)
def cov(
    m: TensorLike,
    y: TensorLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return the covariance of each pair of variables. Each is a row, or a column unless `rowvar`."""
    parts = [_variables_as_rows(each, rowvar) for each in (m, y) if each is not None]
    variables = concatenate(parts) if len(parts) > 1 else parts[0]
    variables = variables.astype(np.result_type(variables.dtype, np.float64) if dtype is None else dtype)
    if ddof is None:
        ddof = 0 if bias else 1
    centred = variables - variables.mean(axis=1, keepdims=True)
    degrees_of_freedom = max(variables.shape[1] - ddof, 0)
    return (centred @ centred.T.conj() / degrees_of_freedom).squeeze()


def _variables_as_rows(observations: TensorLike, are_rows: bool) -> Tensor:
    tensor = asarray(observations)
    if tensor.ndim > 2:
        raise ValueError(f"cov takes a vector or a matrix, and this has shape {tensor.shape}")
    (matrix,) = prepend_axes(2, [tensor if are_rows else tensor.T])
    return matrix


@implements(np.corrcoef)
def corrcoef(x: TensorLike, y: TensorLike = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return Pearson's correlation of each pair of variables, which are given as for `cov`."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = apply_elementwise("sqrt", covariance.diagonal().real)
    correlation = covariance / deviations[:, None] / deviations
    return correlation if correlation.dtype.kind == "c" else clip(correlation, -1, 1)
