"""Keeps the tables of recent boxes, since a solver computes the same ones again and again."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from zict import LRU

from daskmap.kernels.arrays import namespace

_CACHE_BYTES = 1 << 27


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Schedule = TypeVar("Schedule", bound=_Sized)

_schedules: LRU[Hashable, Any] = LRU(_CACHE_BYTES, {}, weight=lambda _, schedule: schedule.nbytes)
_lock = threading.Lock()


def cached(make: Callable[..., Schedule], *arguments: Hashable, gpu: bool) -> Schedule:
    """Return `make(*arguments, gpu)`, for the CPU or the current GPU."""
    key = make, arguments, namespace(gpu).cuda.Device().id if gpu else None
    with _lock:
        schedule = _schedules.get(key)
    if schedule is None:
        schedule = make(*arguments, gpu)
        with _lock:
            _schedules[key] = schedule
    return schedule
