"""Fills two gaps for which xarray has no hook. Neither changes what xarray does with any other array."""

import functools
from typing import Any

import xarray
from xarray.core import _aggregations, groupby, indexing
from xarray.core.nputils import NumpyVIndexAdapter

from daskmap.api.tensor import Tensor


@functools.cache
def keep_tensors_from_flox() -> None:
    """Have xarray group Tensors by itself, which `api/by_group.py` makes into one pass.

    If flox is installed, xarray gives it every chunked array. It knows only dask's and Cubed's, and computes the rest.
    """
    for module in (_aggregations, groupby):
        if suits_flox := getattr(module, "contains_only_chunked_or_numpy", None):
            module.contains_only_chunked_or_numpy = functools.partial(_is_for_flox, suits_flox)  # type: ignore[attr-defined]


def _is_for_flox(suits_flox: Any, grouped: xarray.DataArray | xarray.Dataset) -> bool:
    variables = [grouped.variable] if isinstance(grouped, xarray.DataArray) else grouped.variables.values()
    return suits_flox(grouped) and not any(isinstance(variable._data, Tensor) for variable in variables)


@functools.cache
def allow_pointwise_indexing() -> None:
    """Let xarray index a Tensor by several arrays at once. It refuses that for every array of the array API."""
    adapter = indexing.ArrayApiIndexingAdapter
    get_from_others = adapter._vindex_get
    set_in_others = adapter._vindex_set

    def get_points(self: Any, indexer: Any) -> Any:
        if not isinstance(self.array, Tensor):
            return get_from_others(self, indexer)
        return NumpyVIndexAdapter(self.array)[indexer.tuple]

    def set_points(self: Any, indexer: Any, value: Any) -> None:
        if not isinstance(self.array, Tensor):
            return set_in_others(self, indexer, value)
        NumpyVIndexAdapter(self.array)[indexer.tuple] = value

    adapter._vindex_get = get_points  # type: ignore[method-assign]
    adapter._vindex_set = set_points  # type: ignore[method-assign]
