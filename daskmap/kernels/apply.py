"""Calls a user's function, and checks its results against the shapes and dtypes that were declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Apply:
    """The kernel that calls a function on whole tensors."""

    operands: tuple[Axes, ...]
    """For each tile, the axes that the function sees, as `permute` takes them."""
    declared: tuple[tuple[Shape, DType], ...]
    """The shape and the dtype of each result."""
    returns_tuple: bool

    def __call__(self, box: Box, *tiles: Array, function: Callable[..., Any]) -> Any:
        views = map(permute, tiles, self.operands)
        # It gets copies, since a user's function may write to its arguments, and other tasks read these tiles too.
        returned = function(*map(contiguous_copy, views))
        name = f"apply({name_of(function)})"
        if not self.returns_tuple:
            returned = [returned]
        elif not isinstance(returned, tuple | list) or len(returned) != len(self.declared):
            raise ValueError(f"{name} was declared to return a tuple of {len(self.declared)} arrays")
        gpu = any(map(on_gpu, tiles))
        arrays = [
            check_returned(to_device(value, gpu), shape, dtype, name)
            for value, (shape, dtype) in zip(returned, self.declared, strict=True)
        ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def name_of(function: Callable[..., Any]) -> str:
    """Return what labels and errors call a function, which need not have a name."""
    return getattr(function, "__name__", "f")


def check_returned(array: Array, shape: Shape, dtype: DType, producer: str, copy: bool = True) -> Array:
    """Check an array that a user's function returned, and return it in the declared dtype.

    Errors call the function `producer`. The array is copied by default, since the function may reuse its buffer.
    """
    if array.shape != shape:
        raise ValueError(f"{producer} returned shape {array.shape} where {shape} was expected")
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{producer} returned {array.dtype} where {dtype} was declared")
    if array.dtype != dtype:
        return convert(array, dtype)
    return array.copy(order="K") if copy else array
