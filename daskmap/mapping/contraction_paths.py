"""Chooses the order of each many-operand contraction, and each operation's algorithm, by its cost once mapped."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from daskmap.errors import LimitExceeded
from daskmap.mapping.algorithms import rival_algorithms
from daskmap.mapping.cost.launch import is_small
from daskmap.mapping.mapper import best_schedule
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.program.builder import PathChoices
from daskmap.program.program import Program
from daskmap.program.values import Alternatives, PathAlternatives

_TRIAL_STEPS = 150
"""For each unit of effort, the steps that may be mapped in trying other orders."""
_INDICES_PER_STEP = 4
"""A step with more indices than this counts as several."""
_MAX_COMBINATIONS = 125
_TRIAL_SECONDS = 0.005
"""About what a trial takes, over the square root of the number of devices. Trials must have as much to gain."""


def choose_paths(
    default: Program,
    alternatives: Sequence[Alternatives],
    build: Callable[[PathChoices], Program],
    request: Request,
    start: PathChoices,
) -> PathChoices:
    """Return the path of each value that is better off without its first. `build` makes the program for such paths.

    From `start`, this tries the other paths of one value at a time, largest first, and keeps each gain. A step that
    several einsums share goes only if they all change, so a plan that spends long on transfers has whole combinations
    tried as well.
    """
    steps = sum(max(len(step.op.indices) / _INDICES_PER_STEP, 1) for step in default.steps)
    most_trials = int(request.effort * _TRIAL_STEPS / max(steps, 1))
    if not alternatives or most_trials < 2 or (is_small(default, request.topology) and not request.spread):
        return start
    alike: dict[Hashable, list[Alternatives]] = {}
    for value in sorted(alternatives, key=lambda value: -math.prod(value.shape)):
        alike.setdefault(value.key, []).append(value)
    changes = [dict.fromkeys(group, path) for group in alike.values() for path in _rivals(group[0], start, request)]
    if not changes:
        return start
    einsums = [group for group in alike.values() if isinstance(group[0], PathAlternatives)]
    combinations = [start | paths for paths in _combinations_by_work(einsums, build)]

    search = _PathSearch(build, request, start)
    search.try_paths(start)
    if combinations:
        search.try_paths(combinations[0])
    for change in changes[: most_trials - 1]:
        search.try_paths(search.best | change)
    planning_seconds = _TRIAL_SECONDS * len(combinations) * math.sqrt(request.topology.devices)
    for paths in combinations[: 2 * most_trials]:
        if search.best_transfer_seconds > planning_seconds:
            search.try_paths(paths)
    return search.best


def _rivals(value: Alternatives, start: PathChoices, request: Request) -> Sequence[int]:
    """Return the paths of a value that are worth trying beside the one that it starts from."""
    if isinstance(value, PathAlternatives):
        return range(1, value.path_count)
    return rival_algorithms(value.choice.algorithms, start.get(value, 0), request)


class _PathSearch:
    """Maps the programs of several choices of paths roughly, and remembers the fastest that fits."""

    def __init__(self, build: Callable[[PathChoices], Program], request: Request, start: PathChoices) -> None:
        self._build = build
        self._request = request
        self._tried: list[PathChoices] = []
        self._best_seconds = math.inf
        self.best = start
        self.best_transfer_seconds = math.inf

    def try_paths(self, paths: PathChoices) -> None:
        paths = {value: path for value, path in paths.items() if path}
        if paths in self._tried:
            return
        self._tried.append(paths)
        with contextlib.suppress(LimitExceeded):
            schedule = best_schedule(self._build(paths), self._request, rough=True)
            if isinstance(schedule, Schedule) and schedule.seconds < self._best_seconds * (1 - TOLERANCE):
                self.best = paths
                self._best_seconds = schedule.seconds
                self.best_transfer_seconds = sum(cost.transfer_seconds for cost in schedule.costs)


def _combinations_by_work(
    groups: Sequence[Sequence[Alternatives]], build: Callable[[PathChoices], Program]
) -> list[PathChoices]:
    """Return every combination of a path for each group, or none if there are too many.

    Those that share most steps come first, as MTTKRP's modes can, and among them those with fewest flops.
    """
    path_counts = [group[0].path_count for group in groups]
    if len(groups) <= 1 or math.prod(path_counts) > _MAX_COMBINATIONS:
        return []
    rated = []
    for numbers in itertools.product(*map(range, path_counts)):
        paths = {einsum: path for group, path in zip(groups, numbers, strict=True) for einsum in group}
        with contextlib.suppress(LimitExceeded):
            program = build(paths)
            work = (len(program.steps), program.flops)
            rated.append((work, paths))
    return [paths for _, paths in sorted(rated, key=lambda each: each[0])]
