"""Chooses which steps follow the tiles of their operands, and which device computes each of their boxes.

Each box starts on the device that holds its part of a large operand. Boxes then move where that evens out the work,
or spares a slow link, by more than the transfer costs.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.following import BoxCosts, FollowingCost, step_alone
from daskmap.mapping.cost.traffic import bytes_by_device
from daskmap.mapping.progress import track
from daskmap.mapping.request import Request
from daskmap.program.access import Access
from daskmap.program.box import Box
from daskmap.program.layout import Layout
from daskmap.program.lifetimes import last_uses
from daskmap.program.program import Program, Variable
from daskmap.program.values import Origin
from daskmap.topology import Device, Topology
from daskmap.transforms.following import FollowingStep, can_follow, result_layout

_MAX_BOXES = 20_000
_SEARCHED_BOXES = 3000
"""For each unit of effort, the search for one list of boxes may cost so many boxes in all."""
_LEAST_SEARCHED_WORK = 0.02
"""A step with less than this fraction of the program's flops gets no search."""
_FEW_BOXES_EACH = 4
"""With fewer boxes for each device, halving them may even out the work."""
_HALVINGS = 2
_LEAST_GAIN_BY_CUTS = 0.04
"""More boxes must gain this fraction of the time. A loop would otherwise cut its tiles finer at each trip."""
_BUSY_WEIGHT = 0.01
"""Where the slowest device's time is the same, the search prefers less work and traffic in all."""

_Steps = tuple[FollowingStep, ...]
_Cuts = tuple[tuple[int, ...], ...]


class _Score(NamedTuple):
    """A list of boxes is better if it overflows less, and then if it is faster."""

    overflow: float
    seconds: float


def following_trials(program: Program, request: Request, grid_seconds: Sequence[float] | None) -> Iterator[_Steps]:
    """Yield the sets of following steps that are worth mapping, given each step's time under a grid if one fits.

    In the first set, the steps that read irregular inputs follow, and so do those that read their results. In the
    second, only the former do.
    """
    if not may_follow(program, request):
        return
    seconds = grid_seconds or [math.inf] * len(program.steps)
    tried: set[_Steps] = {()}
    for follows_results in (True, False):
        trial = _choose(program, request, seconds, follows_results)
        if trial not in tried:
            tried.add(trial)
            yield trial


def may_follow(program: Program, request: Request) -> bool:
    """Return whether the program has tiles to follow, and the options allow that."""
    return request.strategy == "two-level" and not request.spread and any(map(_is_irregular, program.tensors))


def _is_irregular(variable: Variable) -> bool:
    """Return whether the tensor is resident in tiles that no grid need match, such as the chunks of a dask.array."""
    layout = variable.layout
    if not layout or layout.holders in ((), ((0,),)):
        return False
    return layout.order is None or len(set(layout.holders)) < len(layout.holders)


def _choose(program: Program, request: Request, grid_seconds: Sequence[float], follows_results: bool) -> _Steps:
    """Go through the steps, and have each follow tiles if that beats its grid.

    It follows those of resident inputs, and with `follows_results` also those that earlier steps have left.
    """
    topology = request.topology
    pinned = {program.layout_steps[tensor][0] for tensor, _ in request.pins}
    least_flops = _LEAST_SEARCHED_WORK * program.flops
    variables = list(program.tensors)
    free_bytes = request.memory - sum(bytes_by_device(variable, topology) for variable in variables)
    finished = last_uses([step.tensors for step in program.steps], kept=program.results)
    chosen = []
    for number, step in enumerate(track("sharing out the chunks of each step", program.steps)):
        leaders = _leaders([variables[tensor] for tensor in step.inputs], follows_results)
        leaders = tuple(read for read in leaders if _covers_its_tensor(step.op.reads[read]))
        if leaders and number not in pinned and can_follow(program, number):
            alone = step_alone(step, variables)
            effort = request.effort if step.op.total_flops >= least_flops else 0.0
            found = _best_boxes(alone, leaders, topology, tuple(np.ravel(free_bytes).tolist()), effort)
            is_faster = found and found.score.seconds < grid_seconds[number] + _moving_seconds(alone, topology)
            if found and is_faster and not found.score.overflow:
                chosen.append(FollowingStep(number, found.boxes))
                for tensor, write in zip(step.outputs, step.op.writes, strict=True):
                    layout = result_layout(step.op, found.boxes, write.axes)
                    variables[tensor] = replace(variables[tensor], layout=layout)
                    free_bytes = free_bytes - bytes_by_device(variables[tensor], topology)
        for tensor in finished[number]:
            if variables[tensor].origin is Origin.COMPUTED:
                free_bytes = free_bytes + bytes_by_device(variables[tensor], topology)
    return tuple(chosen)


