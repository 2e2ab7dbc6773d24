"""Runs formulas over arrays, in one generated kernel.

The arrays are all NumPy's or all CuPy's, of one rank, not empty, and of the dtypes that the formulas name. Axes of
extent 1 are broadcast. Callers see to that: nothing here checks it.

`run` stores formulas, which may use reductions along the last axis. `fold` returns one reduction, along any axes.

Extents, strides and scalars are arguments, so tiles of any shape share a few kernels.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from daskmap.kernels.arrays import address, aligned_empty, on_gpu
from daskmap.kernels.codegen import SLOT_BYTES, slots
from daskmap.kernels.codegen.cpu import Processor, load, processor
from daskmap.kernels.loops import cpu, cuda, cuda_blocked
from daskmap.kernels.loops.nest import (
    Geometry,
    extents_of,
    geometry_of,
    identity,
    loops_over,
    memory_order,
    nest_of,
    scalars_of,
    widen,
)
from daskmap.program.box import Shape, collapse_axes
from daskmap.program.expr import REDUCTIONS, Expr, cast, operand, store, topological_order
from daskmap.program.op import Array, DType

_MANY_TERMS = 1024
"""In a sum of this many terms or more, a CPU adds up the rows in double precision."""


class _PreparedKernel(NamedTuple):
    """A compiled kernel with the slots that describe its loops. A call adds the addresses and the scalars."""

    call: Callable[[bytes], None]
    loop_slots: bytes
    scalar_bytes: int
    splits: int
    """Among how many blocks of a GPU each row of a fold is split."""

    def __call__(self, arrays: Sequence[Array], scalars: bytes) -> None:
        self.call(slots(map(address, arrays)) + self.loop_slots + scalars[: self.scalar_bytes])


def run(stores: tuple[Expr, ...], arrays: Sequence[Array], scalars: bytes = b"") -> None:
    """Compute the stores at every element. Any reductions in them run along the last axis, whose extent is above 1."""
    kernel = _kernel_for(stores, arrays, folded_axes=None)
    kernel(arrays, scalars)


def fold(reduction: Expr, operands: Sequence[Array], scalars: bytes = b"") -> Array:
    """Return a reduction of a formula that has no other. The axes that it names are kept, with extent 1."""
    axes = reduction.value
    extents = extents_of(geometry_of(operands))
    shape = collapse_axes(extents, axes)
    if on_gpu(operands[0]):
        total = empty_like(operands, shape, reduction.dtype)
        _fold_on_gpu(reduction, operands, scalars, total)
        return total
    terms = math.prod(extents[axis] for axis in axes)
    dtype = widen(reduction, is_long=terms >= _MANY_TERMS).dtype
    total = empty_like(operands, shape, dtype)
    total.fill(identity(reduction))
    stores = (store(len(operands), cast(reduction, dtype)),)
    arrays = [*operands, total]
    kernel = _kernel_for(stores, arrays, axes)
    kernel(arrays, scalars)
    return total.astype(reduction.dtype, copy=False)


def _fold_on_gpu(reduction: Expr, operands: Sequence[Array], scalars: bytes, total: Array) -> None:
    """Fold into `total`. Where a row is split among blocks, a second fold merges their results, in a fixed order."""
    stores = (store(len(operands), reduction),)
    kernel = _kernel_for(stores, [*operands, total], reduction.value)
    if kernel.splits == 1:
        kernel([*operands, total], scalars)
        return
    partials = aligned_empty((kernel.splits, total.size), total.dtype, gpu=True)
    kernel([*operands, partials], scalars)
    merge = Expr(reduction.op, total.dtype, (operand(0, total.dtype),), (0,))
    flat_total = total.transpose(memory_order(geometry_of([total]))).reshape(1, -1)
    _fold_on_gpu(merge, [partials], b"", flat_total)


def empty_like(operands: Sequence[Array], shape: Shape, dtype: DType) -> Array:
    """Return an uninitialised array whose axes lie in memory in the same order as the largest operand's."""
    order = memory_order(geometry_of(operands))
    stored = aligned_empty([shape[axis] for axis in order], dtype, on_gpu(operands[0]))
    return stored.transpose([order.index(axis) for axis in range(len(order))])


def outermost_axis(array: Array) -> int:
    """Return the axis along which threads share an array: the outermost in memory whose extent is above 1."""
    return max(memory_order(geometry_of([array])), key=lambda axis: array.shape[axis] > 1)


def _kernel_for(stores: tuple[Expr, ...], arrays: Sequence[Array], folded_axes: Shape | None) -> _PreparedKernel:
    # This runs at every call, where plain tuples and lists are faster than Views and generators.
    layouts = tuple([(each.shape, each.strides) for each in arrays])
    if on_gpu(arrays[0]):
        alignments = tuple([math.gcd(address(each), cuda.PACK_BYTES) for each in arrays])
        return _build_kernel(stores, layouts, folded_axes, alignments)
    return _build_kernel(stores, layouts, folded_axes, processor())


@lru_cache(maxsize=4096)
def _build_kernel(
    stores: tuple[Expr, ...],
    layouts: tuple[tuple[Shape, Shape], ...],
    folded_axes: Shape | None,
    target: Processor | Shape,
) -> _PreparedKernel:
    """Generate the kernel for arrays of these shapes and strides. `target` is a CPU, or for a GPU their alignments."""
    views = [Geometry(shape, strides) for shape, strides in layouts]
    is_fold = folded_axes is not None
    order = memory_order(views)
    reduced = folded_axes or ()
    if not is_fold and any(node.op in REDUCTIONS for node in topological_order(stores)):
        # The reductions run along the last axis, so that must be the innermost loop.
        order = sorted(order)
        reduced = (len(order) - 1,)
    loops = loops_over(views, order, reduced)
    nest = nest_of(stores, loops, is_fold)
    scalar_bytes = SLOT_BYTES * len(scalars_of(nest.stores))
    if isinstance(target, Processor):
        function = load(cpu.source(nest, target), target)
        loop_slots = slots(number for loop in loops for number in (loop.extent, *loop.strides))
        return _PreparedKernel(function, loop_slots, scalar_bytes, splits=1)
    launch, loop_slots = cuda_blocked.prepare(nest, loops) or cuda.prepare(nest, loops, target)
    return _PreparedKernel(launch, loop_slots, scalar_bytes, splits=launch.grid[-1])
