"""Runs formulas over arrays, in one generated kernel.

The arrays are all NumPy's or all CuPy's, of one rank, not empty, and of the dtypes that the formulas name. Axes of
extent 1 are broadcast. Callers see to that: nothing here checks it.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.arrays import address, aligned_empty, namespace_of, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import Processor, load, processor
from daskmap.kernels.loops import cpu, cuda
from daskmap.kernels.loops.nest import (
    View,
    extents_of,
    geometry_of,
    identity,
    loops_over,
    memory_order,
    nest_of,
    scalars_of,
)
from daskmap.program.box import Shape, collapsed
from daskmap.program.expr import FLOAT64, REDUCTIONS, Expr, cast, operand, ordered, store
from daskmap.program.op import Array, DType

_MANY_TERMS = 1024
"""From here on, a CPU adds up the rows of a float32 sum in float64."""


class _Prepared(NamedTuple):
    call: Callable[[bytes], None]
    loops: bytes
    scalar_bytes: int
    splits: int

    def __call__(self, arrays: Sequence[Array], scalars: bytes) -> None:
        self.call(slots(map(address, arrays)) + self.loops + scalars[: self.scalar_bytes])


def run(stores: tuple[Expr, ...], arrays: Sequence[Array], scalars: bytes = b"") -> None:
    """Any reductions in the formulas run along the last axis, whose extent is then above 1."""
    _prepare(stores, arrays, None)(arrays, scalars)


def fold(reduction: Expr, operands: Sequence[Array], scalars: bytes = b"") -> Array:
    """A reduction of a formula without reductions, along the axes that it names. They are kept, with extent 1."""
    xp, axes, dtype = namespace_of(*operands), reduction.value, reduction.dtype
    extents = extents_of(geometry_of(operands))
    if xp is np and reduction.op == "sum" and math.prod(extents[axis] for axis in axes) >= _MANY_TERMS:
        dtype = FLOAT64
    total = empty_like(operands, collapsed(extents, axes), dtype)
    kernel = _prepare((store(len(operands), cast(reduction, dtype)),), [*operands, total], axes)
    if kernel.splits > 1:
        parts = xp.empty((kernel.splits, total.size), dtype)
        kernel([*operands, parts], scalars)
        flat = total.transpose(np.argsort(total.strides)[::-1].tolist()).reshape(-1)
        # CuPy's own reductions flush denormals.
        flat[...] = fold(Expr(reduction.op, dtype, (operand(0, dtype),), (0,)), [parts])[0]
        return total
    if xp is np:
        total.fill(identity(reduction))
    kernel([*operands, total], scalars)
    return total.astype(reduction.dtype, copy=False)


def empty_like(operands: Sequence[Array], shape: Shape, dtype: DType) -> Array:
    """With its axes in the order that the largest operand's have in memory."""
    order = memory_order(geometry_of(operands))
    made = aligned_empty([shape[axis] for axis in order], dtype, on_gpu(operands[0]))
    return made.transpose(np.argsort(order).tolist())


def outermost(array: Array) -> int:
    """The axis along which threads share an array."""
    return max(memory_order(geometry_of([array])), key=lambda axis: array.shape[axis] > 1)


def _prepare(stores: tuple[Expr, ...], arrays: Sequence[Array], folded: Shape | None) -> _Prepared:
    views = tuple([(each.shape, each.strides) for each in arrays])
    return _prepared(stores, views, folded, None if on_gpu(arrays[0]) else processor())


@lru_cache(maxsize=4096)
def _prepared(
    stores: tuple[Expr, ...], layouts: tuple[tuple[Shape, Shape], ...], folded: Shape | None, target: Processor | None
) -> _Prepared:
    views = [View(*each) for each in layouts]
    order, reduced = memory_order(views), folded or ()
    if folded is None and any(node.op in REDUCTIONS for node in ordered(stores)):
        order, reduced = sorted(order), (len(order) - 1,)
    loops = loops_over(views, order, reduced)
    nest = nest_of(stores, loops, is_fold=folded is not None)
    geometry = slots(each for loop in loops for each in (loop.extent, *loop.strides))
    scalar_bytes = 8 * len(scalars_of(nest.stores))
    if target:
        return _Prepared(load(cpu.source(nest, target), target), geometry, scalar_bytes, 1)
    launch = cuda.launch(nest, loops)
    return _Prepared(launch, geometry, scalar_bytes, launch.grid[1])
