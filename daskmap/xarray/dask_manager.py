"""Keeps the chunk manager's Tensors out of dask.arrays.

`chunk()` without a `chunked_array_type` goes to dask's manager whatever the data is, and xarray itself calls it so.
That manager would make a dask.array whose blocks are lazy Tensors. Its `compute()` gives no values, and its `to_zarr`
starts runs from within Zarr's event loop, after the metadata is written: a failure there leaves a store of NaN. Neither
xarray nor dask.array lets an array choose, so this patches the manager, once daskmap's own is in use.

The Dataset's other variables, such as dates, still become dask.arrays. If it has any, name daskmap in the call.
"""

import functools
from typing import Any

from xarray.namedarray.daskmanager import DaskManager

from daskmap.api.tensor import Tensor


@functools.cache
def pass_tensors_through() -> None:
    """Have dask's manager give back as a Tensor one that has `chunks`. It takes all other arrays as before."""
    from_array = DaskManager.from_array

    @functools.wraps(from_array)
    def from_array_or_tensor(self: DaskManager, data: Any, chunks: Any, **keywords: Any) -> Any:
        if isinstance(data, Tensor) and hasattr(data, "chunks"):
            return data.rechunk(chunks)
        return from_array(self, data, chunks, **keywords)

    DaskManager.from_array = from_array_or_tensor  # type: ignore[method-assign]
