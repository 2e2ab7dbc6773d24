"""Refuses a result that the client's memory cannot take."""

from daskmap.errors import DoesNotFit
from daskmap.runtime.free_memory import ALWAYS_FREE, host_memory
from daskmap.words import format_bytes


def check_room(needed: int, remedy: str) -> None:
    if needed > ALWAYS_FREE and needed > (free := host_memory().free):
        raise DoesNotFit(
            f"the result takes {format_bytes(needed)}, and the client has {format_bytes(free)} free. {remedy}"
        )
