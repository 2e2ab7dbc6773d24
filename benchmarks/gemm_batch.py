"""Batched GEMM beside MKL's `cblas_?gemm_batch` and a NumPy loop, all on the same number of threads.

MKL's arguments are built once, with products of equal sizes in one group, and it writes to the same array as daskmap.
"""

import ctypes
import importlib.metadata
from functools import partial

import numpy as np
from batches import inception_sizes, operands, random_sizes
from common import best_seconds, print_host, print_row
from threadpoolctl import threadpool_limits

import daskmap as dm
from daskmap.kernels.arrays import address
from daskmap.kernels.contraction import Contract
from daskmap.prepared import GemmBatch

CASES = {
    "256 of 8–32": random_sizes(256, 8, 32),
    "256 of 8–128": random_sizes(256, 8, 128),
    "256 of 16³": random_sizes(256, 16, 16),
    "4,096 of 2–8": random_sizes(4096, 2, 8),
    "Inception": inception_sizes(),
}
ROW_MAJOR, AS_STORED = 101, 111


def load_mkl():
    (library,) = (file for file in importlib.metadata.files("mkl") if file.name.startswith("libmkl_rt.so"))
    return ctypes.CDLL(str(library.locate()))


def mkl_call(mkl, sizes, a, b, c):
    groups, which, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    order, (m, n, k) = np.argsort(which.ravel(), kind="stable"), groups.T.astype(np.int32, order="C")
    a_at, b_at, c_at = (np.array([address(each[number]) for number in order]) for each in (a, b, c))
    stored, one, zero = np.full(len(m), AS_STORED, np.int32), np.ones(len(m), c.dtype), np.zeros(len(m), c.dtype)
    arguments = [ROW_MAJOR, stored, stored, m, n, k, one, a_at, k, b_at, n, zero, c_at, n]
    arguments += [len(m), counts.astype(np.int32)]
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
        with threadpool_limits(threads):
            mkl.MKL_Set_Num_Threads(threads)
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
