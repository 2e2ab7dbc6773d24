"""Lets bfloat16 tiles travel between GPU workers, and spill, with their dtype."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from daskmap.kernels.arrays import namespace
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import Array

Serialised = tuple[dict[str, Any], list[Any]]


@cache
def keep_bfloat16_in_messages() -> None:
    """Dask describes a CuPy array by its `__cuda_array_interface__`, in which bfloat16 is two bytes of no type."""
    import ml_dtypes  # noqa: F401  NumPy knows the dtype's name once this is imported.
    from distributed.protocol import cuda_serialize, dask_serialize

    array_type = namespace(gpu=True).ndarray
    if array_type.__module__.partition(".")[0] == "cupy":  # By which Dask finds its serialisers.
        with contextlib.suppress(ImportError):  # Those need Numba, whose absence the doctor reports.
            for family in (cuda_serialize, dask_serialize):
                family.register(array_type, partial(_with_dtype_named, family.dispatch(array_type)))


def _with_dtype_named(serialise: Callable[[Array], Serialised], array: Array) -> Serialised:
    header, frames = serialise(array)
    return header | {"typestr": "bfloat16"} if is_bfloat16(array.dtype) else header, frames
