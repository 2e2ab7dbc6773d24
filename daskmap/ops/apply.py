"""A user's function of whole tensors, on one device."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from daskmap.kernels.apply import Apply, name_of
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.op import DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.values import View, results


def apply(
    function: Callable[..., Any],
    views: Sequence[View],
    declared: Sequence[tuple[Shape, DType]],
    several: bool,
    label: str | None = None,
    flops: float = 0,
    copies: int = 1,
    primitive: Primitive = Primitive.APPLY,
) -> list[View]:
    """For a function that is known: its `flops` in all, and the `copies` of each tensor that it works in."""
    shapes = [*(view.value.shape for view in views), *(shape for shape, _ in declared)]
    extents = [extent for shape in shapes for extent in shape]
    numbers = itertools.count()
    axes = [tuple(itertools.islice(numbers, len(shape))) for shape in shapes]
    op = Op(
        label=label or f"apply({name_of(function)})",
        indices=make_indices(extents, [Role.WHOLE] * len(extents)),
        reads=tuple(map(Access.along, axes[: len(views)])),
        writes=tuple(Write(own, dtype) for own, (_, dtype) in zip(axes[len(views) :], declared, strict=True)),
        kernel=Apply(tuple(view.axes for view in views), tuple(declared), several),
        primitive=primitive,
        function=function,
        flops=flops / max(math.prod(extents), 1),
        workspace=tuple(copies * dtype.itemsize for dtype in (*(v.dtype for v in views), *(d for _, d in declared))),
    )
    return results(op, [view.value for view in views])
