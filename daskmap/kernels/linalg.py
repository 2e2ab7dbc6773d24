"""Calls a function of `numpy.linalg`, or on a GPU its counterpart in `cupy.linalg`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.program.expr import FLOAT64, is_bfloat16
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class Lapack:
    """A function of `linalg`, by its name and keyword arguments. On a GPU it converts and raises as NumPy does."""

    name: str
    options: tuple[tuple[str, Any], ...]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arrays: Array) -> Any:
        if not on_gpu(arrays[0]):
            return getattr(np.linalg, self.name)(*arrays, **dict(self.options))
        from cupyx import errstate

        arrays = tuple(map(_widen_bfloat16, arrays))
        if self.name == "solve":
            arrays = _broadcast_stacks(*arrays)
        # By default CuPy ignores the solver's status, and gives NaN or half a factor where NumPy raises.
        with errstate(linalg="raise"):
            return getattr(namespace(gpu=True).linalg, self.name)(*arrays, **dict(self.options))


def _widen_bfloat16(array: Array) -> Array:
    """Convert bfloat16 to float64, in which NumPy solves it."""
    return convert(array, FLOAT64) if is_bfloat16(array.dtype) else array


def _broadcast_stacks(a: Array, b: Array) -> tuple[Array, ...]:
    """Give both sides as many matrices, which CuPy's `solve` needs unless `b` is a vector."""
    if b.ndim == 1:
        return a, b
    cupy = namespace(gpu=True)
    batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return tuple(cupy.broadcast_to(stack, batch_shape + stack.shape[-2:]) for stack in (a, b))
