"""The chunks of a Zarr array: where they lie, whether they are there, and a fast way to read the default kind.

Zarr makes three new buffers for each chunk, and a worker spends longer on their page faults than on decoding.
Decoding into a buffer that is already there takes under half the time.
"""

import itertools
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from daskmap.errors import FormatError
from daskmap.program.box import Box, Shape, blocks, clip_range, relative_slices, shape_of, slices_of
from daskmap.program.op import Array

_SENTINEL = np.frombuffer(b"daskmap?", np.uint8)
"""These bytes go at the end of a buffer before a chunk is decoded into it. A chunk that is short leaves them there."""
_MIN_PLAIN_CHUNK_BYTES = 1 << 16
"""Smaller chunks are left to Zarr."""
_NATIVE_ENDIAN = "little" if np.little_endian else "big"


def is_regular(array: Any) -> bool:
    """Return whether all chunks have one shape. Those of a rectilinear grid do not."""
    try:
        return array.chunks is not None
    except NotImplementedError:
        return False


def largest_chunk(array: Any) -> Shape:
    """Return the greatest length of a chunk along each axis, within the array's extents."""
    regular = is_regular(array)
    lengths = array.chunks if regular else [max(each, default=1) for each in array.read_chunk_sizes]
    axes = zip(lengths, array.shape, strict=True)
    return tuple(max(min(length, extent), 1) for length, extent in axes)


def file_shape(array: Any) -> Shape:
    """Return the shape of what one file of a regular array holds: a shard, or else a chunk."""
    return tuple(array.shards or array.chunks)


def split_by_chunk(array: Any, box: Box) -> Iterator[Box]:
    """Yield the part of `box` that lies in each chunk."""
    if is_regular(array):
        return blocks(box, array.chunks)
    return itertools.product(*map(_split_axis, box, array.read_chunk_sizes))


def _split_axis(axis: range, lengths: Sequence[int]) -> Iterator[range]:
    ends = list(itertools.accumulate(lengths))
    while axis:
        part = clip_range(axis, 0, ends[bisect_right(ends, axis.start)])
        yield part
        axis = axis[len(part) :]


def missing_chunk(store: object, key: str) -> FormatError:
    """Return the error for an array of which daskmap wrote every chunk, and which lacks one."""
    return FormatError(
        f"chunk {key} of {store} is missing. daskmap wrote every chunk of this array, "
        "so it has been deleted since, or the storage has lost it."
    )


def require_chunks(array: Any, directory: str, box: Box) -> None:
    """Raise if a chunk that `box` touches has no file. Zarr would read it as the fill value."""
    for block in blocks(box, file_shape(array)):
        key = array.metadata.encode_chunk_key(_chunk_index(array, block))
        try:
            os.stat(os.path.join(directory, key))
        except FileNotFoundError:
            raise missing_chunk(directory, key) from None


def is_plain(array: Any) -> bool:
    """Return whether each chunk is a file of numbers in C order and native byte order, perhaps under Zstandard."""
    from zarr.codecs import BytesCodec, ZstdCodec

    serializer, *compressors = getattr(array.metadata, "codecs", [None])
    return (
        isinstance(serializer, BytesCodec)
        and serializer.to_dict().get("configuration", {}) in ({}, {"endian": _NATIVE_ENDIAN})
        and [type(each) for each in compressors] in ([], [ZstdCodec])
        and is_regular(array)
        and np.prod(array.chunks) * array.dtype.itemsize >= _MIN_PLAIN_CHUNK_BYTES
    )


def read_plain_blocks(array: Any, directory: str, box: Box) -> Iterator[tuple[Box, Array]]:
    """Yield the part of `box` in each chunk with its elements, which the next chunk may overwrite."""
    buffer = np.empty(array.chunks, array.dtype.type)
    for block in blocks(box, array.chunks):
        yield block, _read_block(array, directory, block, buffer)


def read_plain(array: Any, directory: str, box: Box) -> Array:
    """Return the elements of `box`. A chunk that is contiguous in the result is decoded straight into it."""
    tile = np.empty(shape_of(box), array.dtype.type)
    buffer = np.empty(array.chunks, array.dtype.type)
    for block in blocks(box, array.chunks):
        part = tile[relative_slices(block, box)]
        is_direct = part.shape == buffer.shape and part.flags.c_contiguous
        elements = _read_block(array, directory, block, part if is_direct else buffer)
        if elements is not part:
            part[...] = elements
    return tile


def _chunk_index(array: Any, block: Box) -> tuple[int, ...]:
    return tuple(axis.start // length for axis, length in zip(block, file_shape(array), strict=True))


def _read_block(array: Any, directory: str, block: Box, buffer: Array) -> Array:
    """Return the elements of a block within one chunk. `buffer` has a chunk's shape, and may be written."""
    index = _chunk_index(array, block)
    axes = zip(index, array.chunks, strict=True)
    chunk_box = tuple(range(n * length, (n + 1) * length) for n, length in axes)
    path = os.path.join(directory, array.metadata.encode_chunk_key(index))
    try:
        chunk = _decode(path, buffer, is_compressed=bool(array.compressors))
    except (FileNotFoundError, RuntimeError, ValueError):
        # Zarr knows what a missing chunk stands for, and what to say of a damaged one.
        return array[slices_of(block)]
    return chunk if block == chunk_box else chunk[relative_slices(block, chunk_box)]


def _decode(path: str, into: Array, is_compressed: bool) -> Array:
    """Return a chunk's elements: a map of its file, or `into` if they had to be decompressed."""
    from numcodecs import Zstd

    if not is_compressed:
        return np.asarray(np.memmap(path, into.dtype, "r")).reshape(into.shape)
    end = into.reshape(-1).view(np.uint8)[-len(_SENTINEL) :]
    end[:] = _SENTINEL
    Zstd().decode(np.memmap(path, mode="r"), into)
    if np.array_equal(end, _SENTINEL):
        raise ValueError(f"{path} is short")
    return into
