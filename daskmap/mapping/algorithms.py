"""Shortlists the algorithms of an operation by the memory, devices and time that they need, without mapping any."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from daskmap.mapping.estimates import Estimate, estimate, planning_seconds
from daskmap.mapping.request import Request
from daskmap.program.builder import Builder, PathChoices
from daskmap.program.values import Algorithm, AlgorithmAlternatives, Alternatives, Source
from daskmap.transforms.fusion import fuse

TASK_FRACTIONS = (1 / 3, 1 / 12, 1 / 64)
"""The share of the budget that an algorithm's smallest task may take. A later one is for when no plan has fitted."""
_MAX_CANDIDATES = 5
_MANY_STEPS = 50
"""Forms of more steps take long to build, so they are rated only as long as each improves on the one before."""
_LEAST_FURTHER_STEPS = 4
_LEAST_TALLNESS = 4
"""A factor is long if it is so many times the size of the square one."""
_NEARLY_AS_LEAN = 1.05
_LONG_TASK_DISPATCHES = 10
"""A task is long if a pass over its memory takes as long as giving so many devices their tasks."""


def first_algorithms(alternatives: Sequence[Alternatives], request: Request, task_fraction: float) -> PathChoices:
    """Return the first algorithm of each operation whose tasks can be this small, unless that is its default."""
    alike: defaultdict[Hashable, list[AlgorithmAlternatives]] = defaultdict(list)
    for value in alternatives:
        if isinstance(value, AlgorithmAlternatives):
            alike[value.key].append(value)
    chosen: PathChoices = {}
    for values in alike.values():
        choice = values[0].choice
        if choice.is_estimated:
            number = _fastest_within(values, request, task_fraction)
        else:
            number = _first_within(choice.algorithms, task_fraction * request.memory, request)
        if number:
            chosen |= dict.fromkeys(values, number)
    return chosen


def rival_algorithms(algorithms: Sequence[Algorithm], start: int, request: Request) -> list[int]:
    """Return the algorithms that might be faster than the one to `start` from.

    Those before it have fewer steps, and may just fit. Those after it may keep more devices busy.
    """
    if algorithms[0].is_estimated:
        return []
    stop = start + 1
    while stop < len(algorithms):
        leaves_devices_idle = algorithms[stop - 1].most_devices < request.topology.devices
        if not (leaves_devices_idle or algorithms[stop].is_rival):
            break
        stop += 1
    others = (number for number in _allowed(algorithms, request) if number < stop and number != start)
    fitting = [number for number in others if algorithms[number].least_bytes <= request.memory]
    if len(fitting) > _MAX_CANDIDATES:
        # Of a long series of ever smaller blocks, the last are those that suit the number of devices.
        del fitting[1 : 1 - _MAX_CANDIDATES]
    return fitting


def _first_within(algorithms: Sequence[Algorithm], task_bytes: float, request: Request) -> int:
    """Return the first algorithm whose tasks can be this small, or else the one whose tasks are smallest.

    One whose long tasks leave many devices idle comes last, since a long program gets no trials to find a better.
    """
    topology = request.topology
    long_task_bytes = _LONG_TASK_DISPATCHES * topology.rates.dispatch_seconds * topology.rates.memory_bandwidth

    def drawbacks(number: int) -> tuple[float, bool]:
        algorithm = algorithms[number]
        wastes_devices = algorithm.least_bytes > long_task_bytes and 2 * algorithm.most_devices <= topology.devices
        return max(algorithm.least_bytes, task_bytes), wastes_devices

    return min(_allowed(algorithms, request), key=drawbacks)


def _fastest_within(wanted: Sequence[AlgorithmAlternatives], request: Request, task_fraction: float) -> int:
    """Return the algorithm that is estimated to be the fastest for these results, of those that fit or are leanest.

    An estimate counts the intermediates too, so at the first fraction it may take all of the budget.
    """
    limit = request.memory * task_fraction / TASK_FRACTIONS[0]
    estimates: dict[int, Estimate] = {}
    for number, latest in _estimates(wanted, request, task_fraction):
        is_promising = _is_promising(latest, list(estimates.values()), limit, request)
        estimates[number] = latest
        if not is_promising:
            break
    limit = max(limit, _NEARLY_AS_LEAN * min(each.least_bytes for each in estimates.values()))

    def drawbacks(number: int) -> tuple[bool, bool, float]:
        estimated = estimates[number]
        return estimated.least_bytes > limit, estimated.bytes_without_storage > limit, estimated.seconds

    return min(estimates, key=drawbacks)


def _estimates(
    wanted: Sequence[AlgorithmAlternatives], request: Request, task_fraction: float
) -> Iterator[tuple[int, Estimate]]:
    """Yield the number and the estimate of each algorithm that may be taken, for operands that are symbols."""
    symbols = [Source(view.value.shape, view.dtype, None) for view in wanted[0].operands]
    on_symbols = [value.on(symbols) for value in wanted]
    choice = on_symbols[0].choice
    # The factors of two runs should go together, so all count, wanted or not. Only the long ones of a tall matrix do
    # not, whose algorithms agree on their signs.
    sizes = [value.nbytes for value in choice.results(0)]
    square_bytes = min((value.nbytes for value in choice.results(0) if len(value.shape) > 1), default=math.inf)
    short = [position for position, nbytes in enumerate(sizes) if nbytes < _LEAST_TALLNESS * square_bytes]
    for number in _allowed(choice.algorithms, request):
        results = [choice.results(number)[position] for position in short]
        results += [value.path(number) for value in on_symbols if value.position not in short]
        traced = Builder({}, {}).build(results, fuse)
        if inner_paths := first_algorithms(traced.alternatives, request, task_fraction):
            traced = Builder({}, inner_paths).build(results, fuse)
        estimated = estimate(traced.program, request.topology, request.may_spill)
        # Later algorithms have more steps, but not than those within this one.
        yield number, estimated._replace(steps=0) if inner_paths else estimated


def _is_promising(latest: Estimate, earlier: Sequence[Estimate], limit: float, request: Request) -> bool:
    """Return whether an algorithm of still more steps than the latest could be the best."""
    fitting = [each.seconds for each in (*earlier, latest) if each.bytes_without_storage <= limit]
    if fitting and planning_seconds(latest.steps + _LEAST_FURTHER_STEPS, request.topology) > min(fitting):
        return False
    if latest.steps <= _MANY_STEPS or not earlier:
        return True
    if fitting:
        return latest.seconds <= min(fitting)
    return latest.least_bytes * _NEARLY_AS_LEAN < earlier[-1].least_bytes or earlier[-1].steps <= _MANY_STEPS


def _allowed(algorithms: Sequence[Algorithm], request: Request) -> range:
    """Return the algorithms that may be taken. `spread` passes over the first ones, if only later ones can spread."""
    must_spread = request.spread and request.topology.devices > 1
    spreading = (number for number, algorithm in enumerate(algorithms) if algorithm.most_devices > 1)
    return range(next(spreading, 0) if must_spread else 0, len(algorithms))
