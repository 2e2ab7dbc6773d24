"""The names that Dask knows daskmap's tasks and tiles by.

Each key is unique to its run, since Dask leaves a known key where it is, whatever its pin.
"""

import re
from functools import lru_cache
from typing import Any

from dask.typing import Key

from daskmap.lowering.graph import TaskId
from daskmap.topology import Device

PREFIX = "daskmap:"
"""Dask's dashboard shows a name only up to a hyphen, unless a plain word follows that."""
_TILE = PREFIX + "tile"
_TRACE = PREFIX + "trace"
_CODE = PREFIX + "code"
_LONGEST_NAME = 60


@lru_cache(maxsize=1024)
def _dashboard_name(label: str) -> str:
    """Return a step's label in a form that the dashboard shows whole."""
    without_sizes = re.sub(r"\(\d+\)", "", label)  # The scheduler never forgets a name.
    name = re.sub(r"[^\w,+→() ]", "_", without_sizes.replace("->", "→"))
    return name[:_LONGEST_NAME]


def task_key(label: str, run: str, device: Device) -> Key:
    """Return the key of a device's one Dask task."""
    return f"{PREFIX}run {_dashboard_name(label)}", run, device


def tile_key(run: str, number: TaskId) -> Key:
    return _TILE, run, number


def trace_key(run: str, device: Device) -> Key:
    return _TRACE, run, device


def code_key(run: str, device: Device) -> Key:
    return _CODE, run, device


def run_of(key: Any) -> str | None:
    """Return the run that a key belongs to, or None if it is not one of daskmap's."""
    is_ours = isinstance(key, tuple) and len(key) == 3 and str(key[0]).startswith(PREFIX)
    return key[1] if is_ours else None


def run_of_task(key: Any) -> str | None:
    """Return the run if the key is that of a device's task, and else None."""
    run = run_of(key)
    return run if run and key[0] not in (_TILE, _TRACE, _CODE) else None
