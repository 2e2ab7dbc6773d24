"""Four client processes share a cluster for minutes, beside plain Dask work. Nothing may hang, and nothing grow."""

import argparse
import gc
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import dask
import fresh_plans  # noqa: F401
import numpy as np
import psutil
from dask.utils import key_split
from distributed import Client

import daskmap as dm

CLIENTS = 4
SHORT_HISTORIES = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.log-length": 100,
    "distributed.admin.low-level-log-length": 100,
    "distributed.diagnostics.computations.max-history": 10,
}
"""Dask's own histories are bounded, but take up to an hour to fill. Until then they would look like leaks."""


@dm.jit(spread=True)
def shifted_product(a, v):
    return (a @ v + v) % 7


def work(address, seed, seconds, with_plain_tasks):
    """Run small programs of every kind until the time is up. Return how many, and the longest that one took."""
    rng = np.random.default_rng(seed)
    a = rng.integers(0, 7, (300, 300)).astype(float)
    v = a[:, :3].copy()
    with Client(address) as client:
        kept = dm.asarray(a).persist(spread=True)
        jobs = [
            lambda: ((kept @ kept.T).compute(spread=True), a @ a.T),
            lambda: (dm.matmul(a, a).sum(0).compute(spread=True), (a @ a).sum(0)),
            lambda: (shifted_product(kept, v).compute(), (a @ v + v) % 7),
            lambda: (dm.fori_loop(0, 10, lambda _, x: x.T + 1, kept).compute(spread=True), a + 10),
            lambda: ((kept.T + kept).persist(spread=True).shape, a.shape),  # Dropped while it runs.
        ]
        if with_plain_tasks:
            jobs.append(lambda: (client.submit(np.sum, v, pure=False).result(), v.sum()))
        count = longest = 0
        deadline = time.monotonic() + seconds
        while (began := time.monotonic()) < deadline:
            made, expected = jobs[rng.integers(len(jobs))]()
            np.testing.assert_array_equal(made, expected)
            count += 1
            longest = max(longest, time.monotonic() - began)
    return count, longest


def footprint():
    # Dask caches the names of the last 100,000 keys of any work. That takes 50 MiB, and would hide a leak.
    key_split.cache_clear()
    gc.collect()
    process = psutil.Process()
    mebibytes = process.memory_info().rss / 2**20
    counts = {
        "MiB": round(mebibytes),
        "Python blocks": sys.getallocatedblocks(),
        "threads": process.num_threads(),
        "files": process.num_fds(),
    }
    return ", ".join(f"{count} {what}" for what, count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=5)
    parser.add_argument("--no-plain-tasks", action="store_true", help="run nothing but daskmap's programs")
    arguments = parser.parse_args()
    minutes = arguments.minutes
    seconds = 60 * minutes
    pool = ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn"))
    with dask.config.set(SHORT_HISTORIES), dm.local_cluster(1, 2) as client, pool:
        address = client.scheduler.address
        results = [pool.submit(work, address, seed, seconds, not arguments.no_plain_tasks) for seed in range(CLIENTS)]
        for minute in range(1, minutes + 1):
            time.sleep(60)
            workers = "; ".join(client.run(footprint).values())
            print(f"minute {minute:2}  scheduler: {footprint()}.  workers: {workers}", flush=True)
        counts, longest = zip(*(each.result(timeout=60) for each in results), strict=True)
        time.sleep(1)
        keys = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        tiles = sum(client.run(lambda dask_worker: len(dask_worker.data)).values())
    print(
        f"{sum(counts)} right answers; the longest took {max(longest):.2f} s. {keys} keys and {tiles} tiles are left."
    )


if __name__ == "__main__":
    main()
