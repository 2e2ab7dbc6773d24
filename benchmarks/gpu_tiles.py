"""Whole expressions on one GPU, in one process, beside the speed of a plain copy, CuPy and bare cuBLAS.

A row's bytes are those of its inputs and its result, once each. Its kernel is timed alone, as a worker calls it, and
then with all that `compute` does around it.
"""

import contextlib
import math
import time
from functools import partial
from unittest import mock

import cupy
import ml_dtypes
import numpy as np
from gpu_start import gpu_name, is_small_run
from gpu_timing import seconds
from printing import geometric_mean, print_row

import daskmap as dm
from daskmap.kernels.assembly import Assembly
from daskmap.kernels.formula import Formula
from daskmap.kernels.moves import Move
from daskmap.kernels.transfer import to_device
from daskmap.program.box import whole

CHAINS = [
    ("2x + y", "f4", [(-1,)] * 2, lambda x, y: 2 * x + y),
    ("tanh(xy + ½)x − y", "f4", [(-1,)] * 2, lambda x, y: np.tanh(x * y + 0.5) * x - y),
    ("sin(x) exp(−y)", "f4", [(-1,)] * 2, lambda x, y: np.sin(x) * np.exp(-y)),
    ("sin(x) exp(−y)", "f8", [(-1,)] * 2, lambda x, y: np.sin(x) * np.exp(-y)),
    ("(x − row) / column, odd rows", "f4", [(-1, 1001), (1001,), (-1, 1)], lambda x, r, c: (x - r) / c),
    ("(3x + y) & 255", "i4", [(-1,)] * 2, lambda x, y: (3 * x + y) & 255),
    ("x conj(y) + 1", "c16", [(-1,)] * 2, lambda x, y: x * np.conj(y) + 1),
    ("xy + 1", "f2", [(-1,)] * 2, lambda x, y: x * y + 1),
    ("2x − xᵀ, as in MP2", "f8", [(48, -1, 48, 200), (48, 200, 48, -1)], lambda x, y: 2 * x - y.transpose(0, 3, 2, 1)),
]
REDUCTIONS = [
    ("Σ (x − y)²", "f4", [(-1,)] * 2, lambda x, y: ((x - y) ** 2).sum()),
    ("sum(0) of n × 32", "f4", [(-1, 32)], lambda x: x.sum(0)),
    ("sum(1) of n × 32", "f4", [(-1, 32)], lambda x: x.sum(1)),
    ("sum(0) of n × 3", "f8", [(-1, 3)], lambda x: x.sum(0)),
    ("sum(1) of n × 3", "f4", [(-1, 3)], lambda x: x.sum(1)),
    ("sum(0) of 12 × n", "f4", [(12, -1)], lambda x: x.sum(0)),
    ("max(1) of 7 × n", "f8", [(7, -1)], lambda x: x.max(1)),
    ("sum(0) of n × 10,001", "f4", [(-1, 10_001)], lambda x: x.sum(0)),
    ("sum(1) of n × 10,001", "f4", [(-1, 10_001)], lambda x: x.sum(1)),
    ("sum((0, 2)) of 100 × n × 50", "f8", [(100, -1, 50)], lambda x: x.sum((0, 2))),
    ("sum(1) of n × 365 × 24", "f4", [(-1, 365, 24)], lambda x: x.sum(1)),
    ("sum of a permuted array", "f8", [(64, -1, 100)], lambda x: x.transpose(2, 0, 1).sum()),
    ("count of x > ½", "f4", [(-1,)], lambda x: (x > 0.5).sum()),
]
TRANSPOSES = [
    ("n × 16,384", "f4", [(-1, 16_384)], lambda x: x.T.reshape(-1)),
    ("n × 10,001", "f8", [(-1, 10_001)], lambda x: x.T.reshape(-1)),
    ("n × 72³, reversed", "f8", [(-1, 72, 72, 72)], lambda x: x.T.reshape(-1)),
    ("n × 3", "f8", [(-1, 3)], lambda x: x.T.reshape(-1)),
    ("n × 2¹², reversed", "c8", [(-1, *[2] * 12)], lambda x: x.T.reshape(-1)),
]


