"""The names that Dask knows daskmap's tasks by."""

import re
from functools import lru_cache
from typing import Any

from dask.typing import Key

PREFIX = "daskmap:"
"""Dask's dashboard shows a name only up to a hyphen, unless a plain word follows that."""


@lru_cache(maxsize=1024)
def _readable(label: str) -> str:
    """A step's label, for the dashboard. Sizes are left out, since the scheduler never forgets a name."""
    return re.sub(r"[^\w,+→() ]", "_", re.sub(r"\(\d+\)", "", label).replace("->", "→"))[:60]


def key_of(name: str, run: str, number: int) -> Key:
    """Unique to a run: Dask leaves a key that it knows where it is, whatever the new pin says."""
    return PREFIX + _readable(name), run, number


def run_of(key: Any) -> str | None:
    return key[1] if isinstance(key, tuple) and len(key) == 3 and str(key[0]).startswith(PREFIX) else None
