"""Draws the numbers of NumPy's `Generator.random` on a GPU, for any box of the array that they would fill.

PCG64 (O'Neill, 2014) steps a 128-bit state by `state · multiplier + increment`. Any number of steps is again such a
map, so with a table for the powers of two each thread jumps straight to its own elements (Brown, 1994).
"""

import math
from functools import cache

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import THREADS, CudaSource, Launch, c_type
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.loops.nest import Geometry, loops_over
from daskmap.kernels.transfer import to_device
from daskmap.program.expr import FLOAT32
from daskmap.program.op import Array, DType

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128
_STATE_BYTES = 16
_JUMP_COUNT = 64
"""The table has a jump for each bit of a position in the stream."""
_ELEMENTS_PER_THREAD = 128
"""A thread draws this many numbers, which repays its first and longest jump."""

_FUNCTIONS = """
struct __align__(16) Wide { unsigned long long low, high; };
struct Jump { Wide multiplier, increment; };

// The state after so many more steps. The n-th jump of the table takes 2^n.
__device__ inline Wide advanced(Wide state, unsigned long long steps, const Jump* jumps) {
    for (; steps; steps &= steps - 1) {
        const Jump jump = jumps[__ffsll(steps) - 1];
        const Wide by = jump.multiplier;
        unsigned long long low = state.low * by.low + jump.increment.low;
        unsigned long long high = __umul64hi(state.low, by.low) + state.low * by.high + state.high * by.low;
        state = {low, high + jump.increment.high + (low < jump.increment.low)};
    }
    return state;
}

__device__ inline unsigned long long output(Wide state) {
    unsigned long long folded = state.high ^ state.low;
    unsigned rotation = state.high >> 58;
    return folded >> rotation | folded << (-rotation & 63);
}
"""


def fill_uniform(tile: Array, bits: np.random.PCG64, first: int, steps: tuple[int, ...]) -> None:
    """Fill a tile, which is in C order, with uniform numbers from the stream of `bits`.

    Its first element is number `first` of the stream, and a step along an axis moves on by that axis's `steps`.
    """
    if not tile.size:
        return
    loops = loops_over([Geometry(tile.shape, steps)], range(tile.ndim), ())
    state = bits.state["state"]
    jumps = to_device(_jump_table(state["inc"]), gpu=True)
    source = _source(tile.dtype, len(loops), is_huge=tile.size >= HUGE)
    blocks = math.ceil(tile.size / (THREADS * _ELEMENTS_PER_THREAD))
    seed = state["state"].to_bytes(_STATE_BYTES, "little")
    geometry = loop_slots((loop.extent, loop.strides) for loop in loops)
    launch = Launch(source, grid=(blocks,))
    launch(slots([address(tile), address(jumps), first]) + seed + geometry)


def _jump_table(increment: int) -> Array:
    """Return the multiplier and the increment that take 1, 2, 4, ... steps at once."""
    multiplier = _MULTIPLIER
    table = b""
    for _ in range(_JUMP_COUNT):
        table += multiplier.to_bytes(_STATE_BYTES, "little")
        table += increment.to_bytes(_STATE_BYTES, "little")
        increment = (multiplier + 1) * increment % _MODULUS
        multiplier = multiplier * multiplier % _MODULUS
    return np.frombuffer(table, np.uint64)


@cache
def _source(dtype: DType, rank: int, is_huge: bool) -> str:
    """Return the kernel. One word of the stream gives one float64, or two float32 with the low half first."""
    code = CudaSource()
    loops = range(rank)
    code.declare(_FUNCTIONS)
    code.parameter(f"{c_type(dtype)}* __restrict__", "tile")
    code.parameter("const Jump* __restrict__", "jumps")
    for name in ("first", "seed_low", "seed_high"):
        code.parameter("unsigned long long", name)
    indexing = Indexing(code, loops=rank, arrays=1, is_huge=is_huge)
    indexing.count(loops, "size")
    code.line("Wide state = {seed_low, seed_high};", "unsigned long long taken = 0;")
    elements_per_block = THREADS * _ELEMENTS_PER_THREAD
    code.let(indexing.type, f"({indexing.type})blockIdx.x * {elements_per_block} + threadIdx.x", "element")
    with code.block(f"for (int n = 0; n < {_ELEMENTS_PER_THREAD} && element < size; ++n, element += {THREADS})"):
        indexing.split("element", loops)
        code.let("unsigned long long", indexing.add_offset("first", 0, loops), "position")
        code.let("unsigned long long", f"position / {8 // dtype.itemsize} + 1", "needed")
        code.line("state = advanced(state, needed - taken, jumps);", "taken = needed;")
        if dtype == FLOAT32:
            code.line("tile[element] = ((unsigned)(output(state) >> position % 2 * 32) >> 8) * (1.0f / (1 << 24));")
        else:
            code.line("tile[element] = (output(state) >> 11) * (1.0 / (1ull << 53));")
    return str(code)
