"""Pieces made ready to travel between workers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.numpy import deserialize_numpy_ndarray, serialize_numpy_ndarray

from daskmap.kernels.arrays import on_gpu, owner
from daskmap.kernels.transfer import moved
from daskmap.kernels.transpose import contiguous
from daskmap.program.op import Array
from daskmap.runtime.actions import Action

_SMALL = 1 << 19


class Parcel(np.ndarray[Any, Any]):
    """An array that arrives aligned.

    Dask reads a message's first buffer into one block with its headers, at any offset. NumPy would then copy the
    whole array before each call of BLAS.
    """


def _serialize(parcel: Parcel, context: Any = None) -> tuple[dict[str, Any], list[Any]]:
    header, frames = serialize_numpy_ndarray(np.asarray(parcel), context)
    return header, [bytearray(1), *frames]


def _deserialize(header: dict[str, Any], frames: list[Any]) -> Array:
    return deserialize_numpy_ndarray(header, frames[1:])


dask_serialize.register(Parcel, _serialize)
dask_deserialize.register(Parcel, _deserialize)


def wrapped(piece: Array) -> Array:
    """Dask would otherwise copy a strided piece in its event loop, which then serves no one."""
    is_dense = piece.flags.c_contiguous or piece.flags.f_contiguous
    # A small piece may go ahead of its step, and as a view it would keep its whole tile alive.
    if not is_dense or (piece.nbytes <= _SMALL and owner(piece)[1] > piece.nbytes):
        piece = piece.copy(order="A") if is_dense else contiguous(piece)
    return piece if on_gpu(piece) else piece.view(Parcel)


def send(from_gpus: bool, assembly: Action, inputs: Sequence[Array], gpu: bool) -> Array:
    """A link that cannot read a GPU's memory needs a copy on the host, which Dask would make in its event loop."""
    piece = assembly(inputs, gpu)
    return wrapped(piece if from_gpus else moved(piece, gpu=False))
