"""Refuses a result that the client's memory cannot take."""

from daskmap.errors import DoesNotFit
from daskmap.words import format_bytes

_ALWAYS_FITS = 1 << 26


def check_room(needed: int, remedy: str) -> None:
    if needed > _ALWAYS_FITS:
        import psutil

        if needed > (free := psutil.virtual_memory().available):
            raise DoesNotFit(
                f"the result takes {format_bytes(needed)}, and the client has {format_bytes(free)} free. {remedy}"
            )
