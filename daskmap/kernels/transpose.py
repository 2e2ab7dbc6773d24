"""Copies between arrays whose contiguous axes differ, in square blocks, so that both are walked by cache lines.

The kernel here is the CPU's. A GPU's is `loops/cuda_blocked.py`.
"""

from contextlib import ExitStack
from functools import cache

import numpy as np

from daskmap.kernels import loops
from daskmap.kernels.arrays import address, aligned_empty, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import is_affordable, load, processor
from daskmap.kernels.codegen.ir import Function, vector
from daskmap.kernels.codegen.vectors import transposed
from daskmap.kernels.loops.nest import Loop, geometry_of, loops_over, memory_order
from daskmap.kernels.threads import cut, in_parallel, threads_for
from daskmap.program.box import Shape
from daskmap.program.expr import cast, operand, store
from daskmap.program.op import Array, DType

WORTH_A_KERNEL = 1 << 19
"""Elements. Smaller copies stay in the cache, where NumPy does well enough."""

_SMALLEST_BLOCK = 4
_PANEL = 256
"""Rows of the target that are written side by side."""


def contiguous(array: Array, dtype: DType | None = None) -> Array:
    """A copy in C order."""
    copy(array, made := aligned_empty(array.shape, array.dtype if dtype is None else dtype, on_gpu(array)))
    return made


def as_contiguous(array: Array, dtype: DType | None = None) -> Array:
    """The array itself, if it is in C order and has that dtype."""
    return array if array.flags.c_contiguous and (dtype is None or dtype == array.dtype) else contiguous(array, dtype)


def reshape_tile(array: Array, shape: Shape) -> Array:
    """`array.reshape(shape)`, with a blocked copy where it needs a copy."""
    if array.size >= WORTH_A_KERNEL and array.shape != shape and not array.flags.c_contiguous:
        outline = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), array.shape, array.strides)
        try:
            outline.reshape(shape, copy=False)
        except ValueError:
            array = contiguous(array)
    return array.reshape(shape)


def copy(source: Array, target: Array) -> None:
    """`target[...] = source`, for arrays of one rank on one device that do not overlap."""
    is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
    if on_gpu(target):
        if target.size:
            loops.run((store(1, cast(operand(0, source.dtype), target.dtype)),), [source, target])
    elif target.size >= WORTH_A_KERNEL and is_affordable() and is_alike and _turns(source, target):
        axis, threads = loops.outermost(target), threads_for(target.size)
        in_parallel(lambda part: transpose(*cut([source, target], axis, part)), target.shape[axis], threads)
    else:
        target[...] = source


def transpose(source: Array, target: Array) -> None:
    """The same, by a kernel whatever the size."""
    if on_gpu(target):
        copy(source, target)
    elif nest := _turns(source, target):
        *outer, down, across = nest
        arguments = slots([address(source), address(target), *(n for x in nest for n in (x.extent, *x.strides))])
        cpu, shortest = processor(), min(down.extent, across.extent)
        side = max(min(cpu.vector_bytes // target.itemsize, 16, 1 << shortest.bit_length() - 1), _SMALLEST_BLOCK)
        load(cpu_source(target.itemsize, side, len(outer)), cpu)(arguments)
    else:
        target[...] = source


def _turns(source: Array, target: Array) -> list[Loop] | None:
    """The loops of a copy that blocks can speed up. The last two are contiguous in the source, and in the target."""
    views = geometry_of((source, target))
    *outer, across = loops_over(views, memory_order(views), ())
    down = next((loop for loop in outer if loop.strides[0] == source.itemsize), None)
    if not down or across.strides[1] != target.itemsize or target.itemsize > 8:
        return None
    outer.remove(down)
    return [*outer, down, across] if min(down.extent, across.extent) >= _SMALLEST_BLOCK else None


@cache
def cpu_source(itemsize: int, side: int, rank: int) -> str:
    code, row = Function(), vector(side, f"i{8 * itemsize}")
    source, target = code.next_slot("ptr"), code.next_slot("ptr")
    *outer, (rows, _, target_stride), (columns, source_stride, _) = (
        [code.next_slot() for _ in range(3)] for _ in range(rank + 2)
    )
    with ExitStack() as stack:
        for extent, *strides in outer:
            index = stack.enter_context(code.loop(0, extent))
            source, target = source + index * strides[0], target + index * strides[1]
        with (
            code.loop(0, rows, _PANEL) as panel,
            code.loop(0, columns, side) as j,
            code.loop(panel, code.least(panel + _PANEL, rows), side) as i,
        ):
            # A block at an edge moves back, and copies some elements again.
            i, j = code.least(i, rows - side), code.least(j, columns - side)
            source, target = source + j * source_stride + i * itemsize, target + i * target_stride + j * itemsize
            block = transposed([(source + n * source_stride).load(row) for n in range(side)])
            for n, value in enumerate(block):
                (target + n * target_stride).store(value)
    return str(code)
