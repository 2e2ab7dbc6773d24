"""Factorisations on two workers of one thread, beside dask.array on the same workers and ScaLAPACK on two MPI ranks.

A time covers building the expression, `persist` and `wait`, and is the best of the repeats. dask.array has the best of
several chunks, and ScaLAPACK the best of both grids and several blocks. Square matrices start resident and cut evenly.
`versus_scalapack.py --help` says how to install ScaLAPACK.
"""

import argparse
import functools
import operator
import re
import sys
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import zarr
from cluster_timing import timed
from peer_products import probe, read_reports
from peer_scalapack_solvers import definite, general
from printing import print_host, print_row
from timing import in_a_new_process, seconds_of
from versus_scalapack import HERE, NO_NETWORK, ONE_THREAD, is_installed, run_together

import daskmap as dm


def two_workers(count=2):
    return dm.local_cluster(devices_per_node=count, threads_per_worker=1)


def time_ours(client, build, repeats):
    """Return the time of the first call, which plans, and the best of the later ones."""
    first, *later = (timed(client, lambda: dm.persist(*build()), dm.wait) for _ in range(1 + repeats))
    return first, min(later)


def time_dask(client, build):
    return timed(client, lambda: dask.persist(*build()), distributed.wait)


def _status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def with_growth(client, run):
    """Return what `run` does, and the sum of the most by which each worker's process grew meanwhile."""
    before = client.run(_reset_peak)
    returned = run()
    return returned, sum(peak - before[worker] for worker, peak in client.run(_status, "VmHWM").items())


