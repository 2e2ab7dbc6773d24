"""Copies between arrays whose contiguous axes differ, in square blocks, so that both are walked by cache lines.

The kernel here is the CPU's. A GPU's is `loops/cuda_blocked.py`.
"""

from contextlib import ExitStack
from functools import cache

import numpy as np

from daskmap.kernels import loops
from daskmap.kernels.arrays import address, aligned_empty, on_gpu
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import can_generate, load, processor
from daskmap.kernels.codegen.ir import Function, IRValue, vector
from daskmap.kernels.codegen.vectors import transpose_block
from daskmap.kernels.loops.nest import Loop, geometry_of, loops_over, memory_order
from daskmap.kernels.repetition import expected_calls
from daskmap.kernels.threads import parallel_for, slice_along, threads_for
from daskmap.program.box import Shape
from daskmap.program.expr import cast, operand, store
from daskmap.program.op import Array, DType

MIN_GENERATED_SIZE = 1 << 19
"""The fewest elements for which a CPU generates a kernel. Smaller copies stay in the cache, where NumPy does well."""

_MIN_REPEATED_SIZE = 1 << 16
"""The fewest for each of a chain's many copies."""
_MIN_BLOCK_SIDE = 4
_MAX_BLOCK_SIDE = 16
_MAX_ITEMSIZE = 8
"""The kernel moves each element as one integer lane of a vector."""
_PANEL_ROWS = 256
"""This many rows of the target are written side by side."""


def contiguous_copy(array: Array, dtype: DType | None = None) -> Array:
    """Return a copy in C order, converted to `dtype` if one is given."""
    target = aligned_empty(array.shape, array.dtype if dtype is None else dtype, on_gpu(array))
    copy(array, target)
    return target


def as_contiguous(array: Array, dtype: DType | None = None) -> Array:
    """Return the array in C order and in that dtype. It is copied only if it must be."""
    if array.flags.c_contiguous and (dtype is None or dtype == array.dtype):
        return array
    return contiguous_copy(array, dtype)


def reshape_tile(array: Array, shape: Shape) -> Array:
    """Return `array.reshape(shape)`. Where that needs a large copy, the copy is blocked."""
    if array.size >= MIN_GENERATED_SIZE and array.shape != shape and not array.flags.c_contiguous:
        # An array with the same strides and no data lets NumPy say whether a view exists, for a CuPy array too.
        dummy = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), array.shape, array.strides)
        try:
            dummy.reshape(shape, copy=False)
        except ValueError:
            array = contiguous_copy(array)
    return array.reshape(shape)


def copy(source: Array, target: Array) -> None:
    """Set `target[...] = source`, for arrays of one rank on one device that do not overlap."""
    if on_gpu(target):
        if target.size:
            value = cast(operand(0, source.dtype), target.dtype)
            loops.run((store(1, value),), [source, target])
    elif _repays_a_kernel(target.size) and can_generate() and can_copy_in_blocks(source, target):
        transpose_in_parallel(source, target)
    else:
        target[...] = source


def _repays_a_kernel(size: int) -> bool:
    return size >= _MIN_REPEATED_SIZE and size * expected_calls() >= MIN_GENERATED_SIZE


def can_copy_in_blocks(source: Array, target: Array) -> bool:
    """Return whether two arrays on a CPU are alike, but contiguous along different axes."""
    is_alike = source.shape == target.shape and source.dtype == target.dtype
    if not is_alike:
        return False
    # This is the common case, and far quicker to see than the loops are to work out.
    axes = zip(target.shape, source.strides, target.strides, strict=True)
    if any(extent > 1 and one == other == target.itemsize for extent, one, other in axes):
        return False
    return _blocked_loops(source, target) is not None


def transpose_in_parallel(source: Array, target: Array) -> None:
    """Do as `transpose` does on a CPU, in as many threads as the size repays."""
    axis = loops.outermost_axis(target)

    def transpose_part(part: slice) -> None:
        transpose(*slice_along([source, target], axis, part))

    parallel_for(transpose_part, target.shape[axis], threads_for(target.size))


def transpose(source: Array, target: Array) -> None:
    """Set `target[...] = source` for arrays of one shape and dtype, by the blocked kernel however small they are."""
    if on_gpu(target):
        copy(source, target)
    elif nest := _blocked_loops(source, target):
        *outer, down, across = nest
        cpu = processor()
        lanes = cpu.vector_bytes // target.itemsize
        side = _block_side(min(down.extent, across.extent), lanes)
        kernel = load(_source(target.itemsize, side, len(outer)), cpu)
        geometry = (number for loop in nest for number in (loop.extent, *loop.strides))
        kernel(slots([address(source), address(target), *geometry]))
    else:
        target[...] = source


def _block_side(shortest_extent: int, lanes: int) -> int:
    """Return the side of a block: a power of two that fits the arrays and, if it can, one vector."""
    largest_that_fits = 1 << (shortest_extent.bit_length() - 1)
    return max(min(lanes, _MAX_BLOCK_SIDE, largest_that_fits), _MIN_BLOCK_SIDE)


def _blocked_loops(source: Array, target: Array) -> list[Loop] | None:
    """Return the loops of a copy, or None if blocks cannot speed it up.

    The last loop is contiguous in the target, and the one before it in the source.
    """
    views = geometry_of((source, target))
    *outer, across = loops_over(views, memory_order(views), ())
    down = next((loop for loop in outer if loop.strides[0] == source.itemsize), None)
    if not down or across.strides[1] != target.itemsize or target.itemsize > _MAX_ITEMSIZE:
        return None
    if min(down.extent, across.extent) < _MIN_BLOCK_SIDE:
        return None
    outer.remove(down)
    return [*outer, down, across]


@cache
def _source(itemsize: int, side: int, outer_loops: int) -> str:
    """Return the LLVM IR of the kernel. Rows and columns are the target's."""
    code = Function()

    def next_loop() -> tuple[IRValue, IRValue, IRValue]:
        """Read a loop's extent, its stride in the source and its stride in the target."""
        return code.next_slot(), code.next_slot(), code.next_slot()

    source = code.next_slot("ptr")
    target = code.next_slot("ptr")
    outer = [next_loop() for _ in range(outer_loops)]
    rows, _, target_stride = next_loop()
    columns, source_stride, _ = next_loop()
    vector_type = vector(side, f"i{8 * itemsize}")
    with ExitStack() as open_loops:
        for extent, source_step, target_step in outer:
            index = open_loops.enter_context(code.loop(0, extent))
            source += index * source_step
            target += index * target_step
        with (
            code.loop(0, rows, _PANEL_ROWS) as panel,
            code.loop(0, columns, side) as column,
            code.loop(panel, code.minimum(panel + _PANEL_ROWS, rows), side) as row,
        ):
            # A block at an edge moves back, and copies some elements again.
            row = code.minimum(row, rows - side)
            column = code.minimum(column, columns - side)
            source = source + column * source_stride + row * itemsize
            target = target + row * target_stride + column * itemsize
            block = [(source + n * source_stride).load(vector_type) for n in range(side)]
            for n, value in enumerate(transpose_block(block)):
                (target + n * target_stride).store(value)
    return str(code)
