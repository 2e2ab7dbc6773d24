"""Plans for random programs, machines and budgets that bind. More memory, or one more node, should not slow a plan.

All its figures but the times of planning and refusing are predictions of the cost model. Those two are CPU seconds.
"""

import argparse
import multiprocessing
import time
from typing import NamedTuple

import fresh_plans  # noqa: F401
import numpy as np
from printing import print_host, print_row
from programs import advised_budget, random_case

import daskmap as dm
from daskmap.compiler.compile import plan_cache

MORE_MEMORY = 1.25
NOTICEABLE = 1.05


class Outcome(NamedTuple):
    gap: float
    planning_seconds: float
    refusal_seconds: float
    """The time of refusing the first budget, or 0. The plan then has the budget that the refusal names."""
    with_more_memory: float
    """The predicted time with more memory, divided by that of the first plan."""
    with_another_node: float


def measure(seed):
    tensors, nodes, devices, budget = random_case(seed)
    plan_cache.clear()  # Two seeds can give the same case.
    refusal_seconds = 0.0
    start = time.process_time()
    try:
        plan = dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    except dm.DoesNotFit as refusal:
        refusal_seconds = time.process_time() - start
        budget = advised_budget(refusal)
        start = time.process_time()
        plan = dm.plan(*tensors, machine=dm.Machine(nodes, devices, budget))
    seconds = time.process_time() - start
    roomier = dm.plan(*tensors, machine=dm.Machine(nodes, devices, int(budget * MORE_MEMORY)))
    larger = dm.plan(*tensors, machine=dm.Machine(nodes + 1, devices, budget))
    outcome = Outcome(plan.gap, seconds, refusal_seconds, roomier.seconds / plan.seconds, larger.seconds / plan.seconds)
    print_row(seed, len(plan._compiled.program.steps), f"{nodes} × {devices}", f"{plan.gap:.1%}", *outcome[1:])
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FIRST", "STOP"))
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    print_host()
    print_row(
        "seed", "steps", "machine", "gap", "planning, s", "refusal, s", "more memory", "one more node", heading=True
    )
    with multiprocessing.Pool(arguments.processes) as pool:
        gaps, seconds, refusals, *slowdowns = np.array(pool.map(measure, range(*arguments.seeds), chunksize=1)).T
    print(f"\nGaps: median {np.median(gaps):.1%}, largest {gaps.max():.0%}; {(gaps > 0.5).sum()} are above 50%.")
    print(f"Planning: median {np.median(seconds):.1f} s, longest {seconds.max():.1f} s.")
    slow_refusals = np.count_nonzero(refusals > np.maximum(2 * seconds, 2))
    print(f"Refusals: {slow_refusals} of {np.count_nonzero(refusals)} take over 2 s and over twice their plan's time.")
    for change, ratios in zip(("More memory", "One more node"), slowdowns, strict=True):
        print(
            f"{change}: {(ratios > NOTICEABLE).sum()} plans are over 5% slower. The worst ratio is {ratios.max():.3f}."
        )


if __name__ == "__main__":
    main()
