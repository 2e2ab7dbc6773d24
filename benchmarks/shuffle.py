"""A shuffle of the rows of a persisted matrix, beside dask.array on the same two workers.

Each time covers writing the expression, planning it, and persisting the result. Every call has a new permutation.
dask.array gets the faster of `x[order]` and `da.shuffle`, at the best of several chunkings by rows.
"""

import argparse
import itertools
import warnings

import dask.array as da
import distributed
import numpy as np
from cluster_timing import timed
from printing import print_host, print_row

import daskmap as dm

SHAPES = [(100_000, 1000), (4_000_000, 16)]
CHUNK_COUNTS = (2, 8, 32)


def by_indexing(matrix, order):
    return matrix[order]


def by_shuffle(matrix, order):
    groups = np.split(order, np.cumsum(matrix.chunks[0])[:-1])
    return da.shuffle(matrix, [group.tolist() for group in groups], axis=0)


def resident(shape, chunk_count):
    chunks = (-(-shape[0] // chunk_count), shape[1])
    matrix = da.random.default_rng(0).random(shape, chunks=chunks).persist()
    distributed.wait(matrix)
    return matrix


def best_time(client, shuffle, matrix, wait, orders):
    return min(timed(client, lambda order=order: shuffle(matrix, order).persist(), wait) for order in orders)


def measure(client, shape, repeats):
    """Return dask.array's best time and how it got that, and daskmap's from those chunks and from its own tiles."""
    rng = np.random.default_rng(0)
    orders = [rng.permutation(shape[0]) for _ in range(repeats)]
    trials = []
    for chunk_count, shuffle in itertools.product(CHUNK_COUNTS, (by_indexing, by_shuffle)):
        seconds = best_time(client, shuffle, resident(shape, chunk_count), distributed.wait, orders)
        trials.append((seconds, chunk_count, shuffle.__name__))
    theirs, chunk_count, method = min(trials)

    matrix = resident(shape, chunk_count)
    from_chunks = best_time(client, by_indexing, dm.asarray(matrix), dm.wait, orders)
    first_column = dm.asarray(matrix)[orders[0]].persist()[:, 0].compute()
    np.testing.assert_array_equal(first_column, matrix[:, 0].compute()[orders[0]])
    del matrix
    own = dm.random(shape, seed=0).persist()
    dm.wait(own)
    from_tiles = best_time(client, by_indexing, own, dm.wait, orders)
    return theirs, f"{method}, {chunk_count} chunks", from_chunks, from_tiles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    columns = "dask.array", "as", "daskmap on those chunks", "ratio", "daskmap on its own tiles", "ratio"
    print_row("float64 matrix", *columns, heading=True)
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1) as client:
        for shape in [(320, 8)] if arguments.small else SHAPES:
            theirs, how, from_chunks, from_tiles = measure(client, shape, arguments.repeats)
            ours = f"{from_chunks:.3f}", theirs / from_chunks, f"{from_tiles:.3f}", theirs / from_tiles
            print_row(f"{shape[0]:,} × {shape[1]:,}", f"{theirs:.3f}", how, *ours)


if __name__ == "__main__":
    main()
