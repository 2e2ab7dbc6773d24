"""Sparse tensor times matrix beside SciPy, MKL and pydata sparse, with layouts prepared on every side; and loading.

SciPy and MKL get the CSR matrix of the fibres that are not empty. pydata sparse gets the faster of COO and of GCXS
compressed for the mode. SciPy and pydata sparse have one thread, so they race only where daskmap has one too.
"""

import argparse
import ctypes
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import scipy.sparse
import sparse
from mkl_library import ROW_MAJOR, load_mkl, on_threads
from printing import print_host, print_row
from sparse_tensors import random_entries
from threadpoolctl import threadpool_limits
from timing import best_seconds, seconds_of

import daskmap as dm
from daskmap.prepared import Ttm

NONZEROS, MODE_LENGTH = 2_000_000, 10_000
AS_STORED, GENERAL = 10, 20


class Description(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diagonal", ctypes.c_int))


def mkl_call(mkl, matrix, u, out):
    """Its inspector has seen the matrix, and knows of the calls to come."""
    real, letter = (ctypes.c_double, "d") if u.dtype == np.float64 else (ctypes.c_float, "s")
    arrays = matrix.indptr[:-1], matrix.indptr[1:], matrix.indices, matrix.data, u, out
    *csr, b, c = (each.ctypes.data_as(ctypes.c_void_p) for each in arrays)
    handle, general, rank = ctypes.c_void_p(), Description(GENERAL), u.shape[1]
    assert not getattr(mkl, f"mkl_sparse_{letter}_create_csr")(ctypes.byref(handle), 0, *matrix.shape, *csr)
    assert not mkl.mkl_sparse_set_mm_hint(handle, AS_STORED, general, ROW_MAJOR, rank, 1000)
    assert not mkl.mkl_sparse_optimize(handle)
    arguments = AS_STORED, real(1), handle, general, ROW_MAJOR, b, rank, rank, real(0), c, rank
    return partial(getattr(mkl, f"mkl_sparse_{letter}_mm"), *arguments)


def race(mkl, mean, dtype):
    rng = np.random.default_rng(0)
    coords, values, shape = random_entries(rng, NONZEROS, mean, "Poisson", 3, MODE_LENGTH, dtype)
    _, rows = np.unique(coords[0] * shape[1] + coords[1], return_inverse=True)
    matrix = scipy.sparse.csr_array((values, (rows.astype(np.int32), coords[2].astype(np.int32))))
    listed = sparse.COO(coords, values, shape)
    for rank in (16, 64):
        u, unsorted = rng.random((MODE_LENGTH, rank), dtype), scipy.sparse.coo_array((values, tuple(coords)), shape)
        first = seconds_of(lambda: Ttm(unsorted, 2)(u))  # noqa: B023
        product = Ttm(unsorted, 2)
        ours, theirs = product(u), product(u).data
        theirs.fill(0)
        ratios = []
        for threads in (1, 2):
            with on_threads(mkl, threads):
                calls = partial(product, u, out=ours), mkl_call(mkl, matrix, u, theirs)
                ratios.append(best_seconds(*calls, rounds=5, pause=0.25 * (threads > 1)))
        with threadpool_limits(1):
            allocating, by_scipy = best_seconds(partial(product, u), partial(matrix.__matmul__, u), rounds=5)
            forms = listed, listed.asformat("gcxs", compressed_axes=(0, 1))
            by_pydata = min(best_seconds(*(partial(sparse.tensordot, x, u, (2, 0)) for x in forms), rounds=2))
        for each in (ours.data, theirs):
            np.testing.assert_allclose(each, matrix @ u, rtol=1e-4)
        peers = by_scipy / allocating, by_pydata / allocating, by_scipy / ratios[0][0], *(b / a for a, b in ratios)
        times = (f"{1e3 * each:.3g}" for each in (first, allocating, ratios[0][0]))
        print_row(mean, dtype, rank, product.method_for(u), *times, *peers)


def race_loading():
    coords, values, _ = random_entries(np.random.default_rng(0), 10_000_000, 10, "Poisson", 3, 100_000)
    table = pandas.DataFrame({**dict(enumerate(coords + 1)), 3: values})
    print_row("10 M nonzeros, s", "`dm.load`", "`pandas.read_csv`", "time over pandas's", heading=True)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "tensor.tns"
        for name, rows in (("sorted, as FROSTT's are", table.sort_values([0, 1, 2])), ("shuffled", table)):
            rows.to_csv(path, sep=" ", header=False, index=False, float_format="%.6f")
            calls = partial(dm.load, path), partial(pandas.read_csv, path, sep=" ", header=None)
            ours, theirs = best_seconds(*calls, rounds=3)
            print_row(name, ours, theirs, ours / theirs)


def race_products():
    mkl = load_mkl()
    times = "first call, ms", "ms", "ms with `out=`"
    peers = "SciPy", "pydata sparse", "SciPy, `out=`", "MKL, `out=`", "MKL, 2 threads"
    print_row("nonzeros a fibre", "dtype", "rank", "kernel", *times, *peers, heading=True)
    for mean in (1.1, 10, 100):
        for dtype in ("float64", "float32"):
            race(mkl, mean, dtype)


if __name__ == "__main__":
    parts = {"products": race_products, "loading": race_loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print_host()
    for part in [only] if only else parts:
        parts[part]()
        print()
