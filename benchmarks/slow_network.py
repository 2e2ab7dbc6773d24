"""daskmap beside dask.array on 2 nodes × 2 workers joined by a 400 Mbit link. Needs root.

Operands start resident on both sides. Each time covers building the expression, `persist` and `wait`.

The first table starts from dask.array's square chunks, which halve every axis. Where Dask puts those varies, and
decides the time. So they are made anew for each repeat, both libraries run on the same ones, and the table has medians.
The second table has the best of the repeats for layouts that were chosen: dask.array's best chunks, and daskmap's
operands placed by `used_in`, with copies, or spread over all four workers in one copy.
"""

import argparse
import warnings
from functools import partial

import numpy as np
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
from printing import print_host, print_row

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


def from_square_chunks(client, case, machine, repeats):
    """Medians: dask.array's seconds and MB, daskmap's, its first call's seconds, and the ratio within each repeat."""
    cuts = dict.fromkeys(case.extents, 2)
    (_, method), *_ = two_fastest(client, case, [cuts])
    rows = []
    for _ in range(repeats):
        arrays = resident_arrays(case, cuts)
        run = partial(time_daskmap, client, case, arrays, machine=machine)
        first_seconds = run()
        ours = counted(run)
        theirs = counted(partial(time_dask, client, case, method, arrays))  # It comes last, as it leaves copies behind.
        rows.append((*theirs, *ours, first_seconds, theirs[0] / ours[0]))
    check_against_dask(case, arrays, arrays, machine=machine)
    return np.median(rows, axis=0).tolist()


def fastest_dask(client, case, repeats):
    """Seconds, MB and cuts. Operands are made anew for each run, as Dask keeps the copies that a run has fetched."""
    runs = [
        (*counted(partial(time_dask, client, case, method, resident_arrays(case, cuts))), spell(cuts))
        for cuts, method in two_fastest(client, case, single_cuts(case))
        for _ in range(repeats)
    ]
    return min(runs)


def from_chosen_layouts(client, case, machine, repeats):
    """For each of daskmap's layouts: seconds, MB counted and MB planned."""
    data = [dm.asarray(array.compute()) for array in resident_arrays(case)]
    layouts = {
        "`used_in`": lambda: dm.persist(*data, used_in=case.results(dm.einsum, data), machine=machine),
        "spread": lambda: dm.persist(*data, machine=machine, spread=True),
    }
    runs = {}
    for name, place in layouts.items():
        operands = place()
        dm.wait(*operands)
        plan = dm.plan(*case.results(dm.einsum, operands), machine=machine)
        timed = partial(time_daskmap, client, case, operands, machine=machine)
        runs[name] = *min(counted(timed) for _ in range(repeats)), plan.inter_node_bytes / 1e6
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases; all by default")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-sweep", action="store_true", help="leave out the second table")
    arguments = parser.parse_args()
    cases = named(CASES, arguments.cases)
    warnings.simplefilter("ignore")
    print_host()
    with two_nodes(workers_per_node=2, megabits=400) as client:
        machine = dm.Machine._of(calibrate(client).topology)
        print(machine, end="\n\n")
        print_row("case", "dask.array, s", "MB", "daskmap, s", "MB", "its first call, s", "ratio", heading=True)
        for each in cases:
            print_row(each.name, *from_square_chunks(client, each, machine, arguments.repeats))
        if arguments.no_sweep:
            return
        print()
        print_row("case", "layout", "s", "MB counted", "MB planned", "ratio", heading=True)
        for each in cases:
            best_seconds, megabytes, cuts = fastest_dask(client, each, arguments.repeats)
            print_row(each.name, f"dask.array, {cuts}", best_seconds, megabytes, "", "")
            for name, run in from_chosen_layouts(client, each, machine, arguments.repeats).items():
                print_row("", f"daskmap, {name}", *run, best_seconds / run[0])


if __name__ == "__main__":
    enter_a_namespace()
    main()
