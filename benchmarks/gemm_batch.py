"""Batched GEMM beside MKL's `cblas_?gemm_batch` and a NumPy loop, all on the same number of threads.

MKL's arguments are built once, with products of equal sizes in one group, and it writes to the same array as daskmap.
"""

import ctypes
from functools import partial

import numpy as np
from batches import SMALL_BATCHES, groups_of, inception_sizes, operands, random_sizes
from mkl_library import ROW_MAJOR, load_mkl, on_threads
from printing import print_host, print_row
from timing import best_seconds

import daskmap as dm
from daskmap.kernels.arrays import address
from daskmap.kernels.contraction import Contract
from daskmap.prepared import GemmBatch

CASES = SMALL_BATCHES | {"4,096 of 2–8": random_sizes(4096, 2, 8), "Inception": inception_sizes()}
AS_STORED = 111


def mkl_call(mkl, sizes, a, b, c):
    order, counts, m, n, k = groups_of(sizes)
    a_at, b_at, c_at = (np.array([address(each[number]) for number in order]) for each in (a, b, c))
    stored, one, zero = np.full(len(m), AS_STORED, np.int32), np.ones(len(m), c.dtype), np.zeros(len(m), c.dtype)
    arguments = [ROW_MAJOR, stored, stored, m, n, k, one, a_at, k, b_at, n, zero, c_at, n, len(m), counts]
    function = getattr(mkl, f"cblas_{'sdcz'['fdFD'.index(c.dtype.char)]}gemm_batch")
    return partial(function, *(x if isinstance(x, int) else x.ctypes.data_as(ctypes.c_void_p) for x in arguments))


def loop(a, b):
    return [x @ y for x, y in zip(a, b)]  # noqa: B905


def race(mkl, name, sizes, dtype):
    a, b, c = operands(sizes, dtype)
    lists = [[x.copy() for x in each] for each in (a, b)]
    prepared = [partial(GemmBatch(a, b), a, b, out=c), mkl_call(mkl, sizes, a, b, c)]
    for contender in prepared:
        c.data[:] = 0
        contender()
        np.testing.assert_allclose(c.data, dm.Ragged.pack(loop(a, b)).data, atol=1e-3)
    afresh = [lambda: GemmBatch(*lists)(*lists), lambda: dm.gemm_batch(*lists).compute()]
    ours, theirs, numpys, eager, lazy = timed(mkl, *prepared, partial(loop, *lists), *afresh)
    flops = sizes.prod(axis=1).sum() * (8 if c.dtype.kind == "c" else 2)
    print_row(name, dtype, f"{flops / ours / 1e9:.0f}", theirs / ours, numpys / ours, numpys / eager, numpys / lazy)


def race_stacks(mkl):
    def ratio(a, b):
        kernel, box = Contract(((0, 1, 3), (0, 3, 2)), (0, 1, 2), a.dtype), tuple(map(range, (*a.shape, a.shape[-1])))
        ours, numpys = timed(mkl, partial(kernel, box, a, b), partial(np.matmul, a, b))
        return numpys / ours

    print_row("`numpy.matmul` over the tile kernel", "float64", "float64, B transposed", "complex128", heading=True)
    for count, side in [(50_000, 3), (10_000, 8), (2048, 16), (1024, 32), (1024, 40)]:
        a, b = np.random.default_rng(0).random((2, count, side, side))
        print_row(f"{count:,} of {side}³", ratio(a, b), ratio(a, b.swapaxes(1, 2)), ratio(a + 0j, b + 0j))


def timed(mkl, *functions):
    """The threads of OpenMP and OpenBLAS spin for a while after their work, and would slow the next contender."""
    return best_seconds(*functions, rounds=5, pause=0.25 * (mkl.MKL_Get_Max_Threads() > 1))


def main():
    print_host()
    mkl = load_mkl()
    for threads in (1, 2):
        with on_threads(mkl, threads):
            peers = "MKL, ratio", "NumPy loop, ratio", "loop over `GemmBatch` from lists", "loop over `gemm_batch`"
            print_row(f"{threads} thread", "dtype", "GFLOP/s", *peers, heading=True)
            for name, sizes in CASES.items():
                for dtype in ("float64", "float32", "complex128"):
                    race(mkl, name, sizes, dtype)
            print()
            race_stacks(mkl)
            print()


if __name__ == "__main__":
    main()
