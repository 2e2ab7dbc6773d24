"""Copies between arrays whose contiguous axes differ, in square blocks, so that both are walked by cache lines."""

import math
from contextlib import ExitStack
from functools import cache

from daskmap.kernels.arrays import address, aligned_empty, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import is_affordable, load, processor
from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_type, element
from daskmap.kernels.codegen.ir import Function, vector
from daskmap.kernels.codegen.vectors import transposed
from daskmap.kernels.loops import outermost
from daskmap.kernels.loops.nest import Loop, geometry_of, loops_over, memory_order
from daskmap.kernels.threads import cut, in_parallel, threads_for
from daskmap.program.op import Array, DType

WORTH_A_KERNEL = 1 << 19
"""Elements. Smaller copies stay in the cache, where NumPy does well enough."""

_SMALLEST_BLOCK = 4
_PANEL = 256
"""Rows of the target that are written side by side."""
_GPU_BLOCK = 32


def contiguous(array: Array) -> Array:
    """A copy in C order."""
    copy(array, made := aligned_empty(array.shape, array.dtype, on_gpu(array)))
    return made


def copy(source: Array, target: Array) -> None:
    """`target[...] = source`, for arrays that do not overlap."""
    is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
    pays = not on_gpu(target) and target.size >= WORTH_A_KERNEL and is_affordable()
    if not (pays and is_alike and _turns(source, target)):
        target[...] = source
    else:
        axis, threads = outermost(target), threads_for(target.size)
        in_parallel(lambda part: transpose(*cut([source, target], axis, part)), target.shape[axis], threads)


def transpose(source: Array, target: Array) -> None:
    """The same, by a kernel whatever the size. On a GPU the arrays are matrices."""
    if not (loops := _turns(source, target)):
        target[...] = source
        return
    *outer, down, across = loops
    arguments = slots([address(source), address(target), *(n for x in loops for n in (x.extent, *x.strides))])
    if on_gpu(target):
        blocks = math.prod(-(-loop.extent // _GPU_BLOCK) for loop in (down, across))
        Launch(cuda_source(target.dtype), (min(blocks, 1 << 16),))(arguments)
    else:
        cpu, shortest = processor(), min(down.extent, across.extent)
        side = max(min(cpu.vector_bytes // target.itemsize, 16, 1 << shortest.bit_length() - 1), _SMALLEST_BLOCK)
        load(cpu_source(target.itemsize, side, len(outer)), cpu)(arguments)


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
    with ExitStack() as loops:
        for extent, *strides in outer:
            index = loops.enter_context(code.loop(0, extent))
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


@cache
def cuda_source(dtype: DType) -> str:
    code, side, size = Source(), _GPU_BLOCK, dtype.itemsize
    for name in ("source", "target"):
        code.parameter("char*", name)
    for name in ("rows", "unit", "target_stride", "columns", "source_stride", "same_unit"):
        code.parameter("long long", name)
    code.line(f"__shared__ {c_type(dtype)} block[{side}][{side + 1}];  // Padded against bank conflicts.")
    code.let("long long", f"(columns + {side - 1}) / {side}", "across")
    code.let("int", f"threadIdx.x % {side}", "x")
    each_y = f"for (int y = threadIdx.x / {side}; y < {side}; y += {THREADS // side})"
    with code.block(f"for (long long n = blockIdx.x; n / across * {side} < rows; n += gridDim.x)"):
        code.line(f"long long i = n / across * {side}, j = n % across * {side};")
        with code.block(each_y):
            read = element(f"source + (j + y) * source_stride + (i + x) * {size}", dtype)
            code.line(f"if (i + x < rows && j + y < columns) block[y][x] = {read};")
        code.line("__syncthreads();")
        with code.block(each_y):
            written = element(f"target + (i + y) * target_stride + (j + x) * {size}", dtype)
            code.line(f"if (i + y < rows && j + x < columns) {written} = block[x][y];")
        code.line("__syncthreads();")
    return str(code)
