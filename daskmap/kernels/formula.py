"""The kernel of elementwise Ops and reductions, alone or fused. It is generated if that pays, or else NumPy's."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from daskmap.kernels import loops
from daskmap.kernels.arrays import arranged, on_gpu
from daskmap.kernels.codegen.cpu import is_affordable
from daskmap.kernels.loops import reference
from daskmap.kernels.threads import cut, in_parallel, threads_for
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.expr import BOOL, COMPARISONS, FLOAT32, FLOAT64, REDUCTIONS, Expr, cast, ordered, rewritten, store
from daskmap.program.op import Array

Scalar = bool | int | float | complex | np.generic

WORTH_A_KERNEL = 1 << 20
"""Elements. The choice never depends on what is cached, so a plan rounds alike at each run."""

_REALS = (FLOAT32, FLOAT64)
_ON_REALS = {
    "add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "square", "sqrt", "reciprocal", "rint",
    "maximum", "minimum", "exp", "log", "tanh", "sum", "prod", "max", "min",
}  # fmt: skip
_ON_BOOLS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}


@dataclass(frozen=True, slots=True)
class Constant:
    value: Scalar = field(compare=False)
    spelling: tuple[type, str]
    """Tells apart what == does not: 1 from 1.0 and True, and 0.0 from -0.0."""

    @classmethod
    def of(cls, value: Scalar) -> "Constant":
        return cls(value, (type(value), value.tobytes().hex() if isinstance(value, np.generic) else repr(value)))


@dataclass(frozen=True, slots=True)
class Formula:
    expr: Expr
    """Of NumPy's functions, which promote their own arguments. Only its root may be a reduction.

    A comparison's `value` is the dtype in which it compares.
    """
    operands: tuple[Axes, ...]
    constants: tuple[Constant, ...] = ()

    def __call__(self, box: Box, *tiles: Array, spent: int | None = None) -> Array:
        """An elementwise result may overwrite the tile numbered `spent`, which has its shape and dtype."""
        shape, is_fold = shape_of(box), self.expr.op in REDUCTIONS
        arrays = [
            arranged(tile, axes_with(range(len(box)), axes)) for tile, axes in zip(tiles, self.operands, strict=True)
        ]
        values = [each.value for each in self.constants]
        out = None if spent is None or is_fold else arrays[spent]
        pays = shape and math.prod(shape) >= WORTH_A_KERNEL and is_affordable(on_gpu(arrays[0]))
        if pays and (typed := _typed(self.expr)) is not None:
            made = _generated(typed, shape, arrays, struct.pack(f"{len(values)}d", *values), out)
        else:
            made = reference.evaluate(self.expr, shape, arrays, values, out)
        return arranged(made, tuple(i for i in range(len(box)) if i not in self.expr.value)) if is_fold else made


def operations(expr: Expr) -> list[Expr]:
    return [node for node in ordered([expr]) if node.args]


def _generated(expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: bytes, out: Array | None) -> Array:
    if expr.op in REDUCTIONS:
        return loops.fold(expr, arrays, scalars)
    arrays = [*arrays, loops.empty_like(arrays, shape, expr.dtype) if out is None else out]
    stores, outermost = (store(len(arrays) - 1, expr),), loops.outermost(arrays[-1])
    threads = 1 if on_gpu(arrays[0]) else threads_for(math.prod(shape))
    in_parallel(lambda part: loops.run(stores, cut(arrays, outermost, part), scalars), shape[outermost], threads)
    return arrays[-1]


@lru_cache(maxsize=1024)
def _typed(expr: Expr) -> Expr | None:
    """With NumPy's promotions as casts. None if the generator does not cover it, or if there is nothing to fuse."""
    if len(operations(expr)) < 2 or not all(map(_is_covered, ordered([expr]))):
        return None

    def promoted(node: Expr) -> Expr:
        dtypes = [node.value if node.op in COMPARISONS else node.dtype] * len(node.args)
        if node.op == "where":
            dtypes[0] = BOOL
        return node if node.op == "cast" else node.on(*map(cast, node.args, dtypes))

    return rewritten([expr], {}, promoted)[0]


def _is_covered(node: Expr) -> bool:
    if not node.args:
        return node.dtype in _REALS or (node.dtype.kind in "biu" and node.dtype.isnative)
    if node.op in COMPARISONS:
        return node.value in _REALS
    if node.dtype == BOOL:
        return node.op in _ON_BOOLS or node.op == "cast"
    return node.dtype in _REALS and (node.op in _ON_REALS or node.op in ("cast", "where"))
