"""Has the steps of a chosen plan overlap their transfers with their kernels, in more rounds where that pays.

The search prices every step without overlap. This pass first changes only rounds, which moves no layout, so each step
can choose alone. Then it tries a few other grids for the longest steps: one that gathers may now beat one that merges,
and more devices may now repay their transfers. It keeps only what makes the plan faster.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from daskmap.errors import LIMITS
from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.cost.overlap import most_hidden_seconds
from daskmap.mapping.schedule import Schedule, StepCost, StepMapping, fits
from daskmap.mapping.solve.ranking import Space, cheapest_first
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.mapping.space.rounds import loopable_indices, with_other_rounds
from daskmap.program.op import Role
from daskmap.program.program import Program

_LEAST_GAIN = 0.002
"""A step is left alone unless it gains this fraction of the plan's time."""
_ROUND_PENALTY = 0.02
"""Each doubling of a step's rounds must gain this fraction of its time, for the costs that the model does not see."""
_MAX_KERNELS = 4096
"""Rounds are not added past this many kernels in a step, or twice what it had. The client has to lower each of them."""
_LONG_STEP = 0.1
"""Other grids are tried for a step that takes this fraction of the plan's time."""
_REGRID_GAIN = 0.02
"""Another grid must gain this fraction of the plan's time."""
_COSTED_GRIDS = 12
"""So many of a step's best grids of each kind are costed."""
_TRIED_GRIDS = 3
"""So many of those are then given rounds."""


def add_overlap(model: CostModel, schedule: Schedule, pinned: Container[int], spaces: Sequence[Space]) -> Schedule:
    """Return the Schedule with overlap in each step that gains by it and has room.

    `pinned` steps stay as they are. Other grids come from `spaces`, which has a Space for each step or is empty.
    """
    rates = model.topology.rates
    slowest_bandwidth = min(rates.intra_node_bandwidth, rates.inter_node_bandwidth, rates.storage_bandwidth)
    if slowest_bandwidth >= rates.copy_bandwidth:
        return schedule
    best = _add_rounds(model, schedule, (step for step in range(len(schedule.costs)) if step not in pinned))
    for step, space in enumerate(spaces):
        if step not in pinned and best.costs[step].seconds > _LONG_STEP * best.seconds:
            best = _try_other_grids(model, best, step, space)
    return best


def _change(model: CostModel, schedule: Schedule, mappings: dict[int, StepMapping], overlap: bool) -> Schedule:
    """Return the Schedule with these mappings for some of its steps, which then all overlap or all do not."""
    all_mappings = tuple(mappings.get(step, mapping) for step, mapping in enumerate(schedule.mappings))
    overlapped = schedule.overlapped_steps | mappings.keys() if overlap else schedule.overlapped_steps - mappings.keys()
    return replace(schedule, mappings=all_mappings, costs=model.evaluate(all_mappings, overlapped))


def _host_memory(schedule: Schedule) -> float:
    return schedule.topology.host.memory if schedule.topology.host else math.inf


def _total(tables: Iterable[Floats | float], grids: Grids) -> Floats:
    """Return the sum of tables in which only the step of these grids has several mappings."""
    return sum(map(np.ravel, tables), np.zeros(len(grids)))


# Rounds


def _add_rounds(model: CostModel, schedule: Schedule, steps: Iterable[int]) -> Schedule:
    """Give each of these steps, which do not overlap yet, the rounds in which it is fastest with overlap."""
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
        scores = seconds * (1 + _ROUND_PENALTY * doublings)
        if scores.min() < schedule.costs[step].seconds - least_gain_seconds:
            changed[step] = candidates.mapping(int(scores.argmin()))
    return _change(model, schedule, changed, overlap=True) if changed else schedule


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
    kernels = int(chosen.kernel_count[0])
    most_kernels = min(max(_MAX_KERNELS, 2 * kernels), kernels + spare_kernels)
    return candidates.take(candidates.kernel_count <= most_kernels)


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
    peak_bytes = cost.peak_bytes + (device_bytes - device_bytes[0]) + overlap.device_bytes
    peak_host_bytes = cost.host_bytes + (host_bytes - host_bytes[0]) + overlap.host_bytes
    has_room = (peak_bytes <= schedule.memory) & (peak_host_bytes <= _host_memory(schedule))
    return np.where(has_room & (overlap.hidden_seconds > 0), seconds - overlap.hidden_seconds, np.inf)


# Grids


def _try_other_grids(model: CostModel, schedule: Schedule, step: int, space: Space) -> Schedule:
    """Return the Schedule with another grid for this step, if one is faster with overlap."""
    grids = model.grids_of(schedule.mappings)
    candidates = grids[step] = _list_grids(space)
    terms = model.cost_terms(step, grids, exact=True)
    own_seconds = _total((term.table.seconds for term in terms), candidates)
    own_seconds -= most_hidden_seconds([term.table for term in terms], candidates)
    hoped_seconds = own_seconds + _total((term.table.seconds for term in _later_terms(model, step, grids)), candidates)

    grids[step] = Grids.of(candidates.op, schedule.mappings[step])
    later_seconds = sum(term.table.seconds.item() for term in _later_terms(model, step, grids))
    least_gain_seconds = _REGRID_GAIN * schedule.seconds
    seconds_to_beat = schedule.costs[step].seconds + later_seconds - least_gain_seconds

    best = schedule
    for column in cheapest_first(hoped_seconds)[:_TRIED_GRIDS].tolist():
        if hoped_seconds[column] < seconds_to_beat:
            regridded = _change(model, schedule, {step: candidates.mapping(column)}, overlap=False)
            trial = _add_rounds(model, regridded, [step])
            is_faster = trial.seconds < min(best.seconds, schedule.seconds - least_gain_seconds)
            if is_faster and fits(trial.costs, trial.memory) and trial.host_bytes <= _host_memory(trial):
                best = trial
    return best


def _list_grids(space: Space) -> Grids:
    """Return a step's most promising candidates.

    Merges do not overlap, so these include the best that merge only within nodes, and the best that merge nothing.
    """
    grids = space.grids
    summed = [index.role is Role.REDUCED for index in grids.op.indices]
    by_seconds = cheapest_first(space.least_seconds)
    chosen = [by_seconds[:_COSTED_GRIDS]]
    for factors in (grids.nodes, grids.parts):
        is_unmerged = factors[summed].prod(axis=0) == 1
        chosen.append(by_seconds[is_unmerged[by_seconds]][:_COSTED_GRIDS])
    return grids.take(np.unique(np.concatenate(chosen)))


def _later_terms(model: CostModel, step: int, grids: Sequence[Grids]) -> list[CostTerm]:
    """Return the terms of later steps that depend on this step's mapping."""
    program = model.program
    readers = {use.step for tensor in program.steps[step].tensors for use in program.uses[tensor] if use.step > step}
    terms = (term for reader in sorted(readers) for term in model.cost_terms(reader, grids, exact=True))
    return [term for term in terms if step in term.scope]
