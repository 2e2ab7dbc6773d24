"""Decides whether a program's steps should run in another order.

Steps are traced depth first, one result after another. So a tensor that two results share is held from the first to the
second. A list scheduler mends that, and Z3 then looks for a leaner order of the steps around the peak.
"""

from typing import NamedTuple

from daskmap.mapping.order.held import bytes_by_step, unavoidable_bytes
from daskmap.mapping.order.list_scheduler import ListScheduler
from daskmap.mapping.order.window import solve_around_peak
from daskmap.mapping.request import Request
from daskmap.program.program import Program
from daskmap.transforms.reordering import reorder

_LEAST_SAVING = 0.02
"""Another order must lower the peak by this fraction of the budget."""
_SEARCHED_STEPS = 100_000
"""For each unit of effort, the orders that are tried may have so many steps in all."""


class Order(NamedTuple):
    steps: tuple[int, ...] = ()
    """It is empty if the traced order stays."""
    is_by_z3: bool = False


def choose_order(program: Program, request: Request, uses_z3: bool) -> Order:
    """Return an order that saves a notable part of the budget, if one is found."""
    least_saving = _LEAST_SAVING * request.memory * request.topology.devices
    if program.loops or len(program.steps) < 3 or program.nbytes < least_saving:
        return Order()
    traced_bytes = bytes_by_step(program)
    if traced_bytes.max() - unavoidable_bytes(program) < least_saving:
        return Order()
    order = ListScheduler(program).search(int(request.effort * _SEARCHED_STEPS / len(program.steps)))
    reordered = reorder(program, order)
    peak_bytes = bytes_by_step(reordered).max()
    if uses_z3 and (within := solve_around_peak(reordered, peak_bytes - least_saving)):
        return Order(tuple(order[position] for position in within), is_by_z3=True)
    return Order(tuple(order)) if peak_bytes <= traced_bytes.max() - least_saving else Order()
