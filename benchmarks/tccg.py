"""The 48 contractions of the TCCG benchmark (Springer and Bientinesi), in float64.

`local` times the kernel on one tile beside `numpy.einsum(optimize=True)`, on one thread. `cluster` times two workers
beside dask.array, as versus_dask_array.py does. TCCG is column-major, so each term is reversed. To fit, the longest
extents shrink by 8 until no tensor is above 128 MiB and the work is at most 30 GFLOP.
"""

import argparse
import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from contractions import case, check_against_dask, resident_arrays, screen, spell, time_dask, time_daskmap
from printing import geometric_mean, print_host, print_row
from threadpoolctl import threadpool_limits
from timing import best_seconds

import daskmap as dm
from daskmap.kernels.contraction import Contract

MAX_ELEMENTS, MAX_FLOPS = 2**24, 30e9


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


def local(each):
    (subscripts,), indices = each.outputs, list(each.extents)
    arrays = [np.random.default_rng(seed).random(each.shape(term)) for seed, term in enumerate(each.terms)]
    *operands, output = (tuple(map(indices.index, term)) for term in [*each.terms, subscripts.partition("->")[2]])
    box = tuple(map(range, each.extents.values()))
    ours = partial(Contract(tuple(operands), output, arrays[0].dtype), box, *arrays)
    theirs = partial(np.einsum, subscripts, *arrays, optimize=True)
    assert np.allclose(ours(), theirs(), rtol=1e-12)
    return best_seconds(ours, theirs, rounds=3)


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


def report(cases, measure, *peers):
    print_row("contraction", "extents", "daskmap, ms", *(f"{peer}, ratio" for peer in peers), heading=True)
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
            report(cases, local, "numpy.einsum")
    else:
        with dm.local_cluster(1, 2) as client:
            report(cases, partial(on_workers, client), "automatic chunks", "tuned chunks")


if __name__ == "__main__":
    main()
