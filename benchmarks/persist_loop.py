"""A thousand iterations that each persist a function of the last one: memory and time should stay flat."""

import gc
import logging
import time

import numpy as np
import psutil
from distributed import Client
from distributed.deploy.subprocess import SubprocessCluster
from printing import print_host, print_row

import daskmap as dm

ITERATIONS, REPORTS = 1000, 5


def mebibytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def main():
    print_host()
    print_row("iterations", "ms each", "client MiB", "scheduler MiB", "fullest worker MiB", "tasks known", heading=True)
    cluster = SubprocessCluster("127.0.0.1", n_workers=2, dashboard_address="127.0.0.1:0", silence_logs=logging.ERROR)
    with cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        rng = np.random.default_rng(0)
        matrix, expected = rng.standard_normal((500, 500)) / 30, rng.random((500, 100))
        a, x = dm.persist(matrix, expected, spread=True)
        for report in range(1, REPORTS + 1):
            start, count = time.perf_counter(), ITERATIONS // REPORTS
            for _ in range(count):
                x = dm.tanh(a @ x + 1).persist(spread=True)
            dm.wait(x)
            milliseconds = 1e3 * (time.perf_counter() - start) / count
            sizes = mebibytes(), client.run_on_scheduler(mebibytes), max(client.run(mebibytes).values())
            tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            print_row(report * count, milliseconds, *sizes, tasks)
        for _ in range(ITERATIONS):
            expected = np.tanh(matrix @ expected + 1)
        np.testing.assert_allclose(x.compute(), expected, atol=1e-9)


if __name__ == "__main__":
    main()