def tall_svd(arguments):
    matrix = np.random.default_rng(0).standard_normal(arguments.tall)
    with tempfile.TemporaryDirectory() as folder, two_workers() as client:
        rows, columns = matrix.shape
        zarr.create_array(folder, data=matrix, chunks=(rows // 40, columns))

        def ours():
            return np.linalg.svd(dm.load(folder), full_matrices=False)

        def theirs(blocks):
            return lambda: da.linalg.svd(da.from_zarr(folder, chunks=(rows // blocks, columns)))

        (first, seconds), grown = with_growth(client, lambda: time_ours(client, ours, arguments.repeats))
        u, s, vh = ours()
        some_rows, s, vh = dm.compute(u[::1000], s, vh)
        np.testing.assert_allclose(some_rows * s @ vh, matrix[::1000], atol=1e-12)
        trials = {n: with_growth(client, functools.partial(time_dask, client, theirs(n))) for n in (10, 20, 40)}
    blocks, (dask_seconds, dask_grown) = min(trials.items(), key=operator.itemgetter(1))
    print_row(f"thin SVD of {rows:,} × {columns} from Zarr", "s", "ratio", "memory / matrix", "", heading=True)
    print_row("daskmap", seconds, "", grown / matrix.nbytes, f"first call {first:.1f} s")
    print_row("dask.array", dask_seconds, dask_seconds / seconds, dask_grown / matrix.nbytes, f"{blocks} chunks")


def scalapack_trials(prefix, case, size, blocks):
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, HERE / "peer_scalapack_solvers.py", prefix / "lib/libscalapack.so", folder, case, size]
        run_together([[prefix / "bin/mpiexec.gforker", "-n", 2, *rank, *blocks]], ONE_THREAD | NO_NETWORK)
        return read_reports(folder)


def _dask_trials(client, whole, function):
    for count in (4, 8, 16):
        operand = dm.asarray(whole).persist().to_dask().rechunk(-(-len(whole) // count)).persist()
        distributed.wait(operand)
        client.rebalance()
        yield time_dask(client, functools.partial(function, operand)), f"{count} × {count} chunks"


def square(case, make, ours, checked, theirs, arguments):
    """`checked` takes our results, and gives the vector that ScaLAPACK's ranks report."""
    size = arguments.eigh_side if case == "eigh" else arguments.side
    whole = make(size)
    print_row(f"{case} of {size:,}²", "s", "ratio", "", heading=True)
    with two_workers() as client:
        operand = dm.asarray(whole).persist(spread=True)
        dm.wait(operand)
        first, seconds = time_ours(client, functools.partial(ours, operand), arguments.repeats if case != "eigh" else 1)
        vector = checked(*ours(operand)).compute() if case != "eigh" else dm.linalg.eigvalsh(operand).compute()
        print_row("daskmap", seconds, "", f"first call {first:.1f} s")
        if case == "eigh":
            start = functools.partial(dm.persist, *ours(operand), spread=True)
            spread_seconds = timed(client, start, dm.wait)
            print_row("daskmap, spread", spread_seconds, spread_seconds / seconds, "with planning")
        del operand
        if theirs and arguments.dask:
            dask_seconds, how = min(_dask_trials(client, whole, theirs))
            print_row("dask.array", dask_seconds, dask_seconds / seconds, how)
    if is_installed("ScaLAPACK", "--mpi", arguments.mpi, "lib/libscalapack.so", "bin/mpiexec.gforker"):
        trials = scalapack_trials(arguments.mpi, case, size, [32, 96] if case == "eigh" else [96, 192, 384])
        best = min(trials, key=operator.itemgetter("seconds"))
        np.testing.assert_allclose(vector, best["probed"], atol=1e-8 * abs(vector).max())
        print_row("ScaLAPACK", best["seconds"], best["seconds"] / seconds, best["how"])


def cholesky(arguments):
    def theirs(a):
        return [da.linalg.cholesky(a, lower=True)]

    square("cholesky", definite, lambda a: [np.linalg.cholesky(a)], dm.diagonal, theirs, arguments)


def solve(arguments):
    sides = probe(arguments.side)

    def theirs(a):
        return [da.linalg.solve(a, da.from_array(sides, chunks=a.chunks[:1]))]

    square("solve", general, lambda a: [np.linalg.solve(a, sides)], operator.pos, theirs, arguments)


def eigh(arguments):
    square("eigh", definite, np.linalg.eigh, None, None, arguments)


def stacks(arguments):
    programs = {
        "a stack of 64 SVDs of 400²": ([(64, 400, 400)], np.linalg.svd),
        "8 SVDs of about 1,000² in one program": (
            [(1000 + 10 * number, 1000) for number in range(8)],
            lambda *matrices: [factor for each in matrices for factor in np.linalg.svd(each, False)],
        ),
    }
    seconds = {}
    for count in (1, 2):
        with two_workers(count) as client:
            for name, (shapes, function) in programs.items():
                operands = dm.persist(*(dm.random(shape, seed=0) for shape in shapes), spread=True)
                dm.wait(operands)
                _, seconds[name, count] = time_ours(client, functools.partial(function, *operands), arguments.repeats)
    print_row("seconds", "one worker", "two", "ratio", heading=True)
    for name in programs:
        print_row(name, seconds[name, 1], seconds[name, 2], seconds[name, 1] / seconds[name, 2])


def few_pairs(arguments):
    """SciPy's ARPACK runs in this process, with both cores."""
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((20_000, 2000)) / np.arange(1, 2001) ** 0.5
    graph = scipy.sparse.random_array((200_000, 200_000), density=5e-5, rng=rng).tocsr()
    graph = graph + graph.T + scipy.sparse.diags_array(100 / np.arange(1, 200_001) ** 0.25)
    print_row("seconds", "daskmap", "first call", "ARPACK", "ratio", heading=True)
    with two_workers() as client:
        resident = dm.asarray(dense).persist(spread=True)
        dm.wait(resident)
        cases = {
            "svds of 20,000 × 2,000, k = 10": (lambda: dm.linalg.svds(resident, 10), scipy.sparse.linalg.svds, dense),
            "sparse eigsh of 200,000², k = 10": (lambda: dm.linalg.eigsh(graph, 10), scipy.sparse.linalg.eigsh, graph),
        }
        for name, (ours, arpack, matrix) in cases.items():
            first, seconds = time_ours(client, ours, 1)
            arpack_seconds = min(seconds_of(arpack, matrix, 10) for _ in range(2))
            print_row(name, seconds, first, arpack_seconds, arpack_seconds / seconds)


PLANNED = {
    "Cholesky of 500,000²": (lambda: [dm.linalg.cholesky(dm.symbol((500_000, 500_000)))]),
    "QR of 10⁸ × 256": (lambda: dm.linalg.qr(dm.symbol((10**8, 256)))),
    "solve of 300,000²": (lambda: [dm.linalg.solve(dm.symbol((300_000, 300_000)), dm.symbol(300_000))]),
    "eigh of 150,000²": (lambda: dm.linalg.eigh(dm.symbol((150_000, 150_000)))),
}


def _plan(name):
    start = time.perf_counter()
    plan = dm.plan(*PLANNED[name](), machine=dm.Machine(16, 8))
    return time.perf_counter() - start, plan.seconds, plan.peak_bytes / 2**30


def plans(arguments):
    print_row("on 16 × 8 GPUs", "planning, s", "predicted s", "GiB on a device", heading=True)
    for name in PLANNED:
        print_row(name, *in_a_new_process(_plan, name))


PARTS = {part.__name__: part for part in (tall_svd, cholesky, solve, eigh, stacks, few_pairs, plans)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--mpi", type=Path, help="the environment that has ScaLAPACK and MPICH")
    parser.add_argument("--no-dask", dest="dask", action="store_false", help="leave out dask.array's square cases")
    parser.add_argument("--tall", type=int, nargs=2, default=(200_000, 500))
    parser.add_argument("--side", type=int, default=8192)
    parser.add_argument("--eigh-side", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_host()
    for name in arguments.only:
        PARTS[name](arguments)
        print()


if __name__ == "__main__":
    main()
