"""Timing work on a cluster, alike for daskmap and dask.array."""

import gc
import time

import dask
import distributed
import fresh_plans  # noqa: F401

from daskmap.kernels.arrays import synchronize


def on_gpus():
    return dask.config.get("benchmark-on-gpus", False)


def timed(client, persist, wait):
    """The results are gone from the cluster on return: Dask would not compute the same keys again."""
    gc.collect()
    before = set(client.who_has())
    start = time.perf_counter()
    results = persist()
    wait(results)
    if on_gpus():  # dask.array's tasks end while their kernels still run. Both sides pay for this call.
        client.run(synchronize, True)
    seconds = time.perf_counter() - start
    for future in distributed.futures_of(results):
        if future.status == "error":
            future.result()
    results = future = None
    gc.collect()
    while set(client.who_has()) - before:
        time.sleep(0.02)
    time.sleep(0.1)  # Workers free the memory a moment later.
    return seconds
