"""Says where the results of a program go, if that is storage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from daskmap.io.destinations import Destination
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, store_op
from daskmap.program.values import Value, View, result


@dataclass(frozen=True, slots=True)
class IntoStorage:
    """What a plan needs to know of the arrays that it writes."""

    directory: Path | None
    """Where scratch files go, unless `daskmap.scratch` is set."""
    is_remote: bool = False
    chunks: Sequence[Shape | None] = ()
    """For each result, the shape that one writer must take, unless the plan may choose it."""

    @classmethod
    def of(cls, destination: Destination, chunks: Shape | None = None) -> "IntoStorage":
        return cls(destination.directory, destination.is_remote, [chunks])

    def chunks_of_values(self, views: Sequence[View]) -> tuple[Shape | None, ...]:
        """Return the chunks along the axes of the views' values. It is empty if the plan chooses them all."""
        if all(chunks is None for chunks in self.chunks):
            return ()
        pairs = zip(views, self.chunks, strict=True)
        return tuple(None if chunks is None else _chunks_of_value(view, chunks) for view, chunks in pairs)


def _chunks_of_value(view: View, chunks: Shape) -> Shape:
    lengths = dict(zip(view.axes, chunks, strict=True))
    return tuple(max(min(lengths.get(axis, 1), extent), 1) for axis, extent in enumerate(view.value.shape))


@dataclass(frozen=True, slots=True)
class _PassOn:
    """The kernel of a step that stores. Its number keeps apart the steps that store one value in several arrays."""

    number: int

    def __call__(self, box: Box, tile: Array) -> Array:
        return tile


def stored_copies(values: Sequence[Value]) -> list[Value]:
    """Return, for each value, the result of a step that copies it to storage."""
    copies = []
    for number, value in enumerate(values):
        op = replace(store_op(value.shape, value.dtype), kernel=_PassOn(number))
        copies.append(result(op, value).value)
    return copies
