"""Shortlists the algorithms of an operation by the memory and the devices that they need, without mapping any."""

from collections.abc import Sequence

from daskmap.mapping.request import Request
from daskmap.program.builder import PathChoices
from daskmap.program.values import Algorithm, AlgorithmAlternatives, Alternatives

TASK_FRACTIONS = (1 / 3, 1 / 12, 1 / 64)
"""The share of the budget that an algorithm's smallest task may take. A later one is for when no plan has fitted."""
_MAX_CANDIDATES = 5
_LONG_TASK_DISPATCHES = 10
"""A task is long if a pass over its memory takes as long as giving so many devices their tasks."""


def first_algorithms(alternatives: Sequence[Alternatives], request: Request, task_fraction: float) -> PathChoices:
    """Return the first algorithm of each operation whose tasks can be this small, unless that is its default."""
    chosen: PathChoices = {}
    for value in alternatives:
        if isinstance(value, AlgorithmAlternatives):
            algorithms = value.choice.algorithms
            if number := _first_within(algorithms, task_fraction * request.memory, request):
                chosen[value] = number
    return chosen


def rival_algorithms(algorithms: Sequence[Algorithm], start: int, request: Request) -> list[int]:
    """Return the algorithms that might be faster than the one to `start` from.

    Those before it have fewer steps, and may just fit. Those after it may keep more devices busy.
    """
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


def _allowed(algorithms: Sequence[Algorithm], request: Request) -> range:
    """Return the algorithms that may be taken. `spread` passes over the first ones, if only later ones can spread."""
    must_spread = request.spread and request.topology.devices > 1
    spreading = (number for number, algorithm in enumerate(algorithms) if algorithm.most_devices > 1)
    return range(next(spreading, 0) if must_spread else 0, len(algorithms))
