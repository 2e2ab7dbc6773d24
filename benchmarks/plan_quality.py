"""Plans beside the lower bound and beside the baseline strategies. Nothing runs: all figures are predictions."""

import itertools
import math

import numpy as np
from printing import geometric_mean, print_row
from programs import DIMAGE, OURS, N, chain
from regimes import FREE, REGIMES, options

import daskmap as dm
from daskmap.mapping.cost.communication_bound import least_words_received

SHAPES = {"square": (4 * N, 4 * N, 4 * N), "flat": (8 * N, N // 4, 8 * N), "tall": (256 * N, N // 4, N // 4)}
SMALL_FACTORS = [2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 27, 32, 36, 48, 54, 64, 72, 96, 108, 128]


def against_the_bound():
    regimes = list(REGIMES)[1:]
    headings = (f"{regime}: {column}" for regime in regimes for column in ("mean", "worst"))
    print_row("bytes between nodes / bound", *headings, heading=True)
    ratios = {
        (name, regime): [
            dm.plan(*chain(*shape), **options(regime, nodes)).inter_node_bytes
            / (8 * least_words_received(shape, nodes))
            for nodes in SMALL_FACTORS
        ]
        for name, shape in SHAPES.items()
        for regime in regimes
    }
    ratios |= {("all", regime): [x for name in SHAPES for x in ratios[name, regime]] for regime in regimes}
    for name in [*SHAPES, "all"]:
        print_row(name, *(f"{f(ratios[name, regime]):.3f}" for regime in regimes for f in (geometric_mean, max)))


def adding_a_node():
    print_row("1 to 128 nodes", "steps at which the time grew", "with free tasks", heading=True)
    for name, shape in SHAPES.items():
        counts = []
        for figures in ({}, FREE):
            machines = (dm.Machine(nodes, 8, **figures) for nodes in range(1, 129))
            times = [dm.plan(*chain(*shape), machine=machine).seconds for machine in machines]
            counts.append(sum(after > before * (1 + 1e-5) for before, after in itertools.pairwise(times)))
        print_row(name, *counts)


def ratios(pairs):
    """Of the bytes between nodes and of the time, each summed over the pairs of a baseline's plan and ours."""
    theirs, ours = np.sum([[(plan.inter_node_bytes, plan.seconds) for plan in pair] for pair in pairs], axis=0)
    return [1.0 if a == b else a / b if b else math.inf for a, b in zip(theirs, ours, strict=True)]


def against_the_baselines(regime):
    columns = list(itertools.product((16, 128), ("flat", "greedy")))
    headings = (f"{strategy}, {nodes}×8: {what}" for nodes, strategy in columns for what in ("bytes", "time"))
    print_row(f"baseline / two-level, {regime}", *headings, heading=True)
    rows, plans = [], []
    for name, build in (DIMAGE | OURS).items():
        for nodes, strategy in columns:
            ours, theirs = (dm.plan(*build(), **options(regime, nodes), strategy=s) for s in ("two-level", strategy))
            plans.append((theirs, ours))
        rows.append([ratio for pair in plans[-len(columns) :] for ratio in ratios([pair])])
        print_row(name, *rows[-1])
    means = [geometric_mean(x for x in column if 0 < x < math.inf) for column in zip(*rows, strict=True)]
    print_row("geometric mean, where finite and not 0", *means)
    print_row("all together", *(ratio for n in range(len(columns)) for ratio in ratios(plans[n :: len(columns)])))
    print_row("least", *(f"{min(column):.4f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    against_the_bound()
    print()
    adding_a_node()
    for regime in REGIMES:
        print()
        against_the_baselines(regime)
