"""Plans for random programs, machines and budgets that bind. More memory, or one more node, should not slow a plan.

All its figures but the planning times are predictions of the cost model.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
from printing import print_host, print_row
from programs import binding_case

import daskmap as dm
from daskmap.compiler.compile import plan_cache

MORE_MEMORY = 1.25
NOTICEABLE = 1.05


class Outcome(NamedTuple):
    gap: float
    planning_seconds: float
    with_more_memory: float
    """The predicted time with more memory, divided by that of the first plan."""
    with_another_node: float


def measure(seed):
    tensors, nodes, devices, budget = binding_case(seed)
    plan_cache.clear()
    start = time.perf_counter()
    plan = dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    seconds = time.perf_counter() - start
    roomier = dm.plan(*tensors, machine=dm.Machine(nodes, devices, int(budget * MORE_MEMORY)))
    larger = dm.plan(*tensors, machine=dm.Machine(nodes + 1, devices, budget))
    outcome = Outcome(plan.gap, seconds, roomier.seconds / plan.seconds, larger.seconds / plan.seconds)
    print_row(seed, len(plan._compiled.program.steps), f"{nodes} × {devices}", f"{plan.gap:.1%}", *outcome[1:])
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FIRST", "STOP"))
    seeds = range(*parser.parse_args().seeds)
    print_host()
    print_row("seed", "steps", "machine", "gap", "planning, s", "more memory", "one more node", heading=True)
    gaps, seconds, *slowdowns = np.array([measure(seed) for seed in seeds]).T
    print(f"\nGaps: median {np.median(gaps):.1%}, largest {gaps.max():.0%}; {(gaps > 0.5).sum()} are above 50%.")
    print(f"Planning: median {np.median(seconds):.1f} s, longest {seconds.max():.1f} s.")
    for change, ratios in zip(("More memory", "One more node"), slowdowns, strict=True):
        print(
            f"{change}: {(ratios > NOTICEABLE).sum()} plans are over 5% slower. The worst ratio is {ratios.max():.3f}."
        )


if __name__ == "__main__":
    main()
