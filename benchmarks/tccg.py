"""The 48 contractions of the TCCG benchmark (Springer and Bientinesi), in float64.

`local` times the kernel on one tile beside `numpy.einsum(optimize=True)` and `pytblis.contract`, on one thread. It also
gives each case's share of the GEMM rate, which is the best that BLAS, pytblis or the generated kernel reaches on square
matrices. `cluster` times two workers beside dask.array, as versus_dask_array.py does. TCCG is column-major, so each
term is reversed. To fit, the longest extents shrink by 8 until no tensor is above 128 MiB and the work is at most
30 GFLOP.
"""

import argparse
import math
import os
import subprocess
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from contractions import case, check_against_dask, resident_arrays, screen, spell, time_dask, time_daskmap
from printing import geometric_mean, print_host, print_row
from threadpoolctl import threadpool_limits
from timing import best_seconds

import daskmap as dm
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.contraction import Contract, gett
from daskmap.kernels.threads import max_threads

MAX_ELEMENTS, MAX_FLOPS = 2**24, 30e9
GEMM_SIDE = 2000
BLIS_KERNELS = {64: "skx", 32: "haswell"}
"""The kernels of BLIS for each width of x86's vectors, in bytes."""


@cache
def load_pytblis():
    """Import pytblis, with as many threads as BLAS has and with kernels that suit this processor.

    On a processor newer than it knows, the BLIS inside pytblis falls back to plain C, which is several times slower.
    The kernels for that processor's vectors are then named to it, unless `BLIS_ARCH_TYPE` is set already.
    """
    probe = "import numpy, pytblis; pytblis.contract('ij,jk->ik', numpy.eye(9), numpy.eye(9))"
    environment = os.environ | {"BLIS_ARCH_DEBUG": "1"}
    chosen = subprocess.run([sys.executable, "-c", probe], env=environment, capture_output=True, text=True, check=True)
    kernels = BLIS_KERNELS.get(processor().vector_bytes)
    if kernels and "'generic'" in chosen.stderr:
        os.environ.setdefault("BLIS_ARCH_TYPE", kernels)
    import pytblis

    pytblis.set_num_threads(max_threads())
    kernels = os.environ.get("BLIS_ARCH_TYPE", "its own choice of")
    print(f"pytblis runs {kernels} kernels. Its threads: {pytblis.get_num_threads()}.\n")
    return pytblis


def gemm_rate():
    """The most flops a second that any of three libraries reaches on square matrices."""
    a, b = np.random.default_rng(0).random((2, GEMM_SIDE, GEMM_SIDE))
    contenders = {
        "BLAS": partial(np.matmul, a, b),
        "pytblis": partial(load_pytblis().contract, "ik,kj->ij", a, b),
        "the generated kernel": partial(gett.contract, a, (0, 2), b, (2, 1), (0, 1)),
    }
    rates = [2 * GEMM_SIDE**3 / seconds for seconds in best_seconds(*contenders.values(), rounds=3)]
    listed = ", ".join(f"{name} {rate / 1e9:.1f}" for name, rate in zip(contenders, rates, strict=True))
    print(f"GEMM, in GFLOP/s: {listed}.\n")
    return max(rates)


def scaled(line):
    subscripts, *sizes = line.split()
    a, b, c = (term[::-1] for term in subscripts.replace("->", ",").split(","))
    extents = {size[0]: int(size[2:]) for size in sizes}
    while (
        max(math.prod(map(extents.get, term)) for term in (a, b, c)) > MAX_ELEMENTS
        or 2 * math.prod(extents.values()) > MAX_FLOPS
    ):
        longest = max(extents.values())
        extents = {index: extent - 8 * (extent == longest) for index, extent in extents.items()}
    return case(subscripts, f"{a},{b}->{c}", **extents)


def local(rate, each):
    """The seconds of daskmap, of its two peers, and of as many flops at the GEMM rate."""
    (subscripts,), indices = each.outputs, list(each.extents)
    arrays = [np.random.default_rng(seed).random(each.shape(term)) for seed, term in enumerate(each.terms)]
    *operands, output = (tuple(map(indices.index, term)) for term in [*each.terms, subscripts.partition("->")[2]])
    box = tuple(map(range, each.extents.values()))
    ours = partial(Contract(tuple(operands), output, arrays[0].dtype), box, *arrays)
    by_numpy = partial(np.einsum, subscripts, *arrays, optimize=True)
    by_pytblis = partial(load_pytblis().contract, subscripts, *arrays)
    expected = by_numpy()
    assert np.allclose(ours(), expected, rtol=1e-12)
    assert np.allclose(by_pytblis(), expected, rtol=1e-12)
    flops = 2 * math.prod(each.extents.values())
    return *best_seconds(ours, by_numpy, by_pytblis, rounds=3), flops / rate


def on_workers(client, each):
    """dask.array's tuned chunks are the best of its automatic ones, whole operands, and halves along each index."""
    screened = {None: screen(client, each, None)}
    screened |= {cuts: screen(client, each, dict(cuts)) for cuts in [(), *(((index, 2),) for index in each.extents)]}
    methods = {cuts: min(times, key=times.get) for cuts, times in screened.items()}
    tuned = min(screened, key=lambda cuts: screened[cuts][methods[cuts]])
    automatic, best = resident_arrays(each), resident_arrays(each, None if tuned is None else dict(tuned))
    data = [dm.asarray(array) for array in automatic]
    operands = dm.persist(*data, used_in=each.results(dm.einsum, data))
    check_against_dask(each, automatic, operands)
    contenders = [
        partial(time_daskmap, client, each, operands),
        partial(time_dask, client, each, methods[None], automatic),
        partial(time_dask, client, each, methods[tuned], best),
    ]
    ours, *theirs = np.min([[contender() for contender in contenders] for _ in range(3)], axis=0).tolist()
    return ours, theirs[0], min(theirs)


def report(cases, measure, *headings):
    print_row("contraction", "extents", "daskmap, ms", *headings, heading=True)
    ratios = []
    for each in cases:
        ours, *theirs = measure(each)
        ratios.append([seconds / ours for seconds in theirs])
        print_row(each.name, spell(each.extents).replace("/", "="), ours * 1e3, *ratios[-1])
    for name, summary in (("geometric mean", geometric_mean), ("median", np.median), ("least", min), ("most", max)):
        print_row(name, "", "", *map(summary, zip(*ratios, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("where", choices=["local", "cluster"])
    parser.add_argument("numbers", nargs="*", type=int, help="of the contractions, from 1; all by default")
    parser.add_argument("--list", type=Path, default=Path(__file__).parents[2] / "shared" / "data" / "tccg.txt")
    arguments = parser.parse_args()
    lines = [line for line in arguments.list.read_text().splitlines() if line and not line.startswith("#")]
    cases = [scaled(line) for number, line in enumerate(lines, 1) if number in (arguments.numbers or [number])]
    warnings.simplefilter("ignore")
    print_host()
    if arguments.where == "local":
        with threadpool_limits(1):
            headings = ["numpy.einsum, ratio", "pytblis, ratio", "share of the GEMM rate"]
            report(cases, partial(local, gemm_rate()), *headings)
    else:
        with dm.local_cluster(1, 2) as client:
            report(cases, partial(on_workers, client), "automatic chunks, ratio", "tuned chunks, ratio")


if __name__ == "__main__":
    main()
