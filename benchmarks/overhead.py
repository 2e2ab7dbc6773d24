"""What a repeated 64 × 64 product costs, from building the expression to holding the array."""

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


def import_milliseconds():
    script = "import time, numpy; start = time.perf_counter(); import daskmap; print(time.perf_counter() - start)"
    return 1e3 * min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))


if __name__ == "__main__":
    print_host()
    print_row("", "ms", heading=True)
    print_row("64 × 64 product, no client", median_milliseconds(1000))
    with dm.local_cluster(1, 2):
        print_row("64 × 64 product, with a client", median_milliseconds(200))
    print_row("`import daskmap`, after NumPy", import_milliseconds())
