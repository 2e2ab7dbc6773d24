"""2D SUMMA (van de Geijn and Watts, 1997) as a baseline for one product on nodes of 8 devices."""

import itertools
from dataclasses import replace

from daskmap.mapping.cost.model import CostModel


def summa_seconds(plan):
    """In the same model: the fastest 2D grid on every GPU, with its best panels along k, which may overlap."""
    schedule = plan._summary.schedule
    model, nodes = CostModel(plan._compiled.program, schedule.topology, False), len(schedule.topology.node_sizes)
    node_grids = [(n, nodes // n, 1) for n in range(1, nodes + 1) if nodes % n == 0]
    device_grids = [(d, 8 // d, 1) for d in (1, 2, 4, 8)]
    mappings = (
        replace(schedule.mappings[0], nodes=outer, devices=inner, rounds=(1, 1, 2**panels), even=even)
        for outer, inner, panels, even in itertools.product(node_grids, device_grids, range(8), (False, True))
    )
    costs = (model.evaluate([mapping], overlapped)[0] for mapping in mappings for overlapped in ((), (0,)))
    return min((cost.seconds for cost in costs if cost.peak_bytes <= schedule.memory), default=float("nan"))
