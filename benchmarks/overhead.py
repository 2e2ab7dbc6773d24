"""What a repeated 64 × 64 product costs, from building the expression to holding the array.

Under `jit` the matrix is resident, and the time runs from the call to the end of `dm.wait`. It is shown beside the
round trip of an empty Dask task, with which it takes turns.
"""

import statistics
import subprocess
import sys

import numpy as np
from printing import print_host, print_row
from timing import seconds_of

import daskmap as dm


def median_milliseconds(repeats):
    a, b = np.random.default_rng(0).random((2, 64, 64))
    times = [seconds_of(lambda: (dm.asarray(a) @ dm.asarray(b)).compute()) for _ in range(repeats)]
    return 1e3 * statistics.median(times)


def do_nothing():
    pass


def jit_milliseconds(client, repeats):
    """The medians of a call under `jit`, and of an empty task."""
    array = np.random.default_rng(0).random((64, 64))
    a = dm.asarray(array).persist()
    square = dm.jit(lambda a: a @ a)
    for _ in range(3):
        np.testing.assert_allclose(square(a).compute(), array @ array)

    def call():
        dm.wait(square(a))

    def round_trip():
        client.submit(do_nothing, pure=False).result()

    times = [[seconds_of(each) for each in (call, round_trip)] for _ in range(repeats)]
    return (1e3 * np.median(times, axis=0)).tolist()


def import_milliseconds():
    script = "import time, numpy; start = time.perf_counter(); import daskmap; print(time.perf_counter() - start)"
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))


if __name__ == "__main__":
    print_host()
    print_row("", "ms", heading=True)
    print_row("64 × 64 product, no client", median_milliseconds(1000))
    with dm.local_cluster(1, 2) as client:
        print_row("64 × 64 product, with a client", median_milliseconds(200))
        ours, empty = jit_milliseconds(client, 300)
        print_row(f"64 × 64 product under `jit`, resident: {ours / empty:.2f} round trips", ours)
        print_row("round trip of an empty Dask task", empty)
    print_row("`import daskmap`, after NumPy", import_milliseconds())
