"""Keeps Tensors lazy where xarray knows only dask's arrays and NumPy's, and has no hook for others.

Each patch wraps one of xarray's functions, and passes any other array on to it. If a later xarray lacks the function,
there is no patch, and the operation raises or warns as any that is not lazy does.

They serve `ffill`, `bfill`, `polyfit` and pointwise indexing, and keep Tensors from flox.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from xarray.core import _aggregations, duck_array_ops, groupby, indexing, nputils

from daskmap.api.numpy.axes import moveaxis
from daskmap.api.numpy.scans import forward_fill
from daskmap.api.tensor import Tensor
from daskmap.xarray.functions import apply_gufunc

Function = Callable[..., Any]


@functools.cache
def fill_gaps() -> None:
    """Patch xarray, once."""
    _wrap(_aggregations, "contains_only_chunked_or_numpy", _suits_flox)
    _wrap(groupby, "contains_only_chunked_or_numpy", _suits_flox)
    _wrap(indexing.ArrayApiIndexingAdapter, "_vindex_get", _get_points)
    _wrap(indexing.ArrayApiIndexingAdapter, "_vindex_set", _set_points)
    _wrap(duck_array_ops, "_push", _push)
    _wrap(nputils, "least_squares", _least_squares)


def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Replace a function by one that calls the wrapper, with the original as its first argument."""
    if original := getattr(owner, name, None):
        patched = functools.wraps(original)(lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))
        setattr(owner, name, patched)


def _suits_flox(original: Function, grouped: xarray.DataArray | xarray.Dataset) -> bool:
    """flox would compute a Tensor. Without it xarray loops over the groups, which `api/by_group.py` joins."""
    variables = [grouped.variable] if isinstance(grouped, xarray.DataArray) else grouped.variables.values()
    return original(grouped) and not any(isinstance(variable._data, Tensor) for variable in variables)


def _get_points(original: Function, adapter: Any, indexer: Any) -> Any:
    """xarray refuses to index by several arrays at once, for every array of the array API."""
    if not isinstance(adapter.array, Tensor):
        return original(adapter, indexer)
    return nputils.NumpyVIndexAdapter(adapter.array)[indexer.tuple]


def _set_points(original: Function, adapter: Any, indexer: Any, value: Any) -> None:
    if not isinstance(adapter.array, Tensor):
        return original(adapter, indexer, value)
    nputils.NumpyVIndexAdapter(adapter.array)[indexer.tuple] = value


def _push(original: Function, array: Any, n: int | None = None, axis: int = -1) -> Any:
    """For `ffill` and `bfill`, which xarray leaves to bottleneck or numbagg."""
    return forward_fill(array, axis, n) if isinstance(array, Tensor) else original(array, n, axis)


def _least_squares(original: Function, lhs: Any, rhs: Any, rcond: float | None = None, skipna: bool = False) -> Any:
    """For `polyfit`: the coefficients and the residuals of each line along the first axis of `rhs`."""
    if not isinstance(rhs, Tensor):
        return original(lhs, rhs, rcond=rcond, skipna=skipna)
    points, terms = lhs.shape
    if skipna:  # Each line has a matrix of its own.
        fit = functools.partial(_fit_lines, lhs=lhs, rcond=rcond)
        lines = moveaxis(rhs, 0, -1)
        fitted = apply_gufunc(fit, "(point)->(term)", [lines], np.float64, {"term": terms + 1}, vectorize=False)
        return np.moveaxis(fitted[..., :terms], -1, 0), fitted[..., terms]
    rcond = max(points, terms) * np.finfo(lhs.dtype).eps if rcond is None else rcond
    rank = np.linalg.matrix_rank(lhs, rtol=rcond)
    nputils.warn_on_deficient_rank(rank, terms)
    coefficients = np.tensordot(np.linalg.pinv(lhs, rtol=rcond), rhs, 1)
    if rank < terms or points <= terms:
        return coefficients, coefficients[0] * np.nan
    return coefficients, (abs(rhs - np.tensordot(lhs, coefficients, 1)) ** 2).sum(axis=0)


def _fit_lines(lines: Any, lhs: Any, rcond: float | None) -> Any:
    """Return the coefficients of each line along the last axis, followed by its residual."""
    coefficients, residuals = nputils.least_squares(lhs, lines.reshape(-1, len(lhs)).T, rcond=rcond, skipna=True)
    return np.vstack([coefficients, residuals]).T.reshape(*lines.shape[:-1], -1)
