"""Six contractions beside dask.array, on the same two workers, with operands resident.

Each time covers building the expression, `persist` and `wait`, and is the best of the repeats. The two sides
take turns. dask.array's time is that of its fastest method. With --gpu, the cases are larger, both sides hold CuPy
arrays, and there is a worker for each GPU.
"""

import argparse
import itertools
import time
import warnings
from dataclasses import replace

import dask
from cluster_timing import on_gpus
from contractions import (
    case,
    check_against_dask,
    named,
    resident_arrays,
    screen,
    single_cuts,
    spell,
    time_dask,
    time_daskmap,
    two_fastest,
)
from printing import geometric_mean, print_host, print_row

import daskmap as dm
from daskmap.kernels.arrays import namespace, synchronize

CASES = [
    case("matmul", "ik,kj->ij", size=4096),
    case("chain", "ab,bc,cd->ad", size=3072),
    case("Gram", "ki,kj->ij", size=512, k=100_000),
    case("ladder", "abcd,ijcd->ijab", size=72, i=24, j=24),
    case("MTTKRP", "ijk,jr,kr->ir", size=400, r=32),
    case("four-index", "pqrs,pi,qj,rk,sl->ijkl", size=80),
]
GPU_CASES = [
    case("matmul", "ik,kj->ij", size=20_480),
    case("chain", "ab,bc,cd->ad", size=16_384),
    case("Gram", "ki,kj->ij", size=4096, k=131_072),
    case("ladder", "abcd,ijcd->ijab", size=160, i=64, j=64),
    case("MTTKRP", "ijk,jr,kr->ir", size=800, r=256),
    case("four-index", "pqrs,pi,qj,rk,sl->ijkl", size=144),
]


def sweep(client, case):
    """dask.array's two best (cuts, method): each index in 2 and in 4, and, for matrices, each pair and all in 2."""
    tried = single_cuts(case)
    if case.has_only_matrices:
        tried += [dict.fromkeys(each, 2) for each in (*itertools.combinations(case.extents, 2), case.extents)]
    return two_fastest(client, case, tried)


def raw_gemm_seconds(client, size):
    """For each worker to multiply its share, all at once, with its result's memory already touched."""
    rows, gpu = size // len(client.nthreads()), on_gpus()

    def multiply():
        xp = namespace(gpu)
        rng = xp.random.default_rng(0)
        a, b, c = rng.random((rows, size)), rng.random((size, size)), xp.ones((rows, size))
        times = []
        for _ in range(3):
            start = time.perf_counter()
            xp.matmul(a, b, out=c)
            synchronize(gpu)
            times.append(time.perf_counter() - start)
        return min(times)

    return max(client.gather([client.submit(multiply, workers=[each], pure=False) for each in client.nthreads()]))


def measure(client, case, repeats, tune):
    screened = screen(client, case, None)
    methods = [method for method, seconds in screened.items() if seconds < 1.5 * min(screened.values())]
    finalists = [(resident_arrays(case, cuts), cuts, method) for cuts, method in sweep(client, case)] if tune else []
    automatic = resident_arrays(case)
    sources = [dm.asarray(array) for array in automatic]
    placed = dm.persist(*sources, used_in=case.results(dm.einsum, sources))
    dm.wait(*placed)
    first = time_daskmap(client, case, automatic)

    ours, own_chunks, auto, tuned = [], [], [], []
    for _ in range(repeats):
        ours.append(time_daskmap(client, case, placed))
        auto += [time_dask(client, case, method, automatic) for method in methods]
        tuned += [(time_dask(client, case, method, arrays), spell(cuts), method) for arrays, cuts, method in finalists]
        own_chunks.append(time_daskmap(client, case, automatic))
    check_against_dask(case, automatic, placed)
    return min(ours), first, min(own_chunks), min(auto), min(tuned, default=(float("nan"), "-", "-"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases; all by default")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-sweep", action="store_true", help="leave out dask.array's tuned chunks")
    parser.add_argument("--gpu", action="store_true", help="on Dask-CUDA workers; the cases need 40 GB of GPU memory")
    parser.add_argument("--protocol", choices=["tcp", "ucx"], default="tcp", help="between Dask-CUDA workers")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    from_chunks = "dask.array, automatic", "daskmap on those chunks", "its first call", "ratio"
    from_layouts = "dask.array, tuned", "daskmap with `used_in`", "ratio", "tuned as"
    print_row("case", *from_chunks, *from_layouts, heading=True)
    ratios = []
    cases, cluster = CASES, {"devices_per_node": 2, "threads_per_worker": 1}
    if arguments.gpu:
        cases, cluster = GPU_CASES, {"protocol": arguments.protocol}
        dask.config.set({"benchmark-on-gpus": True})
    if arguments.small:
        cases = [replace(each, extents=dict.fromkeys(each.extents, 6)) for each in cases]
    with dm.local_cluster(**cluster) as client:
        for each in named(cases, arguments.cases):
            measured = measure(client, each, arguments.repeats, tune=not arguments.no_sweep)
            ours, first, own_chunks, auto, (tuned, *how) = measured
            ratios.append((auto / own_chunks, tuned / ours))
            from_chunks = *(f"{seconds:.3f}" for seconds in (auto, own_chunks, first)), ratios[-1][0]
            print_row(each.name, *from_chunks, f"{tuned:.3f}", f"{ours:.3f}", ratios[-1][1], ", ".join(how))
            if each.name == "matmul":
                raw = raw_gemm_seconds(client, size := each.extents["i"])
                rate = 2 * size**3 / raw / 1e9
                print_row(
                    f"bare GEMM, {rate:.0f} GFLOP/s", f"{raw:.3f}", f"daskmap reaches {raw / ours:.0%}", *[""] * 6
                )
    auto, tuned = map(geometric_mean, zip(*ratios, strict=True))
    print_row("geometric mean", "", "", "", auto, "", "", tuned, "")


if __name__ == "__main__":
    main()
