"""Calls users' own functions, and holds them to what they declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import on_gpu, permute
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import contiguous
from daskmap.program.access import Axes
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, DType


@dataclass(frozen=True, slots=True)
class Apply:
    """Calls a function on whole tensors."""

    operands: tuple[Axes, ...]
    declared: tuple[tuple[Shape, DType], ...]
    several: bool

    def __call__(self, box: Box, *tiles: Array, function: Callable[..., Any]) -> Any:
        # Copies, since a user's function may write to its arguments, and other tasks read these tiles too.
        returned = function(*map(contiguous, map(permute, tiles, self.operands)))
        name = f"apply({name_of(function)})"
        if self.several and (not isinstance(returned, tuple | list) or len(returned) != len(self.declared)):
            raise ValueError(f"{name} was declared to return a tuple of {len(self.declared)} arrays")
        gpu = any(map(on_gpu, tiles))
        arrays = [
            check_returned(to_device(value, gpu), shape, dtype, name)
            for value, (shape, dtype) in zip(returned if self.several else [returned], self.declared, strict=True)
        ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "f")


def check_returned(array: Array, shape: Shape, dtype: DType, maker: str, copy: bool = True) -> Array:
    """What a user's function returned, held to what was declared. A function may reuse its buffer, hence the copy."""
    if array.shape != shape:
        raise ValueError(f"{maker} returned shape {array.shape} where {shape} was expected")
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{maker} returned {array.dtype} where {dtype} was declared")
    if array.dtype != dtype:
        return convert(array, dtype)
    return array.copy(order="K") if copy else array
