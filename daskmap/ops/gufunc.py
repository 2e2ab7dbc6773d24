"""A user's generalised ufunc: a function of some core dimensions, repeated along the loop dimensions before them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from daskmap.kernels.apply import name_of
from daskmap.kernels.gufunc import Gufunc
from daskmap.ops.broadcasting import broadcast_shapes
from daskmap.program.box import Shape
from daskmap.program.op import DType, Op, Role, Write, make_indices
from daskmap.program.values import View, results

CoreDimensions = tuple[str, ...]

_FLOPS_PER_ELEMENT = 500
"""A guess at the cost of a function that makes a few passes with NumPy."""
_FLOPS_PER_CALL = 5e5
"""The same, for a call in Python at each point of the loops."""
_ARGUMENT_COPIES = 3
"""The function's own copy of an argument, and two temporaries of that size."""
_RESULT_COPIES = 2


@dataclass(frozen=True, slots=True)
class Signature:
    """The names of the core dimensions of each argument and each result."""

    inputs: tuple[CoreDimensions, ...]
    outputs: tuple[CoreDimensions, ...]

    def core_extents(self, shapes: Sequence[Shape], given: Mapping[str, int]) -> dict[str, int]:
        """Return the extent of each core dimension, from the arguments' shapes and from those that are `given`."""
        extents = dict(given)
        for shape, names in zip(shapes, self.inputs, strict=True):
            if len(shape) < len(names):
                raise ValueError(f"an argument of shape {shape} lacks some of its core dimensions {names}")
            for name, extent in zip(names, shape[len(shape) - len(names) :], strict=True):
                if extents.setdefault(name, extent) != extent:
                    raise ValueError(f"core dimension {name} has the extents {extents[name]} and {extent}")
        if unknown := {name for names in self.outputs for name in names} - extents.keys():
            raise ValueError(f"output_sizes must give the extent of core dimension {min(unknown)}")
        return extents


def gufunc(
    function: Callable[..., Any],
    signature: Signature,
    views: Sequence[View],
    dtypes: Sequence[DType],
    output_sizes: Mapping[str, int],
    loops_in_python: bool = False,
) -> list[View]:
    """Return the function's results, which have these dtypes. It is cut along its loop dimensions only."""
    core_extents = signature.core_extents([view.shape for view in views], output_sizes)
    pairs = zip(views, signature.inputs, strict=True)
    loop_shapes = [view.shape[: len(view.shape) - len(names)] for view, names in pairs]
    loop_shape = broadcast_shapes(name_of(function), loop_shapes)
    extents = list(loop_shape)
    numbers: dict[tuple[str, int], int] = {}

    def core_indices(names: CoreDimensions) -> list[int]:
        """Return the index of each dimension. One that a tensor has twice, as a square matrix does, takes two."""
        keys = [(name, names[:position].count(name)) for position, name in enumerate(names)]
        for key in keys:
            if key not in numbers:
                numbers[key] = len(extents)
                extents.append(core_extents[key[0]])
        return [numbers[key] for key in keys]

    reads = []
    for view, shape, names in zip(views, loop_shapes, signature.inputs, strict=True):
        aligned = enumerate(shape, len(loop_shape) - len(shape))
        loop_indices = [index if extent == loop_shape[index] else None for index, extent in aligned]
        reads.append(view.access([*loop_indices, *core_indices(names)]))
    outputs = zip(signature.outputs, dtypes, strict=True)
    writes = tuple(Write((*range(len(loop_shape)), *core_indices(names)), dtype) for names, dtype in outputs)

    core_sizes = [math.prod(map(core_extents.__getitem__, names)) for names in signature.inputs + signature.outputs]
    flops_per_loop = _FLOPS_PER_ELEMENT * max(core_sizes) + _FLOPS_PER_CALL * loops_in_python
    workspace = [_ARGUMENT_COPIES * view.dtype.itemsize for view in views]
    workspace += [_RESULT_COPIES * dtype.itemsize for dtype in dtypes]
    op = Op(
        label=f"gufunc({name_of(function)})",
        indices=make_indices(extents, [Role.PARALLEL] * len(loop_shape) + [Role.WHOLE] * len(numbers)),
        reads=tuple(reads),
        writes=writes,
        kernel=Gufunc(tuple(view.axes for view in views), writes, len(loop_shape)),
        function=function,
        flops=flops_per_loop / max(math.prod(extents[len(loop_shape) :]), 1),
        workspace=tuple(workspace),
    )
    return results(op, [view.value for view in views])
