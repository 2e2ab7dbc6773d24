"""Makes tiles ready to travel between workers: aligned when they arrive, and with their dtype."""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.numpy import deserialize_numpy_ndarray, serialize_numpy_ndarray

from daskmap.kernels.arrays import allocation_of, namespace, on_gpu
from daskmap.kernels.loops.nest import geometry_of, memory_order
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.expr import is_bfloat16
from daskmap.program.op import Array

_SMALL_BYTES = 1 << 19


class AlignedArray(np.ndarray[Any, Any]):
    """An array that arrives aligned.

    Dask reads a message's first buffer into one block with its headers, at any offset. NumPy would then copy the
    whole array before each call of BLAS.
    """


def _serialize(array: AlignedArray, context: Any = None) -> tuple[dict[str, Any], list[Any]]:
    header, frames = serialize_numpy_ndarray(np.asarray(array), context)
    return header, [bytearray(1), *frames]


def _deserialize(header: dict[str, Any], frames: list[Any]) -> Array:
    return deserialize_numpy_ndarray(header, frames[1:])


dask_serialize.register(AlignedArray, _serialize)
dask_deserialize.register(AlignedArray, _deserialize)


def prepare_to_send(piece: Array) -> Array:
    """Return the piece as a contiguous array."""
    if not (piece.flags.c_contiguous or piece.flags.f_contiguous):
        # Dask would otherwise copy it in its event loop, which then serves no one.
        return contiguous_copy(piece)
    if piece.nbytes <= _SMALL_BYTES and allocation_of(piece)[1] > piece.nbytes:
        # A small piece may go ahead of its step, and as a view it would keep its whole tile alive.
        return piece.copy(order="A")
    return piece


def in_memory_order(piece: Array) -> tuple[Array, list[int]]:
    """Return a view whose axes are in the order in which they lie in memory, and the axes that turn it back.

    A piece that travels so is transposed neither by its sender nor where it is joined to others.
    """
    order = memory_order(geometry_of([piece]))
    return piece.transpose(order), [order.index(axis) for axis in range(piece.ndim)]


def aligned_on_arrival(array: Array) -> Array:
    """Return a view of the array that Dask will deliver at an aligned address."""
    return array if on_gpu(array) else array.view(AlignedArray)


Serialised = tuple[dict[str, Any], list[Any]]


@cache
def keep_bfloat16_in_messages() -> None:
    """Make Dask's serialisers for CuPy arrays name the dtype bfloat16.

    They describe an array by its `__cuda_array_interface__`, in which bfloat16 is two bytes of no type.
    """
    import ml_dtypes  # noqa: F401  NumPy knows the dtype's name once this is imported.
    from distributed.protocol import cuda_serialize, dask_serialize

    array_type = namespace(gpu=True).ndarray
    if array_type.__module__.partition(".")[0] == "cupy":  # Dask finds its serialisers by this name.
        with contextlib.suppress(ImportError):  # Those need Numba, whose absence the doctor reports.
            for family in (cuda_serialize, dask_serialize):
                family.register(array_type, partial(_with_dtype_named, family.dispatch(array_type)))


def _with_dtype_named(serialise: Callable[[Array], Serialised], array: Array) -> Serialised:
    header, frames = serialise(array)
    if is_bfloat16(array.dtype):
        header = header | {"typestr": "bfloat16"}
    return header, frames
