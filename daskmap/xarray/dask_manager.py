"""Keeps Tensors out of dask.arrays.

`chunk()` without a `chunked_array_type` goes to dask's manager whatever the data is, and xarray itself calls it so.
That manager would make a dask.array whose blocks are lazy Tensors, which neither computes nor writes.
"""

import functools
from typing import Any

from xarray.namedarray.daskmanager import DaskManager

from daskmap.api.tensor import Tensor


@functools.cache
def pass_tensors_through() -> None:
    """Have dask's manager give a Tensor back as a Tensor. It takes all other arrays as before."""
    from_array = DaskManager.from_array

    @functools.wraps(from_array)
    def from_array_or_tensor(self: DaskManager, data: Any, chunks: Any, **keywords: Any) -> Any:
        return data.rechunk(chunks) if isinstance(data, Tensor) else from_array(self, data, chunks, **keywords)

    DaskManager.from_array = from_array_or_tensor  # type: ignore[method-assign]