def operands(shapes, dtype, size):
    """The first has about `size` bytes. An extent of -1 is the same in all."""
    free = max(size // np.dtype(dtype).itemsize // -math.prod(shapes[0]), 2)
    rng = cupy.random.default_rng(0)
    made = (rng.random([free if extent < 0 else extent for extent in shape], np.float32) for shape in shapes)
    return [(each * 1000 if np.dtype(dtype).kind == "i" else each + 0.1).astype(dtype) for each in made]


def kernel_of(tensor):
    """A function that calls the kernels of its program again, on the same tiles."""
    calls = []
    with contextlib.ExitStack() as patches:
        for kind in (Formula, Move, Assembly):
            call = kind.__call__

            def noted(*arguments, call=call, **options):
                calls.append(partial(call, *arguments, **options))
                return calls[-1]()

            patches.enter_context(mock.patch.object(kind, "__call__", noted))
        tensor.compute(like=cupy.empty(0))
    return lambda: [each() for each in calls]


def race(title, cases, size, copy_rate):
    print_row(title, "dtype", "kernel, GB/s", "of a copy", "whole call", "CuPy, ratio", heading=True)
    shares = []
    for name, dtype, shapes, function in cases:
        arrays = operands(shapes, dtype, size)
        tensor = function(*map(dm.asarray, arrays))
        compute = partial(tensor.compute, like=cupy.empty(0))
        began, expected = time.perf_counter(), function(*arrays)
        cupy.cuda.Device().synchronize()
        is_slow = time.perf_counter() - began > 0.5  # Some of CuPy's reductions use one block.
        some = (slice(1000),) * min(tensor.ndim, 1)
        np.testing.assert_allclose(compute()[some].get(), expected[some].get(), rtol=5e-2, atol=5e-3)
        moved_bytes, expected = sum(each.nbytes for each in arrays) + tensor.nbytes, None
        kernel, whole_call = seconds(kernel_of(tensor)), seconds(compute)
        theirs = (once if is_slow else seconds)(partial(function, *arrays))
        shares.append(moved_bytes / kernel / copy_rate)
        rates = f"{moved_bytes / kernel / 1e9:.0f}", f"{shares[-1]:.0%}", f"{moved_bytes / whole_call / copy_rate:.0%}"
        print_row(name, np.dtype(dtype), *rates, theirs / whole_call)
    print_row("mean", "", "", f"{geometric_mean(shares):.0%}", "", "")
    print()


def once(function):
    began = time.perf_counter()
    function()
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - began


def race_making(size):
    print_row("a tile", "GB/s", "CuPy's own, GB/s", heading=True)
    count, host = size // 8, np.ones(size // 32)
    on_gpu = cupy.asarray(host)
    for name, tensor, theirs in [
        ("random", dm.random(count, seed=0), partial(cupy.random.default_rng(0).random, count)),
        ("zeros", dm.zeros(count), partial(cupy.zeros, count)),
    ]:
        ours = partial(tensor._view.value.read_on_gpu, whole(tensor.shape))
        print_row(name, *(f"{size / seconds(each) / 1e9:.0f}" for each in (ours, theirs)))
    for name, ours, theirs in [
        ("from the host", partial(to_device, host, gpu=True), partial(cupy.asarray, host)),
        ("to the host", partial(to_device, on_gpu, gpu=False), on_gpu.get),
    ]:
        print_row(name, *(f"{host.nbytes / min(once(each), once(each)) / 1e9:.1f}" for each in (ours, theirs)))
    print()


def race_products(side):
    print_row(f"product, {side}²", "whole call, TFLOP/s", "of cupy.matmul", heading=True)
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        a, b = cupy.random.default_rng(0).standard_normal((2, side, side), np.float32).astype(dtype)
        # The peer of both half precisions is float16, which the tensor cores take at the same rate.
        peer = partial(cupy.matmul, *(each.astype("f2") if each.itemsize == 2 else each for each in (a, b)))
        calls = partial((dm.asarray(a) @ b).compute, like=a), peer
        ours, theirs = (min(once(each) for _ in range(3)) for each in calls)
        print_row(np.dtype(dtype), f"{2 * side**3 / ours / 1e12:.0f}", f"{theirs / ours:.0%}")


def race_slicing(side):
    """Formulas that run as chains, beside a loop of CuPy over blocks of rows, and a Gram matrix beside `matmul`."""
    print_row(f"sliced, {4 * side:,} × 32", "whole call, ms", "CuPy, ratio", heading=True)
    rng = cupy.random.default_rng(0)
    x, tall = rng.random((4 * side, 32)), rng.random((2 * side, side // 2))
    blocks = [slice(start, start + side // 8) for start in range(0, len(x), side // 8)]

    def kernel_times_vector(rows, x):
        return np.exp(-(rows @ x.T)) @ x[:, 0]

    def attention(rows, x):
        scores = rows @ x.T
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True) @ x

    def in_blocks(formula):
        return cupy.concatenate([formula(x[block], x) for block in blocks])

    tensor, tall_tensor = dm.asarray(x), dm.asarray(tall)
    for name, lazy, peer in [
        ("kernel times vector", kernel_times_vector(tensor, tensor), partial(in_blocks, kernel_times_vector)),
        ("attention", attention(tensor, tensor), partial(in_blocks, attention)),
        ("Gram", tall_tensor.T @ tall_tensor, partial(cupy.matmul, tall.T, tall)),
    ]:
        compute = partial(lazy.compute, like=x)
        np.testing.assert_allclose(compute()[:100].get(), peer()[:100].get(), rtol=1e-9)
        ours, theirs = once(compute), once(peer)
        print_row(name, 1e3 * ours, theirs / ours)
    print()


def main():
    size, side = (1 << 16, 64) if is_small_run(__doc__) else (1 << 31, 16_384)
    source, target = cupy.ones((2, size // 4), np.float32)
    copy_rate = 2 * size / seconds(partial(cupy.copyto, target, source))
    del source, target
    print(f"{gpu_name()}: a copy reads and writes {copy_rate / 1e9:.0f} GB/s\n")
    race("chain", CHAINS, size, copy_rate)
    race("reduction", REDUCTIONS, size, copy_rate)
    race("transpose", TRANSPOSES, size, copy_rate)
    race_making(size)
    race_slicing(side)
    race_products(side)


if __name__ == "__main__":
    main()
