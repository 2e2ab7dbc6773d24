"""Times both heuristics of batched GEMM on random batches on a GPU, and fits the selector that picks between them."""

import dataclasses
from functools import partial

import cupy
import msgspec
import numpy as np
from batches import shapes_of
from gpu_timing import seconds
from printing import geometric_mean, print_row

import daskmap as dm
from daskmap.kernels.gemm_batch import batching, cuda
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.shapes import Pairs

FITTED_BATCHES = 120


def launch(a, b, c, **choices):
    a, b = a._packed, b._packed
    kernel = cuda.Kernel(Pairs(a.shapes, b.shapes), np.arange(len(c)), c.dtype, cuda.Choices(**choices))
    return partial(kernel, a.located(c.dtype), b.located(c.dtype), Scaling(), c.data)


def fit_selector(name):
    rng, features, times = np.random.default_rng(0), [], []
    memory = cupy.ones((3, 1 << 28), np.float32)
    for _ in range(FITTED_BATCHES):
        most = 2 ** rng.uniform(3, [7, 7, 9])
        count = min(int(2 ** rng.uniform(8, 15)), int(memory.shape[1] / (most.prod() / most.min())))
        sizes = rng.integers(most * rng.random() + 1, most + 1, (count, 3), endpoint=True)
        shapes = shapes_of(sizes)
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
