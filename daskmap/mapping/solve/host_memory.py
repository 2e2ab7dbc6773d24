"""Keeps a plan for GPUs within the memory of their hosts, through which tiles pass on their way in and out.

The search knows one kind of memory, and most plans fit the host anyway. If one does not, the search runs again with a
cap on each single term of the host's memory. A term above the cap is charged more than a GPU has.
"""

from collections.abc import Callable
from dataclasses import replace

from daskmap.errors import DoesNotFit
from daskmap.formatting import format_bytes
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.program.program import Program

_LOWEST_CAP_FRACTION = 1 / 64
"""The cap is halved until the plan fits, or until it has been tried below this fraction of the host's memory."""


def search_within_host_memory(program: Program, request: Request, search: Callable[[Request], Schedule]) -> Schedule:
    """Run `search` with ever lower caps until its Schedule fits the host.

    If none does, the `DoesNotFit` names no budget that would do, since more of a GPU's memory would not help.
    """
    nearest = schedule = search(request)
    host = request.topology.host
    if not host:
        return schedule
    if schedule.fetched_share > host.memory:  # No mapping changes the tiles that are there already.
        raise _host_memory_error(program, schedule)
    cap = float(host.memory)
    while schedule.host_bytes > host.memory:
        try:
            schedule = search(replace(request, host_cap=cap))
        except DoesNotFit:
            raise _host_memory_error(program, nearest) from None
        nearest = min(nearest, schedule, key=lambda each: each.host_bytes)
        if schedule.host_bytes > host.memory and cap < _LOWEST_CAP_FRACTION * host.memory:
            raise _host_memory_error(program, nearest)
        cap /= 2
    return schedule


def _host_memory_error(program: Program, schedule: Schedule) -> DoesNotFit:
    host = schedule.topology.host
    assert host
    by_step = [cost.host_bytes for cost in schedule.costs]
    subject = program.describe(by_step.index(max(by_step))) if by_step else "fetching the result"
    ucx_advice = " Over UCX, tiles go between GPUs without it." if host.relays_pieces else ""
    return DoesNotFit(
        f"{subject} needs {format_bytes(schedule.host_bytes)} of a GPU worker's host memory, and its memory limit "
        f"leaves {format_bytes(host.memory)}.\n"
        "  Raise that limit. Or read large inputs with load() and write large results with to_zarr(), "
        f"which pass through the host in blocks.{ucx_advice}"
    )
