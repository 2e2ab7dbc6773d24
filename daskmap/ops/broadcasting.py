"""NumPy's rule that axes agree if they have one extent, or an extent of 1."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from daskmap.program.box import Shape

Label = TypeVar("Label", bound=Hashable)


def agreed_extents(
    labels: Sequence[Sequence[Label]], shapes: Sequence[Shape], subject: Callable[[Label], str]
) -> dict[Label, int]:
    """Each operand has a label for each axis. `subject` starts the message about one on which they disagree."""
    extents: dict[Label, int] = {}
    seen_in: dict[Label, int] = {}
    for position, (own, shape) in enumerate(zip(labels, shapes, strict=True)):
        for label, extent in zip(own, shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label], seen_in[label] = extent, position
            elif extent not in (1, extents[label]):
                raise ValueError(
                    f"{subject(label)} has size {extents[label]} in operand {seen_in[label]}, "
                    f"shape {shapes[seen_in[label]]}, but size {extent} in operand {position}, shape {shape}"
                )
    return extents


def broadcast(function: str, shapes: Sequence[Shape]) -> Shape:
    axes = [range(-len(shape), 0) for shape in shapes]
    extents = agreed_extents(axes, shapes, lambda axis: f"{function}: cannot broadcast axis {axis}, which")
    return tuple(extents[axis] for axis in sorted(extents))
