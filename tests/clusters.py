"""Starting real Dask workers, and asking what they hold and did."""

import contextlib
import contextvars
import gc
import subprocess
import sys

from distributed import Client

import daskmap as dm
from daskmap.kernels.arrays import gpu_count
from daskmap.runtime.cluster.workers.hardware import current_gpu


@contextlib.contextmanager
def own_cluster(nodes, devices_per_node, **options):
    """Its client is not the current one, so that other tests still run in-process."""
    if gpu_count():  # Several clusters may then share a GPU.
        options = {"device_memory_limit": min(2 << 30, current_gpu().memory // 8)} | options
    cluster, context = dm.local_cluster(nodes, devices_per_node, **options), contextvars.copy_context()
    first = context.run(cluster.__enter__)
    address = first.scheduler.address
    first.close()
    try:
        with contextlib.closing(Client(address, set_as_default=False, direct_to_workers=True)) as client:
            yield client
    finally:
        context.run(cluster.__exit__, None, None, None)


@contextlib.contextmanager
def extra_worker(client, **options):
    """One more, started by `dask worker` with these options for its process."""
    flags = ["--no-nanny", "--nthreads", "1", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    command, count = [sys.executable, "-m", "dask", "worker", client.scheduler.address, *flags], len(client.nthreads())
    with subprocess.Popen(command, **options) as worker:
        try:
            client.wait_for_workers(count + 1, timeout=60)
            yield
        finally:
            worker.kill()


def held(client):
    gc.collect()
    return {key for keys in client.has_what().values() for key in keys}


def task_names(client):
    return client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))


def has_spilled(client):
    return any(client.run(lambda dask_worker: dask_worker.data.cumulative_metrics["disk-write", "count"]).values())
