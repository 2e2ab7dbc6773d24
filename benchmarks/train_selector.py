"""Times each policy of batched GEMM on random batches on a GPU, and fits the selector that picks among them."""

import time

import cupy
import msgspec
import numpy as np
from batches import shapes_of
from gpu_timing import seconds
from printing import geometric_mean, print_row

import daskmap as dm
from daskmap.kernels.gemm_batch import cuda, selection
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.selection import POLICIES, Selector
from daskmap.kernels.gemm_batch.shapes import Pairs

MAX_BATCHES, MIN_BATCHES = 400, 3
MAX_TERMS = 2e10
"""Multiplications in a batch."""


def launch(a, b, c, choices):
    a, b = a._packed, b._packed
    kernel = cuda.CudaKernel(Pairs(a.shapes, b.shapes), np.arange(len(c)), c.dtype, choices)
    bound = kernel.bind(a.locate(c.dtype), b.locate(c.dtype), Scaling(), c.data)
    return lambda alive=kernel: bound()


def random_batch(rng, memory):
    most = np.minimum(2 ** rng.uniform(3, 9.5) * 2 ** rng.uniform(-1, 1, 3), np.sqrt(memory.shape[1]) / 2)
    fitting = memory.shape[1] / (np.sort(most)[1:] + 2).prod()
    count = min(2 ** rng.uniform(4, 14.5), fitting, MAX_TERMS / most.prod())
    sizes = rng.integers(most * rng.random() + 1, most + 1, (max(int(count), 1), 3), endpoint=True)
    shapes = shapes_of(sizes)
    return sizes, [dm.Ragged(row[: each.prod(axis=1).sum()], each) for row, each in zip(memory, shapes, strict=True)]


def fit_selector(name, budget, elements):
    """On as many batches as take `budget` seconds, of at most so many elements an operand. A third are held out."""
    rng, features, times = np.random.default_rng(0), [], []
    memory = cupy.random.default_rng(0).random((3, elements), np.float32)
    deadline = time.monotonic() + budget
    while len(times) < MIN_BATCHES or (len(times) < MAX_BATCHES and time.monotonic() < deadline):
        sizes, batch = random_batch(rng, memory)
        times.append([seconds(launch(*batch, policy), least=3e-4) for policy in POLICIES.values()])
        features.append(Selector.features(*sizes.T))
    features, times = np.array(features), np.array(times)
    logarithms, is_held_out = np.log(times), np.arange(len(times)) % 3 == 0
    weights = np.linalg.lstsq(features[~is_held_out], (logarithms - logarithms.mean(1, keepdims=True))[~is_held_out])[0]

    slowdowns = (times / times.min(axis=1, keepdims=True))[is_held_out]
    chosen = slowdowns[np.arange(len(slowdowns)), (features[is_held_out] @ weights).argmin(axis=1)]
    print_row(f"{len(slowdowns)} held-out batches, of {len(times)}", *POLICIES, "selected", heading=True)
    print_row("time over the fastest's, mean", *(f"{geometric_mean(each):.3f}" for each in (*slowdowns.T, chosen)))
    print_row("worst", *(each.max() for each in (*slowdowns.T, chosen)))
    return Selector(
        selection.load_selector().version, name, dict(zip(POLICIES, weights.T.round(6).tolist(), strict=True))
    )


def write(selector):
    selection.SELECTOR_PATH.write_bytes(msgspec.json.encode(selector) + b"\n")
    selection.load_selector.cache_clear()
    print(f"\nWrote {selection.SELECTOR_PATH.name}")
