"""Plans as JSON. docs/plans.md describes the format."""

import math
from dataclasses import dataclass
from typing import Literal

import msgspec

from daskmap.errors import FormatError
from daskmap.report.formats import decoded
from daskmap.report.summary import Summary

VERSION = 3
"""Every field that a later version added has a default, with which the earlier ones open."""


@dataclass(frozen=True, slots=True)
class StoredPlan:
    format: Literal["daskmap-plan"]
    version: int
    into: str
    """Either "workers", "client" or an absolute path."""
    ways: tuple[int, ...]
    """For each many-operand einsum, which of its contraction orders the plan takes."""
    task_count: int
    plan: Summary
    is_fused: bool = False
    """Whether chains of elementwise steps are single steps. Version 1 lacks this field, and they never are."""


def dumps(stored: StoredPlan) -> str:
    return msgspec.json.encode(stored).decode()


def loads(text: str | bytes) -> StoredPlan:
    stored = decoded(text, "plan", VERSION, StoredPlan)
    _check(stored.plan)
    return stored


def _check(summary: Summary) -> None:
    schedule = summary.schedule
    if not len(summary.steps) == len(schedule.mappings) == len(schedule.costs):
        raise FormatError("the plan's steps, mappings and costs differ in number")
    for number, (step, mapping) in enumerate(zip(summary.steps, schedule.mappings, strict=True), 1):
        factors = (mapping.nodes, mapping.devices, mapping.rounds)
        if (
            {len(each) for each in (*factors, step.extents)} != {len(step.indices)}
            or sorted(mapping.order) != list(range(len(step.indices)))
            or len(mapping.reuses) != len(step.inputs)
        ):
            raise FormatError(f"the mapping of step {number} does not match the step's indices and inputs")
        for name, extent, *cuts in zip(step.indices, step.extents, *factors, strict=True):
            if min(cuts) < 1 or math.prod(cuts) > max(extent, 1):
                raise FormatError(f"step {number} cuts index {name!r}, of extent {extent}, by {cuts}")
        if math.prod(mapping.nodes) > schedule.topology.groups_of(math.prod(mapping.devices), mapping.packed):
            raise FormatError(f"step {number} needs more devices than {schedule.topology} has")
