"""daskmap beside dask.array on 2 nodes × 2 workers joined by a 400 Mbit link. Needs root.

Operands start resident on both sides, in one copy, spread over the workers. Each time covers building the
expression, `persist` and `wait`, and is the best of the repeats.
"""

import argparse
import time
import warnings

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


def fastest_dask(client, case, chunkings, repeats):
    """Operands are made anew for each run, as Dask keeps the copies that a run has fetched."""
    screened = [(t, cuts, method) for cuts in chunkings for method, t in screen(client, case, cuts).items()]
    finalists = sorted(screened, key=lambda entry: entry[0])[:2]
    runs = [
        (time_dask(client, case, method, resident_arrays(case, cuts)), cuts)
        for _, cuts, method in finalists
        for _ in range(repeats)
    ]
    return min(runs, key=lambda entry: entry[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of cases; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out dask.array, and print the plans")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_host()
    with two_nodes(workers_per_node=2, megabits=400) as client:
        machine = measured_machine(client)
        print(machine, end="\n\n")
        print_row(
            "case", "daskmap", "predicted", "MB planned", "MB counted", "dask.array, square", "ratio",
            "dask.array, best", "ratio", "best as", "daskmap from the square chunks", heading=True,
        )  # fmt: skip
        ratios = []
        for each in (each for each in CASES if each.name in arguments.cases or not arguments.cases):
            halves = dict.fromkeys(each.extents, 2)
            square, best, cuts = np.nan, np.nan, {}
            if not arguments.alone:
                square, _ = fastest_dask(client, each, [halves], arguments.repeats)
                swept = [{index: parts} for index in each.extents for parts in (2, 4)]
                best, cuts = min(
                    fastest_dask(client, each, swept, arguments.repeats), (square, halves), key=lambda entry: entry[0]
                )

            arrays = resident_arrays(each, halves)
            from_square = min(time_daskmap(client, each, arrays, machine=machine) for _ in range(arguments.repeats))
            operands = dm.persist(*(array.compute() for array in arrays), machine=machine, spread=True)
            plan = dm.plan(*each.results(dm.einsum, operands), machine=machine)
            before = link_bytes()
            ours = min(time_daskmap(client, each, operands, machine=machine) for _ in range(arguments.repeats))
            counted = (link_bytes() - before) / arguments.repeats
            check_against_dask(each, arrays, operands, machine=machine)
            if arguments.alone:
                print(plan)
            print_row(
                each.name, ours, plan.seconds, plan.inter_node_bytes / 1e6, counted / 1e6, square, square / ours,
                best, best / ours, spell(cuts), from_square,
            )  # fmt: skip
            ratios.append((square / ours, best / ours))
            del arrays, operands, plan
        square, best = map(geometric_mean, zip(*ratios, strict=True))
        print_row("geometric mean", "", "", "", "", "", square, "", best, "", "")


if __name__ == "__main__":
    enter_a_namespace()
    main()
