"""A user's function of whole tensors, on one device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from daskmap.kernels.apply import Apply, name_of
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.op import DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.values import View, results


def apply(
    function: Callable[..., Any], views: Sequence[View], declared: Sequence[tuple[Shape, DType]], several: bool
) -> list[View]:
    """Return the results of calling a function on whole tensors. They have the `declared` shapes and dtypes."""
    shapes = [view.value.shape for view in views] + [shape for shape, _ in declared]
    result_dtypes = [dtype for _, dtype in declared]
    dtypes = [view.dtype for view in views] + result_dtypes
    # Every axis of every tensor has an index to itself, which is never cut.
    extents = [extent for shape in shapes for extent in shape]
    numbers = itertools.count()
    axes = [tuple(itertools.islice(numbers, len(shape))) for shape in shapes]
    op = Op(
        label=f"apply({name_of(function)})",
        indices=make_indices(extents, [Role.WHOLE] * len(extents)),
        reads=tuple(map(Access.along, axes[: len(views)])),
        writes=tuple(map(Write, axes[len(views) :], result_dtypes)),
        kernel=Apply(tuple(view.axes for view in views), tuple(declared), several),
        primitive=Primitive.APPLY,
        function=function,
        workspace=tuple(dtype.itemsize for dtype in dtypes),
    )
    return results(op, [view.value for view in views])
