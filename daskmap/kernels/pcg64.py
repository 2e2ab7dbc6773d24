"""The numbers of NumPy's `Generator.random`, made on a GPU for any box of the array that they would fill.

PCG64 (O'Neill, 2014) steps a 128-bit state by `state · multiplier + increment`. Any number of steps is again such a
map, so with a table for the powers of two each thread jumps straight to its own elements (Brown, 1994).
"""

import math
from functools import cache

import numpy as np

from daskmap.kernels.arrays import address
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cuda import THREADS, Launch, Source, c_type
from daskmap.kernels.codegen.cuda_indexing import HUGE, Indexing, loop_slots
from daskmap.kernels.loops.nest import View, loops_over
from daskmap.kernels.transfer import to_device
from daskmap.program.expr import FLOAT32
from daskmap.program.op import Array, DType

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MODULUS = 1 << 128
_SHARE = 128
"""Elements for each thread, which repay its first and longest jump."""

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
    """Fills a tile in C order. Its corner is the stream's number `first`, and each axis moves on by its step."""
    if not tile.size:
        return
    loops = loops_over([View(tile.shape, steps)], range(tile.ndim), ())
    state = bits.state["state"]
    jumps = to_device(_jumps(state["inc"]), gpu=True)
    launch = Launch(_source(tile.dtype, len(loops), tile.size >= HUGE), (math.ceil(tile.size / (THREADS * _SHARE)),))
    geometry = loop_slots((loop.extent, loop.strides) for loop in loops)
    launch(slots([address(tile), address(jumps), first]) + state["state"].to_bytes(16, "little") + geometry)


def _jumps(increment: int) -> Array:
    multiplier, table = _MULTIPLIER, b""
    for _ in range(64):
        table += multiplier.to_bytes(16, "little") + increment.to_bytes(16, "little")
        increment = (multiplier + 1) * increment % _MODULUS
        multiplier = multiplier * multiplier % _MODULUS
    return np.frombuffer(table, np.uint64)


@cache
def _source(dtype: DType, rank: int, is_huge: bool) -> str:
    """One word of the stream gives one float64, or two float32, of which the low half comes first."""
    code, loops = Source(), range(rank)
    code.declare(_FUNCTIONS)
    code.parameter(f"{c_type(dtype)}* __restrict__", "tile")
    code.parameter("const Jump* __restrict__", "jumps")
    for name in ("first", "seed_low", "seed_high"):
        code.parameter("unsigned long long", name)
    indexing = Indexing(code, rank, 1, is_huge)
    indexing.count(loops, "size")
    code.line("Wide state = {seed_low, seed_high};", "unsigned long long taken = 0;")
    code.let(indexing.type, f"({indexing.type})blockIdx.x * {THREADS * _SHARE} + threadIdx.x", "element")
    with code.block(f"for (int n = 0; n < {_SHARE} && element < size; ++n, element += {THREADS})"):
        indexing.split("element", loops)
        code.let("unsigned long long", indexing.moved("first", 0, loops), "position")
        code.let("unsigned long long", f"position / {8 // dtype.itemsize} + 1", "needed")
        code.line("state = advanced(state, needed - taken, jumps);", "taken = needed;")
        if dtype == FLOAT32:
            code.line("tile[element] = ((unsigned)(output(state) >> position % 2 * 32) >> 8) * (1.0f / (1 << 24));")
        else:
            code.line("tile[element] = (output(state) >> 11) * (1.0 / (1ull << 53));")
    return str(code)
