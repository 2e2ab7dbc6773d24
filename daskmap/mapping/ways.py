"""Chooses the order of each many-operand contraction by what it costs once mapped."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from daskmap.errors import LimitExceeded
from daskmap.mapping.planner import is_small
from daskmap.mapping.problem import TOLERANCE
from daskmap.mapping.request import Request
from daskmap.mapping.residence import fastest_that_fits
from daskmap.mapping.schedule import Schedule
from daskmap.program.program import Program
from daskmap.program.values import Choice

_TRIAL_STEPS = 150
"""For each unit of effort, the steps that may be mapped in trying other orders. Those of many indices count more."""
_MOST_COMBINATIONS = 125
_TRIAL_SECONDS = 0.005
"""About what a trial takes, over the root of the number of devices. Trials must have as much to gain."""

Ways = dict[Choice, int]


def choose_ways(
    default: Program, choices: Sequence[Choice], build: Callable[[Ways], Program], request: Request
) -> Ways:
    """Tries the other ways of one choice at a time, largest first, and keeps each gain.

    A step that several choices share goes only if they all change, so a plan that spends long on transfers has
    whole combinations tried as well.
    """
    steps = sum(max(len(step.op.indices) / 4, 1) for step in default.steps)
    trials = int(request.effort * _TRIAL_STEPS / max(steps, 1))
    if not choices or trials < 2 or (is_small(default, request.topology) and not request.spread):
        return {}
    alike: dict[Hashable, list[Choice]] = {}
    for choice in sorted(choices, key=lambda choice: -math.prod(choice.shape)):
        alike.setdefault(choice.key, []).append(choice)
    groups, race = list(alike.values()), _Race(build, request)
    combinations = _by_work(groups, build)

    for ways in ({}, *combinations[:1]):
        race.enter(ways)
    for change in [dict.fromkeys(group, way) for group in groups for way in range(1, len(group[0].ways))][: trials - 1]:
        race.enter(race.best | change)
    for ways in combinations[: 2 * trials]:
        if race.transfer_seconds > _TRIAL_SECONDS * len(combinations) * math.sqrt(request.topology.devices):
            race.enter(ways)
    return race.best


class _Race:
    def __init__(self, build: Callable[[Ways], Program], request: Request) -> None:
        self._build, self._request = build, request
        self._entered: list[Ways] = []
        self._seconds = math.inf
        self.best: Ways = {}
        self.transfer_seconds = math.inf

    def enter(self, ways: Ways) -> None:
        ways = {choice: way for choice, way in ways.items() if way}
        if ways in self._entered:
            return
        self._entered.append(ways)
        with contextlib.suppress(LimitExceeded):
            schedule = fastest_that_fits(self._build(ways), self._request, rough=True)
            if isinstance(schedule, Schedule) and schedule.seconds < self._seconds * (1 - TOLERANCE):
                self.best, self._seconds = ways, schedule.seconds
                self.transfer_seconds = sum(cost.transfer_seconds for cost in schedule.costs)


def _by_work(groups: Sequence[Sequence[Choice]], build: Callable[[Ways], Program]) -> list[Ways]:
    """Every combination, if they are few. Those that share most steps come first, as MTTKRP's modes can."""
    counts, rated = [len(group[0].ways) for group in groups], []
    if len(groups) > 1 and math.prod(counts) <= _MOST_COMBINATIONS:
        for numbers in itertools.product(*map(range, counts)):
            ways = {choice: way for group, way in zip(groups, numbers, strict=True) for choice in group}
            with contextlib.suppress(LimitExceeded):
                program = build(ways)
                rated.append(((len(program.steps), program.flops), ways))
    return [ways for _, ways in sorted(rated, key=lambda each: each[0])]
