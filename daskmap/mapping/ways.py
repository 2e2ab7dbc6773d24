"""Chooses the order of each many-operand contraction by what it costs once mapped."""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from daskmap.errors import DoesNotFit, LimitExceeded
from daskmap.mapping.planner import Request, is_small
from daskmap.mapping.problem import TOLERANCE
from daskmap.mapping.residence import best_schedule
from daskmap.program.program import Program
from daskmap.program.values import Choice

_TRIAL_STEPS = 150
"""For each unit of effort, the steps that may be mapped in trying other orders. Those of many indices count more."""
_MOST_COMBINATIONS = 125

Ways = dict[Choice, int]


def choose_ways(
    default: Program, choices: Sequence[Choice], build: Callable[[Ways], Program], request: Request
) -> Ways:
    """Tries the other ways of one choice at a time, largest first, and keeps each gain."""
    trials = int(
        request.effort * _TRIAL_STEPS / max(sum(max(len(step.op.indices) / 4, 1) for step in default.steps), 1)
    )
    if not choices or trials < 2 or (is_small(default, request.topology) and not request.spread):
        return {}

    def seconds(ways: Ways) -> float:
        try:
            return best_schedule(build(ways), request, rough=True).seconds
        except (DoesNotFit, LimitExceeded):
            return math.inf

    alike: dict[Hashable, list[Choice]] = {}
    for choice in sorted(choices, key=lambda choice: -math.prod(choice.shape)):
        alike.setdefault(choice.key, []).append(choice)
    groups = list(alike.values())
    changes = [dict.fromkeys(group, way) for group in groups for way in range(1, len(group[0].ways))]
    best: Ways = {}
    least, shared = seconds(best), _sharing_most(default, groups, build)
    if shared and (time := seconds(shared)) < least * (1 - TOLERANCE):
        best, least = shared, time
    for change in changes[: trials - 1]:
        if best | change != best and (time := seconds(best | change)) < least * (1 - TOLERANCE):
            best, least = best | change, time
    return {choice: way for choice, way in best.items() if way}


def _sharing_most(default: Program, groups: Sequence[Sequence[Choice]], build: Callable[[Ways], Program]) -> Ways:
    """Ways that have steps in common, as MTTKRP's modes can. That takes changing several at once."""
    counts = [len(group[0].ways) for group in groups]
    best: Ways = {}
    least = len(default.steps), 0.0
    if len(groups) > 1 and math.prod(counts) <= _MOST_COMBINATIONS:
        for numbers in itertools.product(*map(range, counts)):
            ways = {choice: way for group, way in zip(groups, numbers, strict=True) for choice in group}
            with contextlib.suppress(LimitExceeded):
                steps = build(ways).steps
                if (work := (len(steps), sum(step.op.flops * step.op.points for step in steps))) < least:
                    best, least = ways, work
    return best
