"""Has the steps of a chosen plan overlap their transfers with their kernels, in more rounds where that pays.

The search prices every step without overlap. This pass keeps its grids, and so every layout. It changes only rounds,
which leaves each step's choice independent of the others'.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from daskmap.errors import LIMITS
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.mapping.space.rounds import loopable_indices, with_more_rounds
from daskmap.program.program import Program

_LEAST_GAIN = 0.002
"""A step is left alone unless it gains this fraction of the plan's time."""
_ROUND_PENALTY = 0.02
"""Each doubling of a step's rounds must gain this fraction of its time, for the costs that the model does not see."""
_MAX_KERNELS = 4096
"""Rounds are not added past this many kernels in a step, or twice what it had. The client has to lower each of them."""


def add_overlap(model: CostModel, schedule: Schedule, pinned: Container[int]) -> Schedule:
    """Return the Schedule with overlap in each step that gains by it and has room. `pinned` steps stay as they are."""
    rates = model.topology.rates
    slowest_bandwidth = min(rates.intra_node_bandwidth, rates.inter_node_bandwidth, rates.storage_bandwidth)
    if slowest_bandwidth >= rates.copy_bandwidth:
        return schedule
    least_gain_seconds = _LEAST_GAIN * schedule.seconds
    promising = [
        step
        for step, cost in enumerate(schedule.costs)
        if step not in pinned and _most_hidden_seconds(cost) > least_gain_seconds
    ]
    if not promising:
        return schedule

    grids = model.grids_of(schedule.mappings)
    mappings = list(schedule.mappings)
    overlapped = set()
    spare_kernels = LIMITS["kernels in one run"] - schedule.kernel_count
    for step in promising:
        candidates = _list_candidates(model.program, schedule.mappings, step, grids[step], spare_kernels)
        seconds = _overlapped_seconds(model, schedule, step, [*grids[:step], candidates])
        kernels = candidates.kernel_count
        scores = seconds * (1 + _ROUND_PENALTY * np.log2(kernels / kernels[0]))
        best = int(scores.argmin())
        if scores[best] < schedule.costs[step].seconds - least_gain_seconds:
            mappings[step] = candidates.mapping(best)
            overlapped.add(step)
            spare_kernels -= int(kernels[best] - kernels[0])
    if not overlapped:
        return schedule
    return replace(schedule, mappings=tuple(mappings), costs=model.evaluate(mappings, overlapped))


def _most_hidden_seconds(cost: StepCost) -> float:
    moves_data = cost.inter_node_bytes or cost.intra_node_bytes or cost.storage_bytes
    return min(cost.compute_seconds, cost.transfer_seconds) if moves_data else 0.0


def _list_candidates(
    program: Program, mappings: Sequence[StepMapping], step: int, chosen: Grids, spare_kernels: int
) -> Grids:
    """Return the step's chosen mapping, and then the same with more rounds."""
    op = chosen.op
    # Tiles that a later step reuses must be gathered whole. The rounds of time set the depth of halos.
    fixed = {op.time}
    for use, source in program.reuse_sources.items():
        if source.step == step and mappings[use.step].reuses[use.read]:
            fixed.update(op.reads[source.read].indices)
    loopable = [index for index in loopable_indices(program, program.steps[step]) if index not in fixed]

    candidates = with_more_rounds(chosen, loopable)
    kernels = int(chosen.kernel_count[0])
    most_kernels = min(max(_MAX_KERNELS, 2 * kernels), kernels + max(spare_kernels, 0))
    return candidates.take(candidates.kernel_count <= most_kernels)


def _overlapped_seconds(model: CostModel, schedule: Schedule, step: int, grids: Sequence[Grids]) -> Floats:
    """Return the seconds of each of the step's candidates with overlap, or infinity if it cannot overlap.

    The first candidate is the Schedule's own mapping.
    """
    terms = model.cost_terms(step, grids, exact=True)
    overlap = model.overlap(step, grids[step], terms)
    zeros = np.zeros(len(grids[step]))
    seconds = sum((np.ravel(term.table.seconds) for term in terms), zeros)
    held = [term.table for term in terms if step in term.during]
    device_bytes = sum((np.ravel(table.memory) for table in held), zeros)
    host_bytes = sum((np.ravel(table.host_bytes) for table in held), zeros)

    cost = schedule.costs[step]
    host = schedule.topology.host
    peak_bytes = cost.peak_bytes + (device_bytes - device_bytes[0]) + overlap.device_bytes
    peak_host_bytes = cost.host_bytes + (host_bytes - host_bytes[0]) + overlap.host_bytes
    fits = (peak_bytes <= schedule.memory) & (peak_host_bytes <= (host.memory if host else math.inf))
    return np.where(fits & (overlap.hidden_seconds > 0), seconds - overlap.hidden_seconds, np.inf)
