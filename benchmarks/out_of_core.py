"""A Zarr-to-Zarr product whose operands total four times the cluster's memory, beside dask.array and Cubed."""

import argparse
import contextlib
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import cubed
import dask.array as da
import distributed
import numpy as np
import zarr
from cubed.runtime.create import create_executor
from printing import print_host, print_row

import daskmap as dm

WORKERS, LIMIT = 2, 400_000_000
N, STORED_CHUNK = 14_336, 1024
IN_MEMORY_N = 8192
PATIENCE = 2
"""A peer is stopped when it has taken this many times as long as daskmap."""
WITHOUT_SPARSE = "import sys\nsys.modules.setdefault('sparse', None)"
"""Where pydata sparse is installed, dask.array imports it and Numba, which would take much of a small worker."""


def cluster(**options):
    return dm.local_cluster(1, WORKERS, silence_logs=logging.CRITICAL, preload=[WITHOUT_SPARSE], **options)


@contextlib.contextmanager
def stopwatch(notes):
    os.sync()
    start = time.perf_counter()
    yield
    notes["seconds"] = time.perf_counter() - start


@contextlib.contextmanager
def small_cluster(notes):
    with cluster(memory_limit=LIMIT) as client:
        before = set(client.nthreads())
        try:
            yield client
        finally:
            events = [event for topic in client.get_events().values() for _, event in topic if isinstance(event, dict)]
            paused, lost = sum(e.get("status") == "paused" for e in events), len(before - set(client.nthreads()))
            notes["workers"] = f"{paused} pauses, {lost} lost"


def by_daskmap(directory, notes):
    with small_cluster(notes), stopwatch(notes):
        (dm.load(directory / "a") @ dm.load(directory / "b")).to_zarr(directory / "c")


def by_dask(directory, notes, chunks, timeout):
    with small_cluster(notes) as client, stopwatch(notes):
        a, b = (da.from_zarr(directory / name, chunks=each) for name, each in zip("ab", chunks, strict=True))
        client.compute(da.to_zarr(da.matmul(a, b), directory / "c", compute=False)).result(timeout)


class Deadline(cubed.Callback):
    def __init__(self, seconds):
        self.until = time.monotonic() + seconds

    def on_task_end(self, event):
        if time.monotonic() > self.until:
            raise TimeoutError


def by_cubed(directory, notes, chunk, timeout):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For its worker processes, as Dask's nanny sets it.
    executor = create_executor("processes", {"max_workers": WORKERS})
    spec = cubed.Spec(str(directory / "cubed"), allowed_mem=LIMIT, reserved_mem="100MB", executor=executor)
    with stopwatch(notes):
        a, b = (cubed.from_array(zarr.open(directory / name), (chunk, chunk), spec=spec) for name in "ab")
        cubed.to_zarr(a @ b, str(directory / "c"), callbacks=[Deadline(timeout)])


def in_memory_rate():
    with cluster():
        a, b = (dm.asarray(da.random.default_rng(seed).random((IN_MEMORY_N,) * 2)) for seed in range(2))
        dm.wait(*(operands := dm.persist(a, b, used_in=a @ b)))
        with stopwatch(notes := {}):
            dm.wait((operands[0] @ operands[1]).persist())
    return 2 * IN_MEMORY_N**3 / notes["seconds"]


def times(path, vector):
    return (da.from_zarr(path) * vector).sum(axis=1).compute(scheduler="threads")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="beginnings of the names of the peers' runs")
    only = tuple(parser.parse_args().only or [""])
    print_host()
    rate = in_memory_rate()
    share = 16 * N * N / (WORKERS * LIMIT)
    print(f"Operands: {share:.1f} × the cluster's memory. In memory: {rate / 1e9:.0f} GFLOP/s.\n")
    print_row("", "s", "share of the in-memory rate", "workers", heading=True)
    with tempfile.TemporaryDirectory() as temporary:
        directory, probe = Path(temporary), np.random.default_rng(2).random(N)
        for seed, name in enumerate("ab"):
            da.random.default_rng(seed).random((N, N), chunks=STORED_CHUNK).to_zarr(directory / name)
        expected = times(directory / "a", times(directory / "b", probe))

        def run(name, contender, *arguments):
            try:
                contender(directory, notes := {}, *arguments)
            except (TimeoutError, ValueError, distributed.KilledWorker) as error:
                print_row(name, f"{type(error).__name__}: {str(error)[:100]}", "", notes.get("workers", ""))
            else:
                np.testing.assert_allclose(times(directory / "c", probe), expected, rtol=1e-10)
                print_row(name, notes["seconds"], 2 * N**3 / notes["seconds"] / rate, notes.get("workers", ""))
            for output in ("c", "cubed"):
                shutil.rmtree(directory / output, ignore_errors=True)
            return notes.get("seconds")

        timeout = PATIENCE * run("daskmap", by_daskmap)
        peers = {
            "dask.array, 2048² chunks": (by_dask, [2048, 2048], timeout),
            "dask.array, 1024² chunks": (by_dask, [1024, 1024], timeout),
            "dask.array, 1024 × 4096 panels": (by_dask, [(1024, 4096), (4096, 1024)], timeout),
            "Cubed, 2048² chunks": (by_cubed, 2048, timeout),
        }
        for name, arguments in peers.items():
            if name.startswith(only):
                run(name, *arguments)


if __name__ == "__main__":
    main()
