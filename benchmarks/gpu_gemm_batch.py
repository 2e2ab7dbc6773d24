"""Batched GEMM beside a CuPy loop and cuBLAS's grouped GEMM, and what each engine adds. Needs a GPU.

It then times both heuristics on random batches, fits the selector to them, and rewrites `selector.json`.
"""

import ctypes
import dataclasses
import time
from functools import partial

import cupy
import msgspec
import numpy as np
from batches import inception_sizes, operands, random_sizes
from common import geometric_mean, print_row
from cuda import pathfinder

import daskmap as dm
from daskmap.kernels.contraction import cuda as cublas
from daskmap.kernels.gemm_batch import batching, cuda, stacks
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.shapes import Pairs
from daskmap.prepared import GemmBatch

CASES = {
    "256 of 8–32": random_sizes(256, 8, 32),
    "256 of 8–128": random_sizes(256, 8, 128),
    "256 of 16³": random_sizes(256, 16, 16),
    "16,384 of 8–32": random_sizes(16384, 8, 32),
    "4,096 of 8–128": random_sizes(4096, 8, 128),
    "256 of 128–512": random_sizes(256, 128, 512),
    "Inception": inception_sizes(),
}
FITTED_BATCHES = 120


def seconds(function, least=0.005):
    """Of one call among many in a row, on the host's clock, so that the slower of the host and the GPU counts."""

    def timed(count):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(count):
            function()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / count

    function()
    count = int(least / timed(1)) + 1
    return min(timed(count) for _ in range(3))


def grouped_call(sizes, a, b, c):
    """Products of equal sizes are one group. In cuBLAS's column-major terms, Cᵀ = BᵀAᵀ."""
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    function = getattr(library, f"cublas{'S' if c.dtype == np.float32 else 'D'}gemmGroupedBatched")
    groups, which, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    order, (m, n, k) = np.argsort(which.ravel(), kind="stable"), groups.T.astype(np.int32, order="C")
    tables = [cupy.asarray(x.data.data.ptr + x._packed.shapes.offsets[order] * x.dtype.itemsize) for x in (a, b, c)]
    a_at, b_at, c_at = (ctypes.c_void_p(table.data.ptr) for table in tables)
    stored, one, zero = np.zeros(len(m), np.int32), np.ones(len(m), c.dtype), np.zeros(len(m), c.dtype)
    handle = ctypes.c_void_p(cupy.cuda.get_cublas_handle())
    given = [handle, stored, stored, n, m, k, one, b_at, n, a_at, k, zero, c_at, n, len(m), counts.astype(np.int32)]
    arguments = [x.ctypes.data_as(ctypes.c_void_p) if isinstance(x, np.ndarray) else x for x in given]

    def call(alive=tables):
        assert function(*arguments) == 0

    return call


def launch(a, b, c, **choices):
    a, b = a._packed, b._packed
    kernel = cuda.Kernel(Pairs(a.shapes, b.shapes), np.arange(len(c)), c.dtype, cuda.Choices(**choices))
    return partial(kernel, a.located(c.dtype), b.located(c.dtype), Scaling(), c.data)


def race(name, sizes, dtype):
    a, b, c = operands(sizes, dtype, gpu=True)
    triples = list(zip(a, b, c, strict=True))
    contenders = [
        lambda: [cupy.matmul(x, y, out=z) for x, y, z in triples],
        grouped_call(sizes, a, b, c),
        partial(GemmBatch(a, b), a, b, out=c),
        launch(a, b, c, threads=256, shape=0, heuristic=batching.singly),
        launch(a, b, c, heuristic=batching.singly),
        launch(a, b, c),
    ]
    expected = dm.Ragged.pack([x @ y for x, y in zip(*dm.compute(a, b), strict=True)]).data
    for contender in contenders:
        c.data.fill(0)
        contender()
        np.testing.assert_allclose(c.data.get(), expected, atol=1e-3)
    loop, grouped, ours, plain, tiled, batched = map(seconds, contenders)
    rate = 2 * sizes.prod(axis=1).sum() / ours / 1e12
    print_row(name, dtype, f"{ours * 1e6:.0f}", rate, loop / ours, grouped / ours, plain / tiled, tiled / batched)
    return min(loop, grouped) / ours


def race_stacks():
    print_row("stacks", "dtype", "daskmap, µs", "cuBLAS's strided batch, ratio", heading=True)
    for dtype in ("float32", "float64"):
        for count, side in [(100_000, 3), (100_000, 8), (20_000, 16), (8192, 32)]:
            a, b, c = cupy.random.default_rng(0).random((3, count, side, side), dtype)
            ours, theirs = (seconds(partial(matmul, a, b, c)) for matmul in (stacks.matmul, cublas.matmul))
            print_row(f"{count:,} of {side}³", dtype, f"{ours * 1e6:.0f}", theirs / ours)


def fit_selector(name):
    rng, features, times = np.random.default_rng(0), [], []
    memory = cupy.ones((3, 1 << 28), np.float32)
    for _ in range(FITTED_BATCHES):
        most = 2 ** rng.uniform(3, [7, 7, 9])
        count = min(int(2 ** rng.uniform(8, 15)), int(memory.shape[1] / (most.prod() / most.min())))
        sizes = rng.integers(most * rng.random() + 1, most + 1, (count, 3), endpoint=True)
        shapes = (sizes[:, columns] for columns in ([0, 2], [2, 1], [0, 1]))
        given = [dm.Ragged(row[: each.prod(axis=1).sum()], each) for row, each in zip(memory, shapes, strict=True)]
        times.append([seconds(launch(*given, heuristic=h)) for h in (batching.by_threshold, batching.in_pairs)])
        features.append(batching.Selector.features(*sizes.T))
    features, times = np.array(features), np.array(times)
    weights = np.linalg.lstsq(features[::2], np.log(times[::2, 0] / times[::2, 1]))[0]
    held_out = times[1::2] / times[1::2].min(axis=1, keepdims=True)
    chosen = np.where(features[1::2] @ weights > 0, held_out[:, 1], held_out[:, 0])
    print_row("time over the better heuristic's, on held-out batches", "threshold", "binary", "selected", heading=True)
    print_row("mean", *(f"{geometric_mean(each):.3f}" for each in (*held_out.T, chosen)))
    fitted = dataclasses.replace(batching.selector(), fitted_on=name, weights=weights.round(4).tolist())
    batching.SELECTOR.write_bytes(msgspec.json.encode(fitted) + b"\n")
    batching.selector.cache_clear()
    print(f"\nWrote {batching.SELECTOR}: {fitted}")


def main():
    print(name := cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), end="\n\n")
    peers = "CuPy loop, ratio", "grouped cuBLAS, ratio", "gain from tiling", "gain from batching"
    print_row("products", "dtype", "daskmap, µs", "TFLOP/s", *peers, heading=True)
    for dtype in ("float32", "float64"):
        ratios = [race(case, sizes, dtype) for case, sizes in CASES.items()]
        print_row("mean, over the faster peer", dtype, "", "", "", geometric_mean(ratios), "", "")
    print()
    race_stacks()
    print()
    fit_selector(name)


if __name__ == "__main__":
    main()
