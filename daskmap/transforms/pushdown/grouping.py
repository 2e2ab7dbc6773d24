"""Groups the boxes that are wanted of one value into the few *parts* that are computed."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from daskmap.program.box import Box, progression
from daskmap.transforms.pushdown.rules import Rule

_GROUPS_TRIED = 4
"""A box may join one of this many latest groups. Trying them all would take quadratic time."""


@dataclass(slots=True)
class _Group:
    part: Box
    boxes: list[Box]


def group_boxes(boxes: Collection[Box], rule: Rule, overhead: float, most_parts: int) -> dict[Box, Box]:
    """Return the part that contains each box. One more part costs as much as `overhead` elements."""
    bounds = rule.cover(bounding_box(list(boxes)))
    if len(boxes) == 1:
        return dict.fromkeys(boxes, bounds)
    groups: list[_Group] = []
    for box in sorted(boxes, key=lambda box: [(axis.start, -len(axis)) for axis in box]):
        part = rule.cover(box)
        for group in reversed(groups[-_GROUPS_TRIED:]):
            merged = rule.cover(bounding_box([group.part, part]))
            if rule.size(merged) <= rule.size(group.part) + rule.size(part) + overhead:
                group.part = merged
                group.boxes.append(box)
                break
        else:
            groups.append(_Group(part, [box]))
    separate_size = sum(rule.size(group.part) for group in groups) + overhead * (len(groups) - 1)
    if len(groups) > most_parts or rule.size(bounds) <= separate_size:
        return dict.fromkeys(boxes, bounds)
    return {box: group.part for group in groups for box in group.boxes}


def bounding_box(boxes: Sequence[Box]) -> Box:
    """Return the smallest box that contains all of these. It is strided wherever they allow that."""
    return tuple(map(_bounding_range, zip(*boxes, strict=True)))


def _bounding_range(ranges: Sequence[range]) -> range:
    first = min(each[0] for each in ranges)
    last = max(each[-1] for each in ranges)
    distances = [each[0] - first for each in ranges]
    steps = [each.step for each in ranges if len(each) > 1]
    step = math.gcd(*distances, *steps) or 1
    return progression(first, (last - first) // step + 1, step)
