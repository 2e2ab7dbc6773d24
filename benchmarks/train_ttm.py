"""Times the three sparse kernels on random tensors, and fits the decision tree that picks among them.

It writes the tree into the package. A third of the tensors are held out, to measure it.
"""

import argparse
import itertools
import math
import time
from functools import partial

import msgspec
import numpy as np
from printing import host_name, print_row
from sklearn.tree import DecisionTreeRegressor
from sparse_tensors import SPREADS, as_array, random_entries
from threadpoolctl import threadpool_limits
from timing import best_seconds

from daskmap.kernels.arrays import synchronize
from daskmap.kernels.sparse import choice
from daskmap.kernels.sparse.choice import Features, Method, Split, Tree
from daskmap.kernels.transfer import to_device
from daskmap.prepared import Ttm

RANKS = (1, 4, 8, 10, 16, 32, 64, 128)
MAX_BYTES = 1 << 28
"""Of a factor or a result."""


def timed(products, u, gpu):
    """Seconds of each, with the allocation of its result, as in a program."""

    def run(product):
        product(u)
        synchronize(gpu)

    return best_seconds(*(partial(run, each) for each in products), rounds=3, least=0.001 if gpu else 0.003)


def samples(rng, most, gpu):
    """The features and the times of one tensor at several ranks."""
    nonzeros, dtype = int(most * 10 ** rng.uniform(-2.3, 0)), rng.choice(["float32", "float64"])
    mean, length = 1 + 10 ** rng.uniform(-1.5, 2.7), int(10 ** rng.uniform(1.5, 6))
    tensor = as_array(*random_entries(rng, nonzeros, mean, rng.choice(SPREADS), rng.integers(2, 6), length, dtype))
    products = [Ttm(tensor, -1, method=method) for method in Method]
    for rank in rng.choice(RANKS, 3, replace=False):
        if max(length, products[0].fibres) * rank * tensor.dtype.itemsize <= MAX_BYTES:
            u = to_device(rng.random((length, rank), dtype), gpu)
            yield products[0]._features(u), timed(products, u, gpu)


def as_data(fitted, node=0):
    """Each leaf has the kernel that is predicted to lose least."""
    if fitted.children_left[node] < 0:
        return list(Method)[fitted.value[node].argmin()]
    at_most, above = (as_data(fitted, side[node]) for side in (fitted.children_left, fitted.children_right))
    threshold = float(f"{fitted.threshold[node]:.4g}")
    return at_most if at_most == above else Split(Features._fields[fitted.feature[node]], threshold, at_most, above)


def train(name, tensors, most, gpu, budget=math.inf):
    """On so many tensors of at most `most` nonzeros, or on as many as take `budget` seconds."""
    rng, deadline = np.random.default_rng(0), time.monotonic() + budget
    numbers = itertools.takewhile(lambda _: time.monotonic() < deadline, range(tensors))
    rows = [(n % 3 == 0, *each) for n in numbers for each in samples(rng, most, gpu)]
    is_held_out, features, times = map(np.array, zip(*rows, strict=True))
    slowdowns = times / times.min(axis=1, keepdims=True)
    # What a wrong choice costs, and not just which is right. Past twice the best, it is simply wrong.
    model = DecisionTreeRegressor(max_depth=6, min_samples_leaf=8, random_state=0)
    model.fit(features[~is_held_out], np.log(slowdowns[~is_held_out].clip(max=2)))
    tree = Tree(1, name, as_data(model.tree_))

    tests, picks = slowdowns[is_held_out], [list(Method).index(tree(Features(*x))) for x in features[is_held_out]]
    print_row(f"{len(tests)} held-out products, of {len(rows)}", *Method, "the tree", heading=True)
    columns = [*tests.T, tests[np.arange(len(tests)), picks]]
    print_row("is fastest", *(f"{np.mean(each == 1):.0%}" for each in columns))
    print_row("time over the fastest's, mean", *(f"{each.mean():.3f}" for each in columns))
    print_row("worst", *(each.max() for each in columns))
    return tree


def write(tree, gpu):
    choice.tree_path(gpu).write_bytes(msgspec.json.format(msgspec.json.encode(tree), indent=1) + b"\n")
    choice._load_tree.cache_clear()
    print(f"\nWrote {choice.tree_path(gpu).name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=450)
    with threadpool_limits(1):
        write(train(host_name(), parser.parse_args().tensors, 2_000_000, gpu=False), gpu=False)
