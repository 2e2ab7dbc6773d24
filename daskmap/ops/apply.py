"""A user's function of whole tensors, on one device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from daskmap.kernels.simple import Apply, Operand
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.op import DType, Op, Role, Write, lettered
from daskmap.program.values import View, results


def apply(
    function: Callable[..., Any], views: Sequence[View], declared: Sequence[tuple[Shape, DType]], several: bool
) -> list[View]:
    shapes = [*(view.value.shape for view in views), *(shape for shape, _ in declared)]
    extents = [extent for shape in shapes for extent in shape]
    numbers = itertools.count()
    axes = [tuple(itertools.islice(numbers, len(shape))) for shape in shapes]
    operands = tuple(Operand(n, view.axes) for n, view in enumerate(views))
    op = Op(
        label=f"apply({getattr(function, '__name__', 'f')})",
        indices=lettered(extents, [Role.WHOLE] * len(extents)),
        reads=tuple(map(Access.along, axes[: len(views)])),
        writes=tuple(Write(own, dtype) for own, (_, dtype) in zip(axes[len(views) :], declared, strict=True)),
        kernel=Apply(function, id(function), operands, tuple(declared), several),
        workspace=(*(view.dtype.itemsize for view in views), *(dtype.itemsize for _, dtype in declared)),
    )
    return results(op, [view.value for view in views])