def _moving_seconds(alone: Program, topology: Topology) -> float:
    """Return about what a grid would have to pay for a step's operands, beyond what its own plan did.

    That plan found an earlier step's result in a grid, and may have reused the inputs that an earlier step gathered.
    """
    rates = topology.rates
    nbytes = sum(variable.nbytes for variable in alone.tensors if variable.layout)
    bandwidth = min(rates.intra_node_bandwidth, rates.inter_node_bandwidth, rates.memory_bandwidth)
    return nbytes / topology.devices / bandwidth


class _Found(NamedTuple):
    boxes: Layout
    score: _Score


@lru_cache(maxsize=256)
def _best_boxes(
    alone: Program, leaders: tuple[int, ...], topology: Topology, free_bytes: tuple[float, ...], effort: float
) -> _Found | None:
    """Return the fastest list of boxes that is found for a program's one step, or that comes nearest to fitting."""

    def score(cost: FollowingCost) -> _Score:
        by_device = zip(cost.buffer_bytes, cost.result_bytes, free_bytes, strict=True)
        overflow = max(0, *(buffers + results - free for buffers, results, free in by_device))
        return _Score(overflow, cost.seconds + _BUSY_WEIGHT * cost.busy_seconds / topology.devices)

    best = None
    for cuts in _list_cuts(alone, leaders[0], topology):
        boxes = Layout(cuts, holders=()).tiles()
        costs = BoxCosts(alone, boxes, topology)
        owners = [_owners(alone, read, boxes) for read in leaders]
        start = min([*owners, _even_out(owners[0], costs.box_seconds, topology)], key=lambda x: score(costs.cost(x)))
        trials = int(effort * _SEARCHED_BOXES / (len(boxes) + topology.devices))
        devices = _descend(start, costs, score, trials if trials >= len(boxes) else 0, topology)
        found = _Found(Layout(cuts, tuple((device,) for device in devices)), score(costs.cost(devices)))
        if not best or found.score < best.score._replace(seconds=best.score.seconds * (1 - _LEAST_GAIN_BY_CUTS)):
            best = found
    return best


def _descend(
    start: list[Device], costs: BoxCosts, score: Callable[[FollowingCost], _Score], trials: int, topology: Topology
) -> list[Device]:
    """Keep each change of one or two boxes that lowers the score, until none does or so many have been tried."""
    best = start
    best_score = score(costs.cost(start))
    longest_first = sorted(range(len(start)), key=lambda box: -costs.box_seconds[box])
    has_improved = True
    while has_improved and trials:
        has_improved = False
        for changes in itertools.islice(_changes(best, longest_first, topology), trials):
            trials -= 1
            trial = [changes.get(box, device) for box, device in enumerate(best)]
            if (trial_score := score(costs.cost(trial))) < best_score:
                best[:] = trial
                best_score = trial_score
                has_improved = True
    return best


def _changes(devices: Sequence[Device], boxes: Sequence[int], topology: Topology) -> Iterator[dict[int, Device]]:
    """Yield new devices for one box, and then for two that change places. `devices` may change meanwhile."""
    for box, device in itertools.product(boxes, range(topology.devices)):
        if device != devices[box]:
            yield {box: device}
    for first, second in itertools.combinations(boxes, 2):
        if devices[first] != devices[second]:
            yield {first: devices[second], second: devices[first]}


