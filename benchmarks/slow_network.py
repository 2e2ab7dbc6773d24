"""daskmap beside dask.array on 2 nodes × 2 workers joined by a 400 Mbit link. Needs root.

Operands start resident on both sides. dask.array's lie where Dask put them, which may be all on one node.
daskmap is timed from three layouts: placed by `used_in`, with copies; spread over all four workers in one copy;
and dask.array's square chunks. Each time covers building the expression, `persist` and `wait`, and is the best
of the repeats.
"""

import argparse
import time
import warnings
from functools import partial

import distributed
import numpy as np
from common import (
    case,
    check_against_dask,
    geometric_mean,
    print_host,
    print_row,
    resident_arrays,
    screen,
    spell,
    time_dask,
    time_daskmap,
)
from namespaces import NODES, enter_a_namespace, link_bytes, two_nodes

import daskmap as dm

CASES = [
    case("product", "ik,kj->ij", size=2048),
    case("chain", "ab,bc,cd->ad", size=2048),
    case("four-index", "pqrs,pi,qj,rk,sl->ijkl", size=56),
    case("MTTKRP, 3 modes", "ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr", size=256, r=128),
]


def measured_machine(client):
    """With the speeds of these workers and links, measured apart from the cases."""
    workers = sorted(client.nthreads())
    sides = [[worker for worker in workers if f"{address}:" in worker] for address in NODES]

    def seconds(start_tasks):
        start = time.perf_counter()
        distributed.wait(start_tasks())
        return time.perf_counter() - start

    def bandwidth(pairs, size=1 << 25):
        tiles = [(client.submit(np.ones, size // 8, workers=[a], pure=False), b) for a, b in pairs]
        distributed.wait([tile for tile, _ in tiles])
        return size / seconds(lambda: [client.submit(len, tile, workers=[b]) for tile, b in tiles])

    def on_all(function):
        return min(
            seconds(lambda: [client.submit(function, workers=[w], pure=False) for w in workers]) for _ in range(3)
        )

    def relay(hops=20):
        future = client.submit(abs, 0, pure=False)
        for hop in range(hops):
            future = client.submit(abs, future, workers=[sides[hop % 2][0]], pure=False)
        return future

    across, inside = (sides[0][0], sides[1][0]), [pair for side in sides for pair in (side, side[::-1])]
    return dm.Machine.from_client(
        client,
        inter_node_bandwidth=max(bandwidth([across, across[::-1]]) for _ in range(2)),
        intra_node_bandwidth=max(bandwidth(inside) for _ in range(2)),
        latency=2 * seconds(relay) / 20,  # An exchange is two tasks that wait on another worker's.
        flop_rate=2 * 2000**3 / on_all(lambda: (np.ones((2000, 2000)) @ np.ones((2000, 2000)))[0, 0]),
        memory_bandwidth=3 * 2**27 / on_all(lambda: (np.ones(2**24) + 1)[0]),
    )


def counted(run):
    """Seconds, and the MB that crossed the slow link meanwhile."""
    before = link_bytes()
    return run(), (link_bytes() - before) / 1e6


def fastest_dask(client, case, chunkings, repeats):
    """Seconds, MB and cuts. Operands are made anew for each run, as Dask keeps the copies that a run has fetched."""
    screened = [(t, cuts, method) for cuts in chunkings for method, t in screen(client, case, cuts).items()]
    runs = [
        (*counted(partial(time_dask, client, case, method, resident_arrays(case, cuts))), spell(cuts))
        for _, cuts, method in sorted(screened, key=lambda entry: entry[0])[:2]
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
        machine = measured_machine(client)
        print(machine, end="\n\n")
        columns = "case", "run", "s", "predicted s", "MB counted", "MB planned", "square / this", "best / this"
        print_row(*columns, heading=True)
        ratios = {}
        for each in (each for each in CASES if each.name in arguments.cases or not arguments.cases):
            square = fastest_dask(client, each, [dict.fromkeys(each.extents, 2)], arguments.repeats)
            swept = [{index: parts} for index in each.extents for parts in (2, 4)]
            best = min(fastest_dask(client, each, swept, arguments.repeats), square)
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
