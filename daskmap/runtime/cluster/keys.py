"""The names that Dask knows daskmap's tasks by."""

import re
from functools import lru_cache
from typing import Any

from dask.typing import Key

PREFIX = "daskmap:"
"""Dask's dashboard shows a name only up to a hyphen, unless a plain word follows that."""
_LONGEST_NAME = 60


@lru_cache(maxsize=1024)
def _dashboard_name(label: str) -> str:
    """Return a step's label in a form that the dashboard shows whole."""
    without_sizes = re.sub(r"\(\d+\)", "", label)  # The scheduler never forgets a name.
    name = re.sub(r"[^\w,+→() ]", "_", without_sizes.replace("->", "→"))
    return name[:_LONGEST_NAME]


def key_of(name: str, run: str, number: int) -> Key:
    """Return a task's key. It is unique to the run, since Dask leaves a known key where it is, whatever its pin."""
    return PREFIX + _dashboard_name(name), run, number


def run_of(key: Any) -> str | None:
    """Return the run that a key belongs to, or None if it is not one of daskmap's."""
    is_ours = isinstance(key, tuple) and len(key) == 3 and str(key[0]).startswith(PREFIX)
    return key[1] if is_ours else None


def profiler_name(run: str) -> str:
    """Return the name of the worker plugin that measures a run."""
    return f"daskmap-profiler-{run}"
