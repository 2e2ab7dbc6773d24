"""Softmax, layer norm, split-SGD, an MLP layer and a convolution, from Tensor Processing Primitives alone."""

import math

import numpy as np
from ml_dtypes import bfloat16

from daskmap import tpp


def softmax(x):
    powers = tpp.exp(x - tpp.reduce_max(x, axis=1))
    return powers * tpp.reciprocal(tpp.reduce_sum(powers, axis=1))


def layer_norm(x, scale, shift, *, width, epsilon=1e-5):
    centred = x - tpp.reduce_sum(x, axis=1) / width
    variance = tpp.reduce_sum_of_squares(centred, axis=1) / width
    return tpp.multiply_add(centred * tpp.rsqrt(variance + epsilon), scale, shift)


def split_sgd(high, low, gradient, rate):
    """The upper halves of the float32 weights are the bfloat16 ones that the model reads, so there is no copy."""
    return tpp.split(tpp.join(high, low) - rate * gradient)


def mlp_layer(x, weights, bias):
    return tpp.gelu(tpp.gemm(x, weights) + bias)


def convolve(image, filters):
    """Height × width × channels, by rows × columns × channels × features, with a ReLU.

    A row of the result is one batch-reduce GEMM: a sum, over the filter's taps, of a shifted row times a matrix.
    """
    (height, width, channels), (rows, columns, _, features) = image.shape, filters.shape
    result = np.empty((height - rows + 1, width - columns + 1, features), image.dtype)
    pixels = tpp.Batch(tpp.Tile((result.shape[1], channels), image.dtype), "offset")
    taps = tpp.Batch(tpp.Tile((channels, features), filters.dtype), "stride")
    row = tpp.dispatch(lambda a, b: tpp.relu(tpp.brgemm(a, b)), pixels, taps)
    offsets = (np.arange(rows)[:, None] * width + np.arange(columns)).ravel() * channels
    for y, out in enumerate(result):
        row((image, offsets + y * width * channels), filters.reshape(-1, channels, features), out=out)
    return result


def main():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def report(name, result, expected):
        error = np.abs(result - expected).max() / np.abs(expected).max()
        print(f"{name:12} differs from NumPy by {error:.0e} of its largest value")
        assert error < 1e-5

    x, scale, shift, weights = normal(64, 200), normal(200), normal(200), normal(200, 200) / 14
    report("softmax", tpp.dispatch(softmax, x)(x), np.exp(x) / np.exp(x).sum(1, keepdims=True))

    normalised = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    kernel = tpp.dispatch(layer_norm, x, scale, shift, width=200)
    report("layer norm", kernel(x, scale, shift), normalised * scale + shift)

    halves, gradient = tpp.dispatch(tpp.split, weights)(weights), normal(200, 200).astype(bfloat16)
    step = tpp.dispatch(split_sgd, *halves, gradient, float)
    for _ in range(10):
        step(*halves, gradient, 1e-4, out=halves)
    report("split-SGD", tpp.dispatch(tpp.join, *halves)(*halves), weights - 1e-3 * gradient.astype(np.float32))

    linear = x @ weights + shift
    expected = linear * (1 + np.vectorize(math.erf)(linear / math.sqrt(2))) / 2
    report("MLP layer", tpp.dispatch(mlp_layer, x, weights, shift)(x, weights, shift), expected)

    image, filters = normal(30, 30, 16), normal(3, 3, 16, 32)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))
    report("convolution", convolve(image, filters), np.maximum(np.einsum("yxcrs,rscf->yxf", windows, filters), 0))


if __name__ == "__main__":
    main()
