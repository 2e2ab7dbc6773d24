"""Batched GEMM beside a CuPy loop and cuBLAS's grouped GEMM, and what each engine adds. Needs a GPU.

First it times the policies on random batches, fits the selector to them, and rewrites `selector.json`.
"""

import ctypes
import itertools
from functools import partial

import cupy
import numpy as np
from batches import SMALL_BATCHES, groups_of, inception_sizes, operands, random_sizes
from cuda import pathfinder
from gpu_start import gpu_name, is_small_run
from gpu_timing import seconds
from printing import geometric_mean, print_row
from train_selector import fit_selector, launch, write

from daskmap.kernels import cublas
from daskmap.kernels.gemm_batch import stacks
from daskmap.kernels.gemm_batch.selection import POLICIES, Policy
from daskmap.prepared import GemmBatch

CASES = SMALL_BATCHES | {
    "16,384 of 8–32": random_sizes(16384, 8, 32),
    "4,096 of 8–128": random_sizes(4096, 8, 128),
    "256 of 128–512": random_sizes(256, 128, 512),
    "Inception": inception_sizes(),
}
LOOPED = 256
"""The CuPy loop is timed on so many products, and scaled up to the whole batch."""


def grouped_call(sizes, a, b, c):
    """In cuBLAS's column-major terms, Cᵀ = BᵀAᵀ."""
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    function = getattr(library, f"cublas{'S' if c.dtype == np.float32 else 'D'}gemmGroupedBatched")
    order, counts, m, n, k = groups_of(sizes)
    tables = [cupy.asarray(x.data.data.ptr + x._packed.shapes.offsets[order] * x.dtype.itemsize) for x in (a, b, c)]
    a_at, b_at, c_at = (ctypes.c_void_p(table.data.ptr) for table in tables)
    stored, one, zero = np.zeros(len(m), np.int32), np.ones(len(m), c.dtype), np.zeros(len(m), c.dtype)
    handle = ctypes.c_void_p(cupy.cuda.get_cublas_handle())
    given = [handle, stored, stored, n, m, k, one, b_at, n, a_at, k, zero, c_at, n, len(m), counts]
    arguments = [x.ctypes.data_as(ctypes.c_void_p) if isinstance(x, np.ndarray) else x for x in given]

    def call(alive=tables):
        assert function(*arguments) == 0

    return call


def race(name, sizes, dtype):
    a, b, c = operands(sizes, dtype, gpu=True)
    triples = list(itertools.islice(zip(a, b, c, strict=True), LOOPED))
    contenders = [
        lambda: [cupy.matmul(x, y, out=z) for x, y, z in triples],
        grouped_call(sizes, a, b, c),
        partial(GemmBatch(a, b), a, b, out=c),
        launch(a, b, c, Policy(threads=256, shape=0)),
        launch(a, b, c, POLICIES["singly"]),
        launch(a, b, c, None),
    ]
    cupy.cuda.Device().synchronize()
    contenders[1]()
    expected = c.data.copy()
    for contender in contenders[2:]:
        c.data.fill(0)
        contender()
        assert float(abs(c.data - expected).max()) < 1e-3
    grouped, ours, plain, tiled, selected = map(seconds, contenders[1:])
    loop = seconds(contenders[0]) * len(sizes) / len(triples)
    rate = 2 * sizes.prod(axis=1).sum() / ours / 1e12
    print_row(name, dtype, f"{ours * 1e6:.0f}", rate, loop / ours, grouped / ours, plain / tiled, tiled / selected)
    return min(loop, grouped) / ours


def race_stacks(cases):
    print_row("stacks", "dtype", "daskmap, µs", "cuBLAS's strided batch, ratio", heading=True)
    for dtype in ("float32", "float64"):
        for count, side in cases:
            a, b, c = cupy.random.default_rng(0).random((3, count, side, side), dtype)
            ours, theirs = (seconds(partial(matmul, a, b, c)) for matmul in (stacks.matmul, cublas.matmul))
            print_row(f"{count:,} of {side}³", dtype, f"{ours * 1e6:.0f}", theirs / ours)


def main():
    is_small = is_small_run(__doc__)
    print(name := gpu_name(), end="\n\n")
    if is_small:
        fit_selector(name, budget=0, elements=1 << 12)
    else:
        write(fit_selector(name, budget=18, elements=1 << 28))
    print()
    peers = "CuPy loop, ratio", "grouped cuBLAS, ratio", "gain from tiling", "gain from the selector"
    print_row("products", "dtype", "daskmap, µs", "TFLOP/s", *peers, heading=True)
    cases = {"4 of 8–32": random_sizes(4, 8, 32)} if is_small else CASES
    for dtype in ("float32", "float64"):
        ratios = [race(case, sizes, dtype) for case, sizes in cases.items()]
        print_row("mean, over the faster peer", dtype, "", "", "", geometric_mean(ratios), "", "")
    print()
    race_stacks([(4, 3)] if is_small else [(100_000, 3), (100_000, 8), (20_000, 16), (8192, 32)])


if __name__ == "__main__":
    main()
