"""Formulas whose intermediates never exist, beside the NumPy loops that an expert would write, on the same cores.

daskmap gets NumPy arrays and the bare formula, in this process and on two workers. NumPy's loops work in place, with
all cores for BLAS, in the fastest of several blocks. Each time is the best of the repeats, and the sides take turns.
"""

import argparse
from functools import partial

import numpy as np
from printing import print_host, print_row
from timing import best_seconds, seconds_of

import daskmap as dm

BLOCKS = [(rows, columns) for rows in (64, 256, 1024) for columns in (512, 2048, None)]
"""The blocks that NumPy's loops try. None takes whole rows."""
SCREENED_ROWS = 2048
PAUSE_SECONDS = 0.2
GAMMA = 0.02


def parts(extent, length):
    return [slice(start, start + (length or extent)) for start in range(0, extent, length or extent)]


def gaussian(x, v):
    norms = (x * x).sum(axis=1)
    return np.exp(-GAMMA * (norms[:, None] + norms - 2 * (x @ x.T))) @ v


def gaussian_by_hand(x, v, block, rows):
    """The norms are taken out of the exponent, which leaves one product and one `exp` for each block."""
    weights = np.exp(-GAMMA * (x * x).sum(axis=1))
    scaled, weighted = 2 * GAMMA * x, weights * v
    result = np.zeros(len(x))
    for some in parts(rows, block[0]):
        for others in parts(len(x), block[1]):
            kernel = scaled[some] @ x[others].T
            result[some] += np.exp(kernel, out=kernel) @ weighted[others]
    return weights * result


def gaussian_in_blocks(x, v, block, rows):
    """The same formula as daskmap's."""
    norms = (x * x).sum(axis=1)
    doubled = 2 * x
    result = np.zeros(len(x))
    for some in parts(rows, block[0]):
        for others in parts(len(x), block[1]):
            kernel = doubled[some] @ x[others].T
            kernel -= norms[some, None]
            kernel -= norms[others]
            kernel *= GAMMA
            result[some] += np.exp(kernel, out=kernel) @ v[others]
    return result


def attention(q, k, v):
    scores = q @ k.T / 8
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) @ v


def attention_in_blocks(q, k, v, block, rows):
    result = np.zeros_like(v)
    for some in parts(rows, block[0]):
        scores = q[some] / 8 @ k.T
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        result[some] = scores @ v / scores.sum(axis=1, keepdims=True)
    return result


def nearest(x, y):
    return ((x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * (x @ y.T)).min(axis=1)


def nearest_in_blocks(x, y, block, rows):
    norms, doubled = (y * y).sum(axis=1), -2 * x
    result = np.full(len(x), np.inf, x.dtype)
    for some in parts(rows, block[0]):
        for others in parts(len(y), block[1]):
            distances = doubled[some] @ y[others].T
            distances += norms[others]
            np.minimum(result[some], distances.min(axis=1), out=result[some])
    return result + (x * x).sum(axis=1)


def perceptron(x, first, second):
    return np.maximum(x @ first, 0) @ second


def perceptron_in_blocks(x, first, second, block, rows):
    result = np.zeros((len(x), second.shape[1]), x.dtype)
    for some in parts(rows, block[0]):
        hidden = x[some] @ first
        np.matmul(np.maximum(hidden, 0, out=hidden), second, out=result[some])
    return result


def sum_of_products(a, b, c, d, e):
    return a @ b + (c @ d).T - e


def sum_in_place(a, b, c, d, e, block, rows):
    total = a @ b
    total += d.T @ c.T
    total -= e
    return total


def cases(scale):
    """Yields a name, a formula, its loop, the shapes of the operands, and their dtype."""
    n, m, side = 50_000 // scale, 20_000 // scale, 4000 // scale
    yield f"Gaussian kernel, {n:,} × 32", gaussian, gaussian_in_blocks, [(n, 32), (n,)], "float64"
    yield "the same, beside a loop that factors the norms out", gaussian, gaussian_by_hand, [(n, 32), (n,)], "float64"
    yield f"attention, {m:,} × 64", attention, attention_in_blocks, [(m, 64)] * 3, "float32"
    yield f"nearest of {m:,} points, for {n:,} × 10", nearest, nearest_in_blocks, [(n, 10), (m, 10)], "float64"
    shapes = [(4 * n, 100), (100, 3000), (3000, 10)]
    yield f"perceptron, {4 * n:,} × 100 × 3,000 × 10", perceptron, perceptron_in_blocks, shapes, "float32"
    shapes = [(side, 64), (64, side)] * 2 + [(side, side)]
    yield f"`a @ b + (c @ d).T - e`, {side:,}² × 64", sum_of_products, sum_in_place, shapes, "float64"


def measure(where, name, formula, loop, shapes, dtype, repeats):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, dtype) for shape in shapes]
    rows = len(arrays[0])
    screened = best_seconds(*(partial(loop, *arrays, block, min(rows, SCREENED_ROWS)) for block in BLOCKS), rounds=2)
    theirs = partial(loop, *arrays, BLOCKS[np.argmin(screened)], rows)

    def ours():
        return formula(*map(dm.asarray, arrays)).compute()

    first_call = seconds_of(ours)
    expected = theirs()
    np.testing.assert_allclose(ours(), expected, atol=1e4 * np.finfo(dtype).eps * np.abs(expected).max())
    by_hand, as_formula = best_seconds(theirs, ours, rounds=repeats, pause=PAUSE_SECONDS)
    print_row(name, where, by_hand, as_formula, by_hand / as_formula, first_call)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="of the cases, from 1; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    print_host()
    print_row("seconds", "daskmap runs", "NumPy's loop", "daskmap", "ratio", "daskmap's first call", heading=True)
    numbered = enumerate(cases(100 if arguments.small else 1), 1)
    chosen = [case for number, case in numbered if number in (arguments.numbers or [number])]
    for case in chosen:
        measure("in this process", *case, arguments.repeats)
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1):
        for case in chosen:
            measure("on two workers", *case, arguments.repeats)


if __name__ == "__main__":
    main()
