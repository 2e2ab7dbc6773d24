"""daskmap beside dask.array on 2 nodes × 2 workers joined by a 400 Mbit link. Needs root.

Operands start resident on both sides. dask.array's lie where Dask put them, which may be all on one node.
daskmap is timed from three layouts: placed by `used_in`, with copies; spread over all four workers in one copy;
and dask.array's square chunks. Each time covers building the expression, `persist` and `wait`, and is the best
of the repeats.
"""

import argparse
import warnings
from functools import partial

from contractions import (
    case,
    check_against_dask,
    named,
    resident_arrays,
    single_cuts,
    spell,
    time_dask,
    time_daskmap,
    two_fastest,
)
from namespaces import enter_a_namespace, link_bytes, two_nodes
from printing import geometric_mean, print_host, print_row

import daskmap as dm
from daskmap.runtime.cluster.admin.calibration import calibrate

CASES = [
    case("product", "ik,kj->ij", size=2048),
    case("chain", "ab,bc,cd->ad", size=2048),
    case("four-index", "pqrs,pi,qj,rk,sl->ijkl", size=56),
    case("MTTKRP, 3 modes", "ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr", size=256, r=128),
]


def counted(run):
    """Seconds, and the MB that crossed the slow link meanwhile."""
    before = link_bytes()
    return run(), (link_bytes() - before) / 1e6


def fastest_dask(client, case, chunkings, repeats):
    """Seconds, MB and cuts. Operands are made anew for each run, as Dask keeps the copies that a run has fetched."""
    runs = [
        (*counted(partial(time_dask, client, case, method, resident_arrays(case, cuts))), spell(cuts))
        for cuts, method in two_fastest(client, case, chunkings)
        for _ in range(repeats)
    ]
    return min(runs)


def daskmap_runs(client, case, machine, repeats):
    """For each layout: seconds, predicted seconds, MB counted and MB planned."""
    arrays = resident_arrays(case, dict.fromkeys(case.extents, 2))
    data = [dm.asarray(array.compute()) for array in arrays]
    layouts = {
        "`used_in`": lambda: dm.persist(*data, used_in=case.results(dm.einsum, data), machine=machine),
        "spread": lambda: dm.persist(*data, machine=machine, spread=True),
        "square chunks": lambda: arrays,
    }
    runs = {}
    for name, place in layouts.items():
        operands = place()
        plan = dm.plan(*case.results(dm.einsum, operands), machine=machine)
        timed = partial(time_daskmap, client, case, operands, machine=machine)
        seconds, megabytes = min(counted(timed) for _ in range(repeats))
        runs[name] = seconds, plan.seconds, megabytes, plan.inter_node_bytes / 1e6
    check_against_dask(case, arrays, arrays, machine=machine)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    with two_nodes(workers_per_node=2, megabits=400) as client:
        machine = dm.Machine._of(calibrate(client).topology)
        print(machine, end="\n\n")
        columns = "case", "run", "s", "predicted s", "MB counted", "MB planned", "square / this", "best / this"
        print_row(*columns, heading=True)
        ratios = {}
        for each in named(CASES, arguments.cases):
            square = fastest_dask(client, each, [dict.fromkeys(each.extents, 2)], arguments.repeats)
            best = min(fastest_dask(client, each, single_cuts(each), arguments.repeats), square)
            print_row(each.name, "dask.array, square", square[0], "", square[1], "", "", "")
            print_row("", f"dask.array, best: {best[2]}", best[0], "", best[1], "", "", "")
            for name, run in daskmap_runs(client, each, machine, arguments.repeats).items():
                ratios.setdefault(name, []).append((square[0] / run[0], best[0] / run[0]))
                print_row("", f"daskmap, {name}", *run, *ratios[name][-1])
        for name, pairs in ratios.items():
            means = map(geometric_mean, zip(*pairs, strict=True))
            print_row("geometric mean", f"daskmap, {name}", "", "", "", "", *means)


if __name__ == "__main__":
    enter_a_namespace()
    main()
