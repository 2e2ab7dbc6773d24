"""Slices of large expressions beside dask.array, on the same two workers.

Each time covers writing the expression, indexing it and `compute`. The two sides take turns, and each call takes
another slice. The first call has daskmap plan; the later ones give their median. Only the chunks of the time steps that
are asked for are written to the Zarr array. The rest are its fill value.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
import zarr
from printing import print_host, print_row

import daskmap as dm

FIELD_SHAPE = (13_000, 721, 1440)
"""Hourly float32 fields on a grid of a quarter of a degree, which take 50.3 GiB."""
FIELD_CHUNKS = [(1, 721, 1440), (24, 181, 360)]
PRODUCT_EXTENTS = (40_000, 1000, 1000)
ROWS = 5


def compare(case, ours, theirs, keys):
    """Print the times of `ours(key)` and `theirs(key)`, which must give equal arrays."""
    times = {ours: [], theirs: []}
    for key in keys:
        results = []
        for function, seconds in times.items():
            start = time.perf_counter()
            results.append(function(key))
            seconds.append(time.perf_counter() - start)
        np.testing.assert_allclose(*results, rtol=1e-6)
    cells = []
    for pick in (lambda seconds: seconds[0], lambda seconds: statistics.median(seconds[1:])):
        our_seconds, their_seconds = pick(times[ours]), pick(times[theirs])
        cells += [f"{1e3 * their_seconds:.0f} ms", f"{1e3 * our_seconds:.0f} ms", their_seconds / our_seconds]
    print_row(case, *cells)


def write_fields(path, shape, chunks, steps):
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="float32")
    rng = np.random.default_rng(0)
    for start in sorted({step - step % chunks[0] for step in steps}):
        fields = 280 + 10 * rng.standard_normal((chunks[0], *shape[1:]), np.float32)
        array[start : start + chunks[0]] = fields.round(2)


def time_steps(directory, shape, chunks, calls):
    path = directory / f"{chunks[0]}.zarr"
    steps = [shape[0] // 2 + 5 * call for call in range(calls)]
    write_fields(path, shape, chunks, steps)
    ours, theirs = dm.load(path), da.from_zarr(path)
    case = f"`(t - 273.15)[k]`, {ours.nbytes / 2**30:.0f} GiB in chunks of {' × '.join(map(str, chunks))}"
    compare(case, lambda k: (ours - 273.15)[k].compute(), lambda k: (theirs - 273.15)[k].compute(), steps)


def rows_of_product(extents, calls):
    rows, inner, columns = extents
    rng = da.random.default_rng(0)
    x, w = rng.random((rows, inner)).persist(), rng.random((inner, columns)).persist()
    distributed.wait([x, w])
    our_x, our_w = dm.asarray(x), dm.asarray(w)

    def ours(key):
        return (our_x @ our_w)[key].compute()

    def theirs(key):
        return (x @ w)[key].compute()

    compare(f"`(x @ w)[:{ROWS}]`, persisted", ours, theirs, [slice(ROWS)] * calls)
    starts = range(ROWS, ROWS * (calls + 1), ROWS)
    compare(f"`(x @ w)[k : k + {ROWS}]`, persisted", ours, theirs, [slice(k, k + ROWS) for k in starts])


def warm_up(directory):
    """Have both libraries import what they need, in the client and in the workers."""
    path = directory / "small.zarr"
    write_fields(path, (4, 64, 64), (1, 64, 64), range(4))
    (dm.load(path) + 1).sum().compute(spread=True)
    (da.from_zarr(path) + 1).sum().compute()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=12)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    shape, chunkings, extents = FIELD_SHAPE, FIELD_CHUNKS, PRODUCT_EXTENTS
    if arguments.small:
        shape, chunkings, extents = (1000, 20, 30), [(1, 20, 30), (4, 10, 10)], (1000, 20, 20)
    print_host()
    first_call = "first call: dask.array", "daskmap", "ratio"
    later_calls = "later calls: dask.array", "daskmap", "ratio"
    print_row("case", *first_call, *later_calls, heading=True)
    with tempfile.TemporaryDirectory() as directory, dm.local_cluster(devices_per_node=2, threads_per_worker=1):
        warm_up(Path(directory))
        for chunks in chunkings:
            time_steps(Path(directory), shape, chunks, arguments.calls)
        rows_of_product(extents, arguments.calls)


if __name__ == "__main__":
    main()
