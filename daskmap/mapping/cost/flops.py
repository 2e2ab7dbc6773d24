"""Counts the arithmetic that a plan's kernels do, after symmetry and with whatever its chains make again."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from daskmap.mapping.cost.chains import chain_model
from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.program.box import Shape
from daskmap.program.program import Program, Step


def count_flops(program: Program, schedule: Schedule) -> float:
    """Return the arithmetic operations of a run. The program is the one whose steps the Schedule maps."""
    steps = enumerate(zip(program.steps, schedule.mappings, strict=True))
    return math.fsum(_flops_of(step, mapping) * program.repeats(number) for number, (step, mapping) in steps)


def count_blocks(step: Step, mapping: StepMapping) -> Shape:
    """Return into how many blocks a chain's devices, their rounds and its kernel together cut each sliced index."""
    assert step.op.slicing

    def cuts_along(index: int) -> Sequence[int]:
        if step.boxes:
            return step.boxes.cuts[index]
        parts = mapping.cuts(index)
        return [int(step.op.indices[index].cut(position, parts)) for position in range(parts + 1)]

    return tuple(
        sum(-((start - stop) // length) for start, stop in itertools.pairwise(cuts_along(index)))
        for index, length in enumerate(step.op.slicing.block)
    )


def _flops_of(step: Step, mapping: StepMapping) -> float:
    op = step.op
    if op.slicing:
        extents = op.extents[: len(op.slicing.block)]
        lengths, counts = (np.array(each, float)[:, None] for each in (extents, count_blocks(step, mapping)))
        return float(np.rint(chain_model(op.slicing, extents).counted_flops(lengths, counts).item()))
    if op.is_replicated:
        return op.total_counted_flops / op.extents[-1] * mapping.device_count
    return op.total_counted_flops