def _leaders(operands: Sequence[Variable], follows_results: bool) -> tuple[int, ...]:
    """Return the reads whose tiles a step might follow, the largest first. No other operand is over twice as large."""
    largest_bytes = max((variable.nbytes for variable in operands), default=0)

    def may_lead(variable: Variable) -> bool:
        if not variable.layout or 2 * variable.nbytes < largest_bytes:
            return False
        return _is_irregular(variable) if variable.origin is Origin.RESIDENT else follows_results

    reads = [read for read, variable in enumerate(operands) if may_lead(variable)]
    return tuple(sorted(reads, key=lambda read: -operands[read].nbytes))


def _covers_its_tensor(access: Access) -> bool:
    return all(span.cuts_for(()) is not None for span in access.spans)


def _list_cuts(alone: Program, leader: int, topology: Topology) -> list[_Cuts]:
    """Return ways to cut a step: as the leader is cut, as the other operands are too, and each of those in halves."""
    (step,) = alone.steps
    op = step.op

    def cuts_of(read: int) -> dict[int, tuple[int, ...]]:
        layout = alone.tensors[step.inputs[read]].layout
        along = zip(op.reads[read].spans, layout.cuts if layout else (), strict=False)
        found = ((index, span.cuts_for(cuts)) for span, cuts in along for index in span.indices)
        return {index: cuts for index, cuts in found if cuts and op.most_parts(index) > 1}

    whole = {index: (0, extent) for index, extent in enumerate(op.extents)}
    of_leader = cuts_of(leader)
    of_others = {index: cuts for read in range(len(step.inputs)) for index, cuts in cuts_of(read).items()}
    choices = [whole | of_leader, whole | of_others | of_leader]
    if of_leader:
        outermost = next(iter(of_leader))  # Halves of a tile along this are contiguous.
        for each in list(choices):
            for _ in range(_HALVINGS):
                if _count_boxes(each.values()) <= _FEW_BOXES_EACH * topology.devices:
                    each = each | {outermost: _halve(each[outermost])}
                    choices.append(each)
    distinct = dict.fromkeys(tuple(each.values()) for each in choices)
    return [cuts for cuts in distinct if _count_boxes(cuts) <= _MAX_BOXES]


def _count_boxes(cuts: Iterable[tuple[int, ...]]) -> int:
    return math.prod(len(points) - 1 for points in cuts)


def _halve(points: tuple[int, ...]) -> tuple[int, ...]:
    """Add a cut in the middle of each part that is over half as long as the longest."""
    parts = list(itertools.pairwise(points))
    longest = max(stop - start for start, stop in parts)
    middles = ((start + stop) // 2 for start, stop in parts if 2 * (stop - start) > longest)
    return tuple(sorted({*points, *middles}))


def _owners(alone: Program, read: int, boxes: Sequence[Box]) -> list[Device]:
    """Return, for each box, a device that holds the first element that this read needs."""
    layout = alone.tensors[alone.steps[0].inputs[read]].layout
    access = alone.steps[0].op.reads[read]
    assert layout
    first_tiles = (next(layout.pieces(access.box_read(box)))[0] for box in boxes)
    return [layout.holders[tile][0] for tile in first_tiles]


def _even_out(owners: Sequence[Device], box_seconds: Sequence[float], topology: Topology) -> list[Device]:
    """Return the owners, with boxes moved from the devices that have over the mean to those that have least.

    A box stays in its node if a device there has room for it.
    """
    devices = list(owners)
    loads = np.bincount(owners, box_seconds, minlength=topology.devices)
    mean_seconds = loads.mean()
    for box in np.argsort(box_seconds, kind="stable")[::-1].tolist():
        owner = owners[box]
        seconds = box_seconds[box]
        if loads[owner] - seconds / 2 <= mean_seconds:
            continue
        in_node = np.flatnonzero(topology.node_array == topology.node_of[owner])
        target = int(in_node[loads[in_node].argmin()])
        if loads[target] + seconds / 2 > mean_seconds:
            target = int(loads.argmin())
        if loads[target] + seconds < loads[owner]:
            devices[box] = target
            loads[owner] -= seconds
            loads[target] += seconds
    return devices
