"""What a user asks of a Zarr array that is to be written.

For chunks and shards, one integer stands for all axes, and -1 for the whole of an axis. Each file has one writer, and a
device must have room for four shards. The compression is Zarr's default.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from daskmap.program.box import Shape

_CHUNK_ELEMENTS_IN_A_SHARD = 1 << 17
"""A shard whose chunks are not given is halved into chunks of about this size."""


@dataclass(frozen=True, slots=True)
class ArrayOptions:
    """The chunks, shards and dimension names of an array. None leaves each to daskmap."""

    chunks: Shape | None = None
    shards: Shape | None = None
    dimension_names: tuple[str | None, ...] | None = None

    @classmethod
    def of(
        cls,
        shape: Shape,
        chunks: Sequence[int] | None,
        shards: Sequence[int] | None,
        dimension_names: Sequence[str | None] | None,
    ) -> "ArrayOptions":
        """Check the arguments of `to_zarr`, for a tensor of this shape."""
        chunk_shape = None if chunks is None else _as_lengths(chunks, "chunks", shape)
        shard_shape = None if shards is None else _as_lengths(shards, "shards", shape)
        if shard_shape is not None:
            chunk_shape = chunk_shape or _halve_into_chunks(shard_shape)
            if any(shard % chunk for shard, chunk in zip(shard_shape, chunk_shape, strict=True)):
                raise ValueError(f"shards={shard_shape} must be a multiple of chunks={chunk_shape} along each axis")
        names = None if dimension_names is None else _as_names(dimension_names, shape)
        return cls(chunk_shape, shard_shape or None, names)

    @property
    def file_shape(self) -> Shape | None:
        """The shape of what one file holds, and so of what one device must write: a shard, or else a chunk."""
        return self.shards or self.chunks


def _as_lengths(given: Any, argument: str, shape: Shape) -> Shape:
    """Return a length for each axis. One integer stands for all axes, and -1 for the whole of an axis."""
    try:
        lengths = tuple(map(operator.index, given if _is_in_order(given) else [given] * len(shape)))
    except TypeError:
        raise TypeError(f"{argument}= takes an integer for each axis, not {given!r}") from None
    if len(lengths) != len(shape) or not all(length > 0 or length == -1 for length in lengths):
        raise ValueError(f"{argument}={lengths} must have a positive length, or -1, for each axis of shape {shape}")
    return tuple(max(extent, 1) if length == -1 else length for length, extent in zip(lengths, shape, strict=True))


def _is_in_order(given: Any) -> bool:
    """Return whether it lists something for each axis in turn. A mapping would give only its keys."""
    return isinstance(given, Iterable) and not isinstance(given, str | Mapping | Set)


def _halve_into_chunks(shard: Shape) -> Shape:
    chunk = list(shard)
    while math.prod(chunk) > _CHUNK_ELEMENTS_IN_A_SHARD and (even := [each for each in chunk if each % 2 == 0]):
        chunk[chunk.index(max(even))] //= 2
    return tuple(chunk)


def _as_names(given: Any, shape: Shape) -> tuple[str | None, ...]:
    names = tuple(given) if _is_in_order(given) else (given,)
    if not all(isinstance(name, str | None) for name in names):
        raise TypeError(f"dimension_names= takes a string for each axis, not {given!r}")
    if len(names) != len(shape):
        raise ValueError(f"dimension_names={names} must have a name for each axis of shape {shape}")
    return names
