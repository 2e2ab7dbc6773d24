"""NumPy's rule that axes agree if they have one extent, or an extent of 1."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from daskmap.program.box import Shape

Label = TypeVar("Label", bound=Hashable)


def agreed_extents(
    labels: Sequence[Sequence[Label]], shapes: Sequence[Shape], subject: Callable[[Label], str]
) -> dict[Label, int]:
    """Return the extent of each label after broadcasting, given a label for each axis of each operand.

    If the operands disagree on a label, the error's message starts with `subject(label)`.
    """
    extents: dict[Label, int] = {}
    seen_in: dict[Label, int] = {}
    for position, (axis_labels, shape) in enumerate(zip(labels, shapes, strict=True)):
        for label, extent in zip(axis_labels, shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
                seen_in[label] = position
            elif extent not in (1, extents[label]):
                raise ValueError(
                    f"{subject(label)} has size {extents[label]} in operand {seen_in[label]}, "
                    f"shape {shapes[seen_in[label]]}, but size {extent} in operand {position}, shape {shape}"
                )
    return extents


def broadcast_shapes(function: str, shapes: Sequence[Shape]) -> Shape:
    """Return the shape to which these broadcast. An error names the `function`."""
    axes = [range(-len(shape), 0) for shape in shapes]
    extents = agreed_extents(axes, shapes, lambda axis: f"{function}: cannot broadcast axis {axis}, which")
    return tuple(extents[axis] for axis in sorted(extents))
