"""Predicted beside measured times, for varied programs on two calibrated workers of one thread.

With --link, the workers are two nodes joined by a 400 Mbit link, which needs root. Inputs start resident: placed by
`used_in`, spread in one copy, or as the chunks of a dask.array. A time is the median of the repeats, after a first run.

A shared host's speed drifts. So each repeat is followed by a bare GEMM on both workers, whose time the table gives as a
multiple of the calibrated one. It explains a miss, and corrects nothing.
"""

import argparse
import itertools
import statistics
import sys
import timeit
import warnings

import dask
import dask.array as da
import distributed
import numpy as np
from cluster_timing import timed
from namespaces import enter_a_namespace, two_nodes
from printing import print_host, print_row

import daskmap as dm
from daskmap.runtime.cluster.admin.calibration import calibrate

TOLERANCE = 0.25


def softmax(x):
    weights = dm.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


PROGRAMS = {
    "product": ([(2200, 2000), (2000, 2400)], lambda a, b: a @ b),
    "tall product": ([(40_000, 300), (300, 400)], lambda a, b: a @ b),
    "deep product": ([(500, 20_000), (20_000, 600)], lambda a, b: a @ b),
    "chain": ([(1600, 1500), (1500, 1700), (1700, 1400)], lambda a, b, c: a @ b @ c),
    "covariance": ([(30_000, 500)], lambda x: (x - x.mean(0)).T @ x),
    "ladder": ([(48, 48, 48, 48), (24, 24, 48, 48)], lambda v, t: dm.einsum("abcd,ijcd->ijab", v, t)),
    "MTTKRP": ([(300, 280, 260), (280, 96), (260, 96)], lambda *x: dm.einsum("ijk,jr,kr->ir", *x)),
    "four-index": ([(60,) * 4, (60, 60)], lambda g, c: dm.einsum("pqrs,pi,qj,rk,sl->ijkl", g, c, c, c, c)),
    "perceptron": ([(6000, 800), (800, 1200), (1200, 300)], lambda x, u, v: dm.tanh(x @ u) @ v),
    "attention": ([(3000, 256)] * 3, lambda q, k, v: softmax(q @ k.T / 16) @ v),
    "symmetrise": ([(3600, 3600)], lambda a: a + a.T),
    "elementwise": ([(5000, 4000)] * 2, lambda x, y: x * y + x),
    "residual": ([(3000, 2500), (3000, 500), (500, 2500)], lambda a, u, v: ((a - u @ v) ** 2).sum()),
    "stack of products": ([(120, 300, 300)] * 2, lambda a, b: a @ b),
}
LAYOUTS = ("`used_in`", "spread", "chunks")


def list_runs(on_link):
    """Return 20 pairs of a program and a layout. The link gets other pairs than loopback."""
    layouts = itertools.islice(itertools.cycle(LAYOUTS), int(on_link), None)
    return list(itertools.islice(zip(itertools.cycle(PROGRAMS), layouts), 20))


def place(shapes, program, layout, machine):
    rng = da.random.default_rng(0)
    arrays = dask.persist(*(rng.random(shape, chunks=(-(-shape[0] // 5), *shape[1:])) for shape in shapes))
    distributed.wait(arrays)
    inputs = [dm.asarray(array) for array in arrays]
    if layout == "spread":
        inputs = dm.persist(*(each + 0 for each in inputs), machine=machine, spread=True)
    elif layout == "`used_in`":
        inputs = dm.persist(*inputs, machine=machine, used_in=program(*inputs))
    dm.wait(*inputs)
    return inputs


def gemm_rate():
    matrix = np.random.default_rng(0).random((1200, 1200))
    return 2 * 1200**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=2))


def measure(client, machine, name, layout, repeats):
    shapes, program = PROGRAMS[name]
    inputs = place(shapes, program, layout, machine)

    def run():
        return timed(client, lambda: dm.persist(program(*inputs), machine=machine), lambda kept: dm.wait(*kept))

    def slowest_gemm_rate():
        return min(client.gather([client.submit(gemm_rate, workers=[each], pure=False) for each in client.nthreads()]))

    predicted = dm.plan(program(*inputs), machine=machine).seconds
    run()
    times = [(run(), machine._topology.rates.flop_rate / slowest_gemm_rate()) for _ in range(repeats)]
    return predicted, *map(statistics.median, zip(*times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    if arguments.link:
        cluster = two_nodes(workers_per_node=1, megabits=400)
    else:
        cluster = dm.local_cluster(devices_per_node=2, threads_per_worker=1)
    with cluster as client:
        machine = dm.Machine._of(calibrate(client).topology)
        print(machine, end="\n\n")
        print_row("program", "inputs", "predicted s", "measured s", "measured / predicted", "bare GEMM", heading=True)
        ratios = []
        for name, layout in list_runs(arguments.link):
            predicted, measured, drift = measure(client, machine, name, layout, arguments.repeats)
            ratios.append(measured / predicted)
            print_row(name, layout, f"{predicted:.3f}", f"{measured:.3f}", ratios[-1], drift)
    within = np.count_nonzero(np.abs(np.array(ratios) - 1) <= TOLERANCE)
    print(f"\n{within} of {len(ratios)} are within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    if "--link" in sys.argv:
        enter_a_namespace()
    main()
