"""How long planning takes for 128 nodes × 8 devices, and how close to optimal it proves its plans."""

import resource
import sys
import time

from printing import print_host, print_row
from programs import DIMAGE, OURS, N, chain, random_program, tensor_network
from regimes import REGIMES, options
from timing import in_a_new_process

import daskmap as dm

PROGRAMS = {"one product": lambda: chain(N, N, N), **DIMAGE, **OURS, "rank-30 network": tensor_network}
GROWTH = {"random, 100 Ops": OURS["random, 100 Ops"], "random, 1,000 Ops": lambda: random_program(1000)}
MEMORY = {"random, 1,000 Ops": "800 GiB"}
"""Its inputs, which stay resident, are ten times as large. In 80 GiB it would be harder as well as longer."""


def plan_once(name, regime):
    """Seconds, gap, and the MiB by which the process grew."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    plan = dm.plan(*(PROGRAMS | GROWTH)[name](), memory=MEMORY.get(name), **options(regime, 128))
    seconds = time.perf_counter() - start
    return seconds, plan.gap, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def plan_afresh(name, regime):
    """Dask is loaded already, as beside a cluster."""
    return in_a_new_process(plan_once, name, regime, loaded=("dask.array", "distributed"))


def main(names):
    print_host()
    print_row("program", *(f"{regime}: {column}" for regime in REGIMES for column in ("s", "gap")), heading=True)
    for name in names or PROGRAMS:
        measured = [plan_afresh(name, regime) for regime in REGIMES]
        print_row(name, *(cell for seconds, gap, _ in measured for cell in (seconds, f"{gap:.1%}" if gap else "0")))
    if names:
        return

    print()
    print_row("program, spread", "s", "MiB", heading=True)
    for name in GROWTH:
        seconds, _, mebibytes = plan_afresh(name, "spread")
        print_row(name, seconds, mebibytes)

    print()
    print_row("graph of one product", "s", "tasks a device", heading=True)
    for regime in list(REGIMES)[1:]:
        plan = dm.plan(*chain(N, N, N), **options(regime, 128))
        start = time.perf_counter()
        tasks = plan.task_count
        print_row(regime, time.perf_counter() - start, tasks / 1024)


if __name__ == "__main__":
    main(sys.argv[1:])
