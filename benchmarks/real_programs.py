"""Planning for long programs and binding budgets, with Z3 and without. The plans' times are predictions."""

import argparse
import contextlib
import itertools
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from ccsd import symbolic_update
from printing import print_host, print_row
from programs import binding_case, chain_widths, squared_chain

import daskmap as dm
from daskmap.compiler.compile import plan_cache
from daskmap.mapping.solve import smt

ROWS = 300_000
CHAIN_SEEDS = 20
BINDING_SEEDS = (1, 3, 7, 21, 23, 27, 30, 32)


def timed_plan(tensors, machine):
    """Return the plan, or None if it is refused, and the seconds that this took."""
    plan_cache.clear()
    plan = None
    start = time.perf_counter()
    with contextlib.suppress(dm.DoesNotFit):
        plan = dm.plan(*tensors, machine=machine)
    return plan, time.perf_counter() - start


def chains():
    machine = dm.Machine(128, 8)
    shapes = itertools.product([40_000, 60_000, 90_000], repeat=2)
    alone = {(k, n): dm.plan(dm.symbol((ROWS, k)) @ dm.symbol((k, n)), machine=machine).seconds for k, n in shapes}
    print_row("chain's seed", "predicted s", "over its products alone", "planning, s", heading=True)
    for seed in range(CHAIN_SEEDS):
        widths = chain_widths(seed)
        plan, seconds = timed_plan(squared_chain(widths, ROWS), machine)
        print_row(seed, plan.seconds, plan.seconds / sum(map(alone.get, itertools.pairwise(widths))), seconds)


def coupled_cluster():
    print_row("CCSD: o, v", "machine", "predicted s", "over its flops", "planning, s", heading=True)
    for o, v, nodes in [(100, 1000, 16), (100, 1000, 32), (50, 500, 2), (70, 800, 12)]:
        plan, seconds = timed_plan(symbolic_update(o, v), dm.Machine(nodes, 8))
        figures = ("refused", "")
        if plan:
            topology = plan._compiled.request.topology
            flop_seconds = plan._compiled.program.flops / topology.rates.flop_rate / topology.devices
            figures = (plan.seconds, plan.seconds / flop_seconds)
        print_row(f"{o}, {v}", f"{nodes} × 8", *figures, seconds)


def batches_through_files(directory, side, batches):
    """Return batches that pass through two weights in files, and the sums of a larger file. The files hold no data."""
    files = []
    for number, rows in enumerate((side, side, 4 * side)):
        path = Path(directory) / f"{side}-{number}.npy"
        np.lib.format.open_memmap(path, "w+", float, (rows, side))
        files.append(dm.load(path))
    first, second, large = files
    return [second @ (first @ dm.symbol((side, 1000))) for _ in range(batches)] + [large.sum(0)]


def with_and_without_z3():
    with tempfile.TemporaryDirectory() as directory:
        compare_with_and_without_z3(directory)


def compare_with_and_without_z3(directory):
    cases = {
        "2 batches through files": (batches_through_files(directory, 40_000, 2), dm.Machine(1, 2, "10 GiB")),
        "3 batches through files": (batches_through_files(directory, 60_000, 3), dm.Machine(2, 4, "6 GiB")),
        "chain in 6 GiB": (squared_chain(chain_widths(0)), dm.Machine(128, 8, "6 GiB")),
        "chain in 8 GiB": (squared_chain(chain_widths(1)), dm.Machine(128, 8, "8 GiB")),
        "CCSD, 100, 1000": (symbolic_update(100, 1000), dm.Machine(32, 8)),
    }
    for seed in BINDING_SEEDS:
        tensors, nodes, devices, budget = binding_case(seed)
        cases[f"random case {seed}"] = tensors, dm.Machine(nodes, devices, budget)
    columns = ("predicted s", "gap", "planning, s")
    print_row("program", *columns, *(f"without Z3: {column}" for column in columns), "title", heading=True)
    for name, case in cases.items():
        with_z3 = timed_plan(*case)
        with mock.patch.object(smt, "minimise", return_value=smt.Verdict(None, is_proven=False)):
            without = timed_plan(*case)
        cells = [
            cell for plan, seconds in (with_z3, without) for cell in (f"{plan.seconds:.4g}", f"{plan.gap:.1%}", seconds)
        ]
        print_row(name, *cells, str(with_z3[0]).splitlines()[0].partition("two-level, ")[2])


PARTS = {"chains": chains, "ccsd": coupled_cluster, "z3": with_and_without_z3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    print_host()
    for name in [only] if only else PARTS:
        PARTS[name]()
        print()


if __name__ == "__main__":
    main()
