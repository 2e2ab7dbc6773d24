"""Fourier transforms of a persisted volume beside dask.array, on the same two workers of one thread.

Each time covers building the expression, `persist` and `wait`, and is the best of the repeats. The two sides take
turns, and start from slabs of the same array. dask.array transforms only axes that are in one chunk, so it transforms
the slabs, rechunks, and transforms the first axis. Its time is that of its fastest form: with NumPy or SciPy, with
either way to rechunk, and with 2, 8 or 32 slabs.
"""

import argparse
import itertools
import warnings
from functools import partial

import dask
import dask.array as da
import distributed
import numpy as np
import scipy.fft
from cluster_timing import timed
from printing import print_host, print_row

import daskmap as dm

CASES = [("fftn", "complex128"), ("fftn", "complex64"), ("rfftn", "float64")]
LIBRARIES = {"SciPy": scipy.fft, "NumPy": np.fft}
SLAB_COUNTS = (2, 8, 32)
RECHUNK_METHODS = ("tasks", "p2p")


def slabs_of(client, side, dtype, count):
    """A persisted dask.array in slabs along its first axis, of which each worker holds a half."""

    def make(number):
        parts = np.random.default_rng(number).random((2, side // count, side, side))
        return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)

    workers = sorted(client.nthreads())
    futures = [client.submit(make, n, workers=[workers[n * len(workers) // count]], pure=False) for n in range(count)]
    distributed.wait(futures)
    slabs = [da.from_delayed(each, (side // count, side, side), dtype) for each in futures]
    volume = da.concatenate(slabs).persist()
    distributed.wait(volume)
    return volume


def by_dask(volume, name, library, method):
    transform_slabs = da.fft.fft_wrap(getattr(LIBRARIES[library], name))
    transform_pencils = da.fft.fft_wrap(LIBRARIES[library].fft)
    half_done = transform_slabs(volume, axes=(1, 2))
    pencils = half_done.rechunk((-1, volume.chunksize[0], -1), method=method)
    return transform_pencils(pencils, axis=0)


def time_dask(client, volume, name, library, method):
    return timed(client, lambda: dask.persist(by_dask(volume, name, library, method)), distributed.wait)


def time_daskmap(client, tensor, name):
    return timed(client, lambda: dm.persist(getattr(dm.fft, name)(tensor)), lambda results: dm.wait(*results))


def check(volume, tensor, name):
    expected = by_dask(volume, name, "SciPy", "tasks")[1].compute()
    actual = getattr(dm.fft, name)(tensor)[1].compute()
    assert np.abs(actual - expected).max() <= 100 * np.finfo(actual.dtype).eps * np.abs(expected).max()


def measure(client, name, dtype, side, repeats):
    volumes = {count: slabs_of(client, side, dtype, count) for count in SLAB_COUNTS}
    forms = {
        f"{library}, {method}, {count} slabs": partial(time_dask, client, volumes[count], name, library, method)
        for library, method, count in itertools.product(LIBRARIES, RECHUNK_METHODS, SLAB_COUNTS)
    }
    screened = {form: run() for form, run in forms.items()}
    finalists = sorted(screened, key=screened.get)[:3]
    tensor = dm.asarray(volumes[2])
    first = time_daskmap(client, tensor, name)

    ours, theirs = [], []
    for _ in range(repeats):
        ours.append(time_daskmap(client, tensor, name))
        theirs += [(forms[form](), form) for form in finalists]
    check(volumes[2], tensor, name)
    return min(ours), first, *min(theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256, help="the points along each axis, a multiple of 32")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="one tiny case, to see that it runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases, side, repeats = (CASES[:1], 32, 1) if arguments.small else (CASES, arguments.side, arguments.repeats)
    print_host()
    print_row("case", "dask.array", "daskmap", "its first call", "ratio", "dask.array's best form", heading=True)
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1) as client:
        for name, dtype in cases:
            ours, first, theirs, form = measure(client, name, dtype, side, repeats)
            seconds = (f"{each:.3f}" for each in (theirs, ours, first))
            print_row(f"{name} of {side}³ {dtype}", *seconds, theirs / ours, form)


if __name__ == "__main__":
    main()
