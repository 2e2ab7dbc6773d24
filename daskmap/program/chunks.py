"""How parts of an axis fall on the regular chunks in which a tensor is stored. Arguments may be arrays."""

from typing import Any

import numpy as np

from daskmap.program.box import Box, Shape


def most_chunks(length: Any, extent: Any, chunk: Any) -> Any:
    """Return the most chunks that an interval of this length can touch, wherever it starts."""
    if_unaligned = np.ceil((length - 1) / chunk) + 1
    return np.minimum(if_unaligned, np.ceil(extent / chunk))


def mean_length_read(extent: Any, parts: Any, grain: Any, chunk: Any) -> Any:
    """Return the mean length of a part of an axis, together with the rest of the chunks that it touches.

    The axis is cut into even parts, at multiples of `grain`.
    """
    units = -(-extent // grain)
    spacing = grain * np.where(units % parts == 0, units // parts, 1)
    share_between_chunks = np.gcd(spacing, chunk) / chunk * (extent > chunk)
    # Where a cut falls inside a chunk, the parts on both sides read that chunk.
    read_twice = (parts - 1) * (1 - share_between_chunks) * chunk
    return np.minimum((extent + read_twice) / parts, extent)


def cropped_chunks(chunks: Shape, box: Box) -> Shape:
    """Return the shape of the most elements of the box that one chunk can hold."""
    return tuple(min(-(-chunk // axis.step), len(axis)) for chunk, axis in zip(chunks, box, strict=True))


def is_misaligned(axis: range, chunk: int) -> bool:
    """Return whether the cuts between the chunks may fall elsewhere in the range than `cropped_chunks` suggests."""
    is_in_one_chunk = axis[0] // chunk == axis[-1] // chunk
    fills_chunks_evenly = chunk % axis.step == 0 and axis.start % chunk < axis.step
    return not (is_in_one_chunk or fills_chunks_evenly or axis.step >= chunk)
