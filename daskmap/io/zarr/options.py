"""What a user asks of a Zarr array that is to be written."""

from collections.abc import Sequence
from dataclasses import dataclass

from daskmap.program.box import Shape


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
        if any(each is not None for each in (chunks, shards, dimension_names)):
            raise NotImplementedError("to_zarr cannot take chunks, shards or dimension names yet")
        return cls()
