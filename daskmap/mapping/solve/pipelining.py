"""Has the steps of a chosen plan overlap their transfers with their kernels, in more rounds where that pays.

The search prices every step without overlap. This pass first changes only rounds, which moves no layout, so each step
can choose alone. If much is then left to hide, the local search makes moves with overlap in its tables: a grid that
gathers may now beat one that merges, and more devices may now repay their transfers.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from daskmap.errors import LIMITS
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.overlap import ROUND_PENALTY
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping
from daskmap.mapping.solve.local_search import LocalSearch
from daskmap.mapping.solve.search import Solution
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.mapping.space.rounds import can_add_rounds, loopable_indices, with_other_rounds
from daskmap.program.program import Program
from daskmap.topology import Topology

_LEAST_GAIN = 0.002
"""A step is left alone unless it gains this fraction of the plan's time."""
_LEAST_GAIN_BY_MOVES = 0.005


def can_overlap(topology: Topology) -> bool:
    """Return whether some link or storage is slower than a copy, so that a device could work while it waits."""
    rates = topology.rates
    slowest_bandwidth = min(rates.intra_node_bandwidth, rates.inter_node_bandwidth, rates.storage_bandwidth)
    return slowest_bandwidth < rates.copy_bandwidth


def add_overlap(
    model: CostModel, schedule: Schedule, pinned: Container[int], local_search: LocalSearch | None = None
) -> Schedule:
    """Return the Schedule with overlap in each step that gains by it and has room.

    `pinned` steps stay as they are. Without a `local_search`, so do all grids.
    """
    if not can_overlap(model.topology):
        return schedule
    free_steps = [step for step in range(len(schedule.costs)) if step not in pinned]
    best = _add_rounds(model, schedule, free_steps)
    if not local_search:
        return best

    start = Solution((), best.mappings, best.costs, best.seconds, best.decided_by)
    found = local_search.improve_with_overlap(start, hideable_seconds=sum(map(_could_hide, schedule.costs)))
    changed = [step for step in free_steps if found.mappings[step] != best.mappings[step]]
    moved = _add_rounds(model, replace(best, mappings=found.mappings, costs=found.costs), changed)
    is_within_limits = moved.host_bytes <= _host_memory(moved) and moved.kernel_count <= LIMITS["kernels in one run"]
    if is_within_limits and moved.seconds < best.seconds * (1 - _LEAST_GAIN_BY_MOVES):
        return replace(moved, decided_by=found.decided_by)
    return best


def _change(model: CostModel, schedule: Schedule, mappings: dict[int, StepMapping]) -> Schedule:
    """Return the Schedule with these mappings for some of its steps, which then overlap."""
    all_mappings = tuple(mappings.get(step, mapping) for step, mapping in enumerate(schedule.mappings))
    overlapped = schedule.overlapped_steps | mappings.keys()
    return replace(schedule, mappings=all_mappings, costs=model.evaluate(all_mappings, overlapped))


def _host_memory(schedule: Schedule) -> float:
    return schedule.topology.host.memory if schedule.topology.host else math.inf


def _total(tables: Iterable[Floats | float], grids: Grids) -> Floats:
    """Return the sum of tables in which only the step of these grids has several mappings."""
    return sum(map(np.ravel, tables), np.zeros(len(grids)))


def _add_rounds(model: CostModel, schedule: Schedule, steps: Iterable[int]) -> Schedule:
    """Give each of these steps the rounds in which it is fastest with overlap."""
    least_gain_seconds = _LEAST_GAIN * schedule.seconds
    promising = [step for step in steps if _could_hide(schedule.costs[step]) > least_gain_seconds]
    if not promising:
        return schedule
    grids = model.grids_of(schedule.mappings)
    spare_kernels = max(LIMITS["kernels in one run"] - schedule.kernel_count, 0) // len(promising)
    changed = {}
    for step in promising:
        candidates = _list_rounds(model.program, schedule.mappings, step, grids[step], spare_kernels)
        seconds = _overlapped_seconds(model, schedule, step, [*grids[:step], candidates])
        doublings = np.log2(candidates.kernel_count / candidates.kernel_count[0]).clip(0)
        scores = seconds * (1 + ROUND_PENALTY * doublings)
        if scores.min() < schedule.costs[step].seconds - least_gain_seconds:
            changed[step] = candidates.mapping(int(scores.argmin()))
    return _change(model, schedule, changed) if changed else schedule


def _could_hide(cost: StepCost) -> float:
    """Return an upper bound on the seconds that overlap could hide in a step."""
    moves_data = cost.inter_node_bytes or cost.intra_node_bytes or cost.storage_bytes
    return min(cost.compute_seconds, cost.transfer_seconds) if moves_data else 0.0


def _list_rounds(
    program: Program, mappings: Sequence[StepMapping], step: int, chosen: Grids, spare_kernels: int
) -> Grids:
    """Return the step's chosen mapping, and then the same with other rounds."""
    op = chosen.op
    # The rounds of time set the depth of halos. Tiles that a later step reuses must be gathered whole.
    fixed = {op.time}
    for use, source in program.reuse_sources.items():
        if source.step == step and mappings[use.step].reuses[use.read]:
            fixed.update(op.reads[source.read].indices)
    loopable = [index for index in loopable_indices(program, program.steps[step]) if index not in fixed]

    candidates = with_other_rounds(chosen, loopable)
    is_within_limit = candidates.kernel_count <= chosen.kernel_count[0] + spare_kernels
    return candidates.take(can_add_rounds(candidates, chosen) & is_within_limit)


def _overlapped_seconds(model: CostModel, schedule: Schedule, step: int, grids: Sequence[Grids]) -> Floats:
    """Return the seconds of each of the step's candidates with overlap, or infinity if it cannot overlap.

    The first candidate is the Schedule's own mapping.
    """
    candidates = grids[step]
    terms = model.cost_terms(step, grids, exact=True)
    overlap = model.overlap(step, candidates, terms)
    seconds = _total((term.table.seconds for term in terms), candidates)
    held = [term.table for term in terms if step in term.during]
    device_bytes = _total((table.memory for table in held), candidates)
    host_bytes = _total((table.host_bytes for table in held), candidates)

    cost = schedule.costs[step]
    peak_bytes = cost.peak_bytes - cost.overlap_bytes + (device_bytes - device_bytes[0]) + overlap.device_bytes
    peak_host_bytes = cost.host_bytes + (host_bytes - host_bytes[0]) + overlap.host_bytes
    has_room = (peak_bytes <= schedule.memory) & (peak_host_bytes <= _host_memory(schedule))
    return np.where(has_room & (overlap.hidden_seconds > 0), seconds - overlap.hidden_seconds, np.inf)
