"""Reads the chunks of a local Zarr array of the default kind, in under half the time that Zarr takes.

Zarr makes three new buffers for each chunk, and a worker spends longer on their page faults than on decoding.
"""

import os
from typing import Any

import numpy as np

from daskmap.program.box import Box, blocks, shape_of, slices_of, within
from daskmap.program.op import Array

_UNTOUCHED = np.frombuffer(b"daskmap?", np.uint8)


def is_plain(array: Any) -> bool:
    """Whether each chunk is a file of numbers in C order and this machine's byte order, perhaps under Zstandard."""
    from zarr.codecs import BytesCodec, ZstdCodec

    serializer, *compressors = getattr(array.metadata, "codecs", [None])
    return (
        isinstance(serializer, BytesCodec)
        and serializer.to_dict().get("configuration", {}) in ({}, {"endian": "little" if np.little_endian else "big"})
        and [type(each) for each in compressors] in ([], [ZstdCodec])
        and np.prod(array.chunks) * array.dtype.itemsize >= 1 << 16
    )


def read_plain(array: Any, directory: str, box: Box) -> Array:
    tile, buffer = np.empty(shape_of(box), array.dtype.type), np.empty(array.chunks, array.dtype.type)
    for block in blocks(box, array.chunks):
        place = tuple(axis.start // length for axis, length in zip(block, array.chunks, strict=True))
        cell = tuple(range(at * length, (at + 1) * length) for at, length in zip(place, array.chunks, strict=True))
        path, part = os.path.join(directory, array.metadata.encode_chunk_key(place)), tile[within(block, box)]
        into = part if block == cell and part.flags.c_contiguous else buffer
        try:
            if (chunk := _decoded(path, into, bool(array.compressors))) is not part:
                part[...] = chunk[within(block, cell)]
        except (FileNotFoundError, RuntimeError, ValueError):
            # Zarr knows what a missing chunk stands for, and what to say of a damaged one.
            part[...] = array[slices_of(block)]
    return tile


def _decoded(path: str, into: Array, is_compressed: bool) -> Array:
    from numcodecs import Zstd

    if not is_compressed:
        return np.memmap(path, into.dtype, "r").reshape(into.shape)
    end = into.reshape(-1).view(np.uint8)[-len(_UNTOUCHED) :]
    end[:] = _UNTOUCHED
    Zstd().decode(np.memmap(path, mode="r"), into)
    if np.array_equal(end, _UNTOUCHED):
        raise ValueError(f"{path} is short")
    return into
