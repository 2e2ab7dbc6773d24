"""Generated CUDA kernels beside `cupy.fuse`, plain CuPy and cuBLAS. Needs a GPU."""

from functools import partial

import cupy
import numpy as np
from fused_equations import EXAMPLES, chain
from gpu_start import gpu_name, is_small_run
from gpu_timing import seconds
from printing import print_row

from daskmap import tpp


def softmax(x):
    powers = cupy.exp(x - cupy.max(x, axis=1)[:, None])
    return powers / cupy.sum(powers, axis=1)[:, None]


def layer_norm(x, scale, shift):
    centred = x - (cupy.sum(x, axis=1) / x.shape[1])[:, None]
    return centred / cupy.sqrt(cupy.sum(centred * centred, axis=1) / x.shape[1] + 1e-5)[:, None] * scale + shift


fuse = cupy.fuse(kernel_name="fused")  # By default it takes the function's name, which CUDA refuses for a lambda.
POWERS = fuse(lambda x, top: cupy.exp(x - top))
SQUARES = fuse(lambda x, mean: (x - mean) * (x - mean))
SCALED = fuse(lambda x, mean, variance, scale, shift: (x - mean) / cupy.sqrt(variance + 1e-5) * scale + shift)


def fused_softmax(x):
    powers = POWERS(x, x.max(1, keepdims=True))
    return cupy.divide(powers, powers.sum(1, keepdims=True), out=powers)


def fused_layer_norm(x, scale, shift):
    mean = x.mean(1, keepdims=True)
    return SCALED(x, mean, SQUARES(x, mean).mean(1, keepdims=True), scale, shift)


def race(name, kernel, arrays, *peers):
    for peer in peers:
        expected = peer(*arrays).get()  # Long float32 sums differ by their order, in proportion to the largest.
        np.testing.assert_allclose(kernel(*arrays).get(), expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    ours, *theirs = (seconds(partial(f, *arrays)) for f in (kernel, *peers))
    print_row(name, f"{ours * 1e3:.3f}", *(float(each / ours) for each in theirs))


def main():
    is_small = is_small_run(__doc__)
    shape, sizes = ((8, 160), (32,)) if is_small else ((8192, 4096), (32, 128, 512, 2048))
    print(gpu_name(), end="\n\n")
    rng = cupy.random.default_rng(0)
    x, y = rng.standard_normal((2, *shape), np.float32)
    print_row(f"float32, {shape[0]} × {shape[1]}", "daskmap, ms", "CuPy, ratio", "cupy.fuse, ratio", heading=True)
    race("softmax", tpp.dispatch(EXAMPLES["softmax"], x), (x,), softmax, fused_softmax)
    rows = x, y[0], y[1]
    race("layer norm", tpp.dispatch(EXAMPLES["layer_norm"], *rows, width=shape[1]), rows, layer_norm, fused_layer_norm)
    for name, equation, plain in [
        ("tanh(xy + ½)x − y", lambda x, y: chain(tpp, x, y), lambda x, y: chain(cupy, x, y)),
        ("Σ (x − y)²", lambda x, y: tpp.reduce_sum_of_squares(x - y), lambda x, y: cupy.sum((x - y) * (x - y))),
    ]:
        race(name, tpp.dispatch(equation, x, y), (x, y), plain, fuse(plain))
    race("transpose", tpp.dispatch(tpp.transpose, x), (x,), lambda x: cupy.ascontiguousarray(x.T))

    print()
    print_row("relu(Σ AᵢBᵢ + bias), 16 blocks", "daskmap, ms", "cuBLAS, ratio", "as one long GEMM, ratio", heading=True)
    finish = fuse(lambda total, bias: cupy.maximum(total + bias, 0))
    for size in sizes:
        a, b = rng.standard_normal((2, 16, size, size), np.float32)
        batch = tpp.Batch(tpp.Tile((size, size)))
        long_a = cupy.ascontiguousarray(a.transpose(1, 0, 2)).reshape(size, -1)
        race(
            f"{size}³",
            tpp.dispatch(lambda a, b, bias: tpp.relu(tpp.brgemm(a, b) + bias), batch, batch, a[0, 0]),
            (a, b, a[0, 0]),
            lambda a, b, bias: finish((a @ b).sum(0), bias),
            lambda a, b, bias, long_a=long_a: finish(long_a @ b.reshape(-1, b.shape[2]), bias),
        )


if __name__ == "__main__":
    main()
