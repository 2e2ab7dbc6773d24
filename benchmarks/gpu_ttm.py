"""Trains the GPU's tree of sparse kernels and writes it into the package. Then times `Ttm` beside cuSPARSE."""

import contextlib
from functools import partial

import cupy
import numpy as np
from cupy_backends.cuda.libs import cusparse
from gpu_start import gpu_name, is_small_run
from gpu_timing import seconds
from printing import geometric_mean, print_row
from sparse_tensors import as_array, random_entries
from train_ttm import train, write

from daskmap.kernels.sparse.choice import Method
from daskmap.prepared import Ttm

CASES = [(1.1, "Poisson"), (10, "Poisson"), (100, "Poisson"), (10, "power law")]
ALGORITHMS = (0, 6, 12)
"""Of cusparseSpMM: its default, and CSR's second and third, which suit row-major matrices."""


def cusparse_calls(product, u, out):
    """`cusparseSpMM` by each of its algorithms, on the fibres that are not empty, with all arguments built once."""
    tile, values, columns = product._tables(u, u.dtype, has_rows=False)
    starts = cupy.concatenate([cupy.zeros(1, np.int32), tile.ends.astype(np.int32)])
    columns, real, index = columns.astype(np.int32), cupy.cuda.runtime.CUDA_R_32F, cusparse.CUSPARSE_INDEX_32I
    tables = (each.data.ptr for each in (starts, columns, values))
    a = cusparse.createCsr(len(out), len(u), len(columns), *tables, index, index, 0, real)
    b, c = (cusparse.createDnMat(*x.shape, x.shape[1], x.data.ptr, real, cusparse.CUSPARSE_ORDER_ROW) for x in (u, out))
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    for algorithm in ALGORITHMS:
        arguments = (
            cupy.cuda.Device().cusparse_handle,
            0,
            0,
            one.ctypes.data,
            a,
            b,
            zero.ctypes.data,
            c,
            real,
            algorithm,
        )
        with contextlib.suppress(cusparse.CuSparseError):
            workspace = cupy.empty(max(cusparse.spMM_bufferSize(*arguments), 1), np.uint8)
            cusparse.spMM(*arguments, workspace.data.ptr)
            yield partial(cusparse.spMM, *arguments, workspace.data.ptr)


def race(nonzeros, ranks, cases):
    rng, ratios = np.random.default_rng(0), []
    columns = "rank", *Method, "chosen", "cuSPARSE", "ratio"
    print_row(f"{nonzeros:,} nonzeros in float32, µs", *columns, heading=True)
    for mean, spread in cases:
        tensor = as_array(*random_entries(rng, nonzeros, mean, spread, 3, length := nonzeros // 100, "float32"))
        products = [Ttm(tensor, 2, method=method) for method in (*Method, None)]
        for rank in ranks:
            u = cupy.asarray(rng.random((length, rank), np.float32))
            out, expected = cupy.empty((2, products[0].fibres, rank), np.float32)
            theirs = min(seconds(call) for call in cusparse_calls(products[-1], u, expected))
            for product in products:
                assert float(abs(product(u, out=out).data / expected - 1).max()) < 2e-2
            times = [seconds(partial(product, u, out=out)) for product in products]
            ratios.append(theirs / times[-1])
            print_row(f"{mean} a fibre, {spread}", rank, *(f"{t * 1e6:.0f}" for t in (*times, theirs)), ratios[-1])
    print_row("mean", *[""] * (len(columns) - 1), geometric_mean(ratios))


def main():
    is_small = is_small_run(__doc__)
    print(name := gpu_name(), end="\n\n")
    if is_small:
        train(name, tensors=2, most=1000, gpu=True)
    else:
        write(train(name, tensors=450, most=6_000_000, gpu=True, budget=25), gpu=True)
    print()
    race(*((2000, [16], CASES[-1:]) if is_small else (10_000_000, [16, 64], CASES)))


if __name__ == "__main__":
    main()
