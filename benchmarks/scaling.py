"""Draws docs/scaling.svg: the predicted strong scaling of one product, from 8 to 1,024 GPUs. Nothing runs."""

from pathlib import Path

import matplotlib.pyplot as plt
from printing import print_row
from programs import chain
from regimes import FREE, NO_OVERLAP
from summa import summa_seconds

import daskmap as dm
from daskmap.mapping.cost.communication_bound import least_words_received
from daskmap.topology import Rates

SIZE = 131_072
NODES = [1, 2, 4, 8, 16, 32, 64, 128]
MEASURED = {"latency": 4.65e-4, "task_seconds": 6.7e-6, "start_seconds": 8.4e-3, "dispatch_seconds": 4.8e-4}
"""The executor's costs, from `daskmap calibrate` on two CPU workers. The GPUs and their links are nominal."""


def bound_seconds(nodes):
    """Return the longer of the flops and the least bytes between nodes, since the two may overlap."""
    rates = Rates()
    received = 8 * least_words_received((SIZE,) * 3, nodes) / nodes
    return max(2 * SIZE**3 / (8 * nodes * rates.flop_rate), received / rates.inter_node_bandwidth)


def main():
    def plans(spread, **figures):
        machines = [dm.Machine(nodes, 8, **MEASURED | figures) for nodes in NODES]
        return [dm.plan(*chain(*[SIZE] * 3), machine=machine, spread=spread) for machine in machines]

    spread = plans(True)
    curves = {
        "daskmap": ([plan.seconds for plan in plans(False)], "C0-o"),
        "daskmap on every GPU": ([plan.seconds for plan in spread], "C0:"),
        "daskmap without overlap": ([plan.seconds for plan in plans(False, **NO_OVERLAP)], "C2-^"),
        "daskmap, free messages and launch": ([plan.seconds for plan in plans(False, **FREE)], "C0--"),
        "2D SUMMA on every GPU": (list(map(summa_seconds, spread)), "C1-s"),
        "flops, or the bound on bytes": (list(map(bound_seconds, NODES)), "k-"),
    }
    gpus = [8 * nodes for nodes in NODES]

    print_row("predicted seconds", *gpus, heading=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "daskmap"}
    figure, axes = plt.subplots(figsize=(7.5, 4.8), layout="constrained")
    for label, (seconds, style) in curves.items():
        print_row(label, *seconds)
        axes.loglog(gpus, seconds, style, label=label, markersize=4, linewidth=1.3)
    axes.set_xticks(gpus, map(str, gpus))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(
        xlabel="GPUs, 8 a node",
        ylabel="predicted seconds",
        title=f"Prediction, not measurement: one {SIZE:,}² float64 product",
    )
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(Path(__file__).parents[1] / "docs" / "scaling.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
