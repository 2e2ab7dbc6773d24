"""Layouts for tensors that are persisted for the sake of a later expression."""

import contextlib
from collections.abc import Sequence

from daskmap.api.options import Setting
from daskmap.api.planning import Built, Job, Solution, solve
from daskmap.errors import DoesNotFit
from daskmap.mapping.layouts import holding_of, placing
from daskmap.program.op import copy_op
from daskmap.program.values import Origin, Value, result


def suited_to(values: Sequence[Value], later: Sequence[Value], setting: Setting) -> tuple[Built, Solution]:
    """A plan that leaves `values` where the best plan for `later` first reads them.

    They get every copy that this saves a transfer for. If either plan does not fit, the largest lose theirs first.
    """
    by_size = sorted(values, key=lambda value: -value.nbytes)

    def attempt(without: int) -> tuple[Built, Solution]:
        assumed = [(value, Origin.SYMBOL if n < without else Origin.COPIES) for n, value in enumerate(by_size)]
        return solve(_placing(values, *solve(Job(later, assumed), setting), setting), setting)

    for without in range(len(values)):
        with contextlib.suppress(DoesNotFit):
            return attempt(without)
    return attempt(len(values))


def _placing(values: Sequence[Value], built: Built, solution: Solution, setting: Setting) -> Job:
    program, copies, pins = solution.steps, {}, []
    for position, value in enumerate(values):
        if value not in built.numbers:
            raise ValueError(f"used_in does not use tensor {position}, shape {value.shape}, so it cannot lay it out")
        if (tensor := built.numbers[value]) not in copies:
            step, holding = program.homes[tensor][0], holding_of(program, tensor, setting.request.topology)
            op = program.steps[step].op
            copy = copy_op(op.extents, holding.axes, value.dtype, op.items)
            copies[tensor] = result(copy, value).value
            pins.append((copies[tensor], placing(op, solution.schedule.mappings[step], holding)))
    return Job([copies[built.numbers[value]] for value in values], pins=pins)
