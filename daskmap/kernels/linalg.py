"""A function of `numpy.linalg`, or of CuPy's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.program.expr import FLOAT64, is_bfloat16
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class Lapack:
    name: str
    options: tuple[tuple[str, Any], ...]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arrays: Array) -> Any:
        if not on_gpu(arrays[0]):
            return getattr(np.linalg, self.name)(*arrays, **dict(self.options))
        from cupyx import errstate

        # NumPy solves bfloat16 in float64.
        arrays = tuple(convert(each, FLOAT64) if is_bfloat16(each.dtype) else each for each in arrays)
        if self.name == "solve":
            arrays = _broadcast_stacks(*arrays)
        # By default CuPy ignores the solver's status, and gives NaN or half a factor where NumPy raises.
        with errstate(linalg="raise"):
            return getattr(namespace(gpu=True).linalg, self.name)(*arrays, **dict(self.options))


def _broadcast_stacks(a: Array, b: Array) -> tuple[Array, ...]:
    """CuPy's `solve` wants as many matrices on one side as on the other, unless `b` is a vector."""
    if b.ndim == 1:
        return a, b
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return tuple(namespace(gpu=True).broadcast_to(each, stack + each.shape[-2:]) for each in (a, b))
