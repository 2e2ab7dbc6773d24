"""Chooses the order of each many-operand contraction by what it costs once mapped."""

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
    changes = (dict.fromkeys(group, way) for group in alike.values() for way in range(1, len(group[0].ways)))
    best: Ways = {}
    least = None
    for change, _ in zip(changes, range(trials - 1), strict=False):
        least = seconds(best) if least is None else least
        if (time := seconds(best | change)) < least * (1 - TOLERANCE):
            best, least = best | change, time
    return best
