"""Chooses the order of each many-operand contraction by what it costs once mapped."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from daskmap.errors import LimitExceeded
from daskmap.mapping.out_of_core import fastest_that_fits
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.problem import TOLERANCE
from daskmap.mapping.solve.strategies import is_small
from daskmap.program.builder import PathChoices
from daskmap.program.program import Program
from daskmap.program.values import PathAlternatives

_TRIAL_STEPS = 150
"""For each unit of effort, the steps that may be mapped in trying other orders. Those of many indices count more."""
_MOST_COMBINATIONS = 125
_TRIAL_SECONDS = 0.005
"""About what a trial takes, over the root of the number of devices. Trials must have as much to gain."""


def choose_paths(
    default: Program, choices: Sequence[PathAlternatives], build: Callable[[PathChoices], Program], request: Request
) -> PathChoices:
    """Tries the other paths of one choice at a time, largest first, and keeps each gain.

    A step that several choices share goes only if they all change, so a plan that spends long on transfers has
    whole combinations tried as well.
    """
    steps = sum(max(len(step.op.indices) / 4, 1) for step in default.steps)
    trials = int(request.effort * _TRIAL_STEPS / max(steps, 1))
    if not choices or trials < 2 or (is_small(default, request.topology) and not request.spread):
        return {}
    alike: dict[Hashable, list[PathAlternatives]] = {}
    for choice in sorted(choices, key=lambda choice: -math.prod(choice.shape)):
        alike.setdefault(choice.key, []).append(choice)
    groups, race = list(alike.values()), _Race(build, request)
    combinations = _by_work(groups, build)

    for paths in ({}, *combinations[:1]):
        race.enter(paths)
    for change in [dict.fromkeys(group, path) for group in groups for path in range(1, len(group[0].paths))][
        : trials - 1
    ]:
        race.enter(race.best | change)
    for paths in combinations[: 2 * trials]:
        if race.transfer_seconds > _TRIAL_SECONDS * len(combinations) * math.sqrt(request.topology.devices):
            race.enter(paths)
    return race.best


class _Race:
    def __init__(self, build: Callable[[PathChoices], Program], request: Request) -> None:
        self._build, self._request = build, request
        self._entered: list[PathChoices] = []
        self._seconds = math.inf
        self.best: PathChoices = {}
        self.transfer_seconds = math.inf

    def enter(self, paths: PathChoices) -> None:
        paths = {choice: path for choice, path in paths.items() if path}
        if paths in self._entered:
            return
        self._entered.append(paths)
        with contextlib.suppress(LimitExceeded):
            schedule = fastest_that_fits(self._build(paths), self._request, rough=True)
            if isinstance(schedule, Schedule) and schedule.seconds < self._seconds * (1 - TOLERANCE):
                self.best, self._seconds = paths, schedule.seconds
                self.transfer_seconds = sum(cost.transfer_seconds for cost in schedule.costs)


def _by_work(
    groups: Sequence[Sequence[PathAlternatives]], build: Callable[[PathChoices], Program]
) -> list[PathChoices]:
    """Every combination, if they are few. Those that share most steps come first, as MTTKRP's modes can."""
    counts, rated = [len(group[0].paths) for group in groups], []
    if len(groups) > 1 and math.prod(counts) <= _MOST_COMBINATIONS:
        for numbers in itertools.product(*map(range, counts)):
            paths = {choice: path for group, path in zip(groups, numbers, strict=True) for choice in group}
            with contextlib.suppress(LimitExceeded):
                program = build(paths)
                rated.append(((len(program.steps), program.flops), paths))
    return [paths for _, paths in sorted(rated, key=lambda each: each[0])]
