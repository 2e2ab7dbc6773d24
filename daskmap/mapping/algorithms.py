"""Shortlists the algorithms of an operation by the memory, devices and time that they need, without mapping any."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from daskmap.mapping.estimates import estimate, planning_seconds
from daskmap.mapping.request import Request
from daskmap.program.builder import Builder, PathChoices
from daskmap.program.values import Algorithm, AlgorithmAlternatives, Alternatives, Choice, Source
from daskmap.transforms.fusion import fuse

TASK_FRACTIONS = (1 / 3, 1 / 12, 1 / 64)
"""The share of the budget that an algorithm's smallest task may take. A later one is for when no plan has fitted."""
_MAX_CANDIDATES = 5
_MANY_STEPS = 50
_LEAST_FURTHER_STEPS = 4
_HUGE_RESULT = 4
"""A result is huge if it is so many times the size of the operands, as the full U of a tall matrix is."""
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
            number = _fastest_within(choice, {value.position for value in values}, request, task_fraction)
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


class _Drawbacks(NamedTuple):
    """What speaks against an algorithm, with the gravest first."""

    excess_bytes: float
    must_stream_results: bool
    seconds: float


def _fastest_within(choice: Choice, wanted: Collection[int], request: Request, task_fraction: float) -> int:
    """Return the algorithm that is estimated to be the fastest of those that fit, or else the leanest.

    An estimate counts the intermediates too, so at the first fraction it may take all of the budget.
    """
    limit = request.memory * task_fraction / TASK_FRACTIONS[0]
    on_symbols = choice.on([Source(view.value.shape, view.dtype, None) for view in choice.operands])
    positions = _positions_that_count(choice, wanted)
    rated: dict[int, _Drawbacks] = {}
    for number in _allowed(choice.algorithms, request):
        results = [on_symbols.results(number)[position] for position in positions]
        traced = Builder({}, {}).build(results, fuse)
        if inner_paths := first_algorithms(traced.alternatives, request, task_fraction):
            traced = Builder({}, inner_paths).build(results, fuse)
        seconds, least_bytes, bytes_with_results = estimate(traced.program, request.topology)
        rated[number] = _Drawbacks(max(least_bytes - limit, 0), bytes_with_results > limit, seconds)
        # Later algorithms have more steps, unless this one has algorithms within it.
        if not inner_paths and _is_search_over(min(rated.values()), rated[number], len(traced.program.steps), request):
            break
    return min(rated, key=rated.__getitem__)


def _positions_that_count(choice: Choice, wanted: Collection[int]) -> list[int]:
    """Return all results but those that are huge and not wanted. So runs for different factors choose alike."""
    operand_bytes = sum(view.value.nbytes for view in choice.operands)
    sizes = enumerate(value.nbytes for value in choice.results(0))
    return [position for position, nbytes in sizes if position in wanted or nbytes <= _HUGE_RESULT * operand_bytes]


def _is_search_over(best: _Drawbacks, latest: _Drawbacks, steps: int, request: Request) -> bool:
    """Return whether an algorithm of more steps than the latest has little chance against the best."""
    if best.excess_bytes or best.must_stream_results:
        return False
    is_past_the_best = steps > _MANY_STEPS and latest > best
    return is_past_the_best or planning_seconds(steps + _LEAST_FURTHER_STEPS, request.topology) > best.seconds


def _allowed(algorithms: Sequence[Algorithm], request: Request) -> range:
    """Return the algorithms that may be taken. `spread` passes over the first ones, if only later ones can spread."""
    must_spread = request.spread and request.topology.devices > 1
    spreading = (number for number, algorithm in enumerate(algorithms) if algorithm.most_devices > 1)
    return range(next(spreading, 0) if must_spread else 0, len(algorithms))
