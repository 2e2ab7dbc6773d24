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


def within_host_memory(program: Program, request: Request, search: Callable[[Request], Schedule]) -> Schedule:
    """Raises `DoesNotFit` without a budget that would do, since more of a GPU's memory would not help."""
    nearest = schedule = search(request)
    if not (host := request.topology.host):
        return schedule
    if schedule.fetched_share > host.memory:  # No mapping changes the tiles that are there already.
        raise _refusal(program, schedule)
    cap = float(host.memory)
    while schedule.host_bytes > host.memory:
        try:
            schedule = search(replace(request, host_cap=cap))
        except DoesNotFit:
            raise _refusal(program, nearest) from None
        nearest = min(nearest, schedule, key=lambda each: each.host_bytes)
        if schedule.host_bytes > host.memory and 64 * cap < host.memory:
            raise _refusal(program, nearest)
        cap /= 2
    return schedule


def _refusal(program: Program, schedule: Schedule) -> DoesNotFit:
    host = schedule.topology.host
    assert host
    needs = [cost.host_bytes for cost in schedule.costs]
    subject = program.describe(needs.index(max(needs))) if needs else "fetching the result"
    between = " Over UCX, tiles go between GPUs without it." * host.relays_pieces
    return DoesNotFit(
        f"{subject} needs {format_bytes(schedule.host_bytes)} of a GPU worker's host memory, and its memory limit "
        f"leaves {format_bytes(host.memory)}.\n"
        "  Raise that limit. Or read large inputs with load() and write large results with to_zarr(), "
        f"which pass through the host in blocks.{between}"
    )
