"""Runs formulas over arrays, in one generated kernel.

The arrays are all NumPy's or all CuPy's, of one rank, not empty, and of the dtypes that the formulas name. Axes of
extent 1 are broadcast. Callers see to that: nothing here checks it.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from daskmap.kernels.arrays import address, aligned_empty, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import Processor, load, processor
from daskmap.kernels.loops import cpu, cuda, cuda_blocked
from daskmap.kernels.loops.nest import (
    View,
    extents_of,
    geometry_of,
    identity,
    loops_over,
    memory_order,
    nest_of,
    scalars_of,
    widened,
)
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.expr import REDUCTIONS, Expr, cast, operand, store, topological_order
from daskmap.program.op import Array, DType

_MANY_TERMS = 1024
"""From here on, a CPU adds up the rows of a sum in double precision."""


class _Prepared(NamedTuple):
    call: Callable[[bytes], None]
    loops: bytes
    scalar_bytes: int
    splits: int
    """Among how many blocks of a GPU each row of a fold is split."""

    def __call__(self, arrays: Sequence[Array], scalars: bytes) -> None:
        self.call(slots(map(address, arrays)) + self.loops + scalars[: self.scalar_bytes])


def run(stores: tuple[Expr, ...], arrays: Sequence[Array], scalars: bytes = b"") -> None:
    """Any reductions in the formulas run along the last axis, whose extent is then above 1."""
    _prepare(stores, arrays, None)(arrays, scalars)


def fold(reduction: Expr, operands: Sequence[Array], scalars: bytes = b"") -> Array:
    """A reduction of a formula without reductions, along the axes that it names. They are kept, with extent 1."""
    axes, extents = reduction.value, extents_of(geometry_of(operands))
    shape = collapse_axes(extents, axes)
    if on_gpu(operands[0]):
        return _fold_on_gpu(reduction, operands, scalars, empty_like(operands, shape, reduction.dtype))
    dtype = widened(reduction, is_long=math.prod(extents[axis] for axis in axes) >= _MANY_TERMS).dtype
    total = empty_like(operands, shape, dtype)
    total.fill(identity(reduction))
    arrays = [*operands, total]
    _prepare((store(len(operands), cast(reduction, dtype)),), arrays, axes)(arrays, scalars)
    return total.astype(reduction.dtype, copy=False)


def _fold_on_gpu(reduction: Expr, operands: Sequence[Array], scalars: bytes, total: Array) -> Array:
    """Where a row is split among blocks, a second fold merges their results, in a fixed order."""
    kernel = _prepare((store(len(operands), reduction),), [*operands, total], reduction.value)
    if kernel.splits == 1:
        kernel([*operands, total], scalars)
        return total
    parts = aligned_empty((kernel.splits, total.size), total.dtype, gpu=True)
    kernel([*operands, parts], scalars)
    in_memory_order = total.transpose(memory_order(geometry_of([total]))).reshape(1, -1)
    _fold_on_gpu(Expr(reduction.op, total.dtype, (operand(0, total.dtype),), (0,)), [parts], b"", in_memory_order)
    return total


def empty_like(operands: Sequence[Array], shape: Shape, dtype: DType) -> Array:
    """With its axes in the order that the largest operand's have in memory."""
    order = memory_order(geometry_of(operands))
    made = aligned_empty([shape[axis] for axis in order], dtype, on_gpu(operands[0]))
    return made.transpose([order.index(axis) for axis in range(len(order))])


def outermost(array: Array) -> int:
    """The axis along which threads share an array."""
    return max(memory_order(geometry_of([array])), key=lambda axis: array.shape[axis] > 1)


def _prepare(stores: tuple[Expr, ...], arrays: Sequence[Array], folded: Shape | None) -> _Prepared:
    views = tuple([(each.shape, each.strides) for each in arrays])
    if on_gpu(arrays[0]):
        return _prepared(stores, views, folded, tuple([math.gcd(address(each), cuda.PACK_BYTES) for each in arrays]))
    return _prepared(stores, views, folded, processor())


@lru_cache(maxsize=4096)
def _prepared(
    stores: tuple[Expr, ...], layouts: tuple[tuple[Shape, Shape], ...], folded: Shape | None, target: Processor | Shape
) -> _Prepared:
    """`target` is a CPU, or for a GPU the alignment of each array."""
    views = [View(*each) for each in layouts]
    order, reduced = memory_order(views), folded or ()
    if folded is None and any(node.op in REDUCTIONS for node in topological_order(stores)):
        order, reduced = sorted(order), (len(order) - 1,)
    loops = loops_over(views, order, reduced)
    nest = nest_of(stores, loops, is_fold=folded is not None)
    scalar_bytes = 8 * len(scalars_of(nest.stores))
    if isinstance(target, Processor):
        geometry = slots(each for loop in loops for each in (loop.extent, *loop.strides))
        return _Prepared(load(cpu.source(nest, target), target), geometry, scalar_bytes, 1)
    launch, geometry = cuda_blocked.prepare(nest, loops) or cuda.prepare(nest, loops, target)
    return _Prepared(launch, geometry, scalar_bytes, launch.grid[-1])
