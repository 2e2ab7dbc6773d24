"""Generated kernels use as many threads as BLAS may, which is the worker's share of its cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any

from threadpoolctl import ThreadpoolController

_LEAST_ELEMENTS = 1 << 18
"""That repay starting a thread."""

_limit: ContextVar[int | None] = ContextVar("threads", default=None)


@cache
def blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def most_threads() -> int:
    """threadpoolctl does not see every BLAS, such as Apple's Accelerate."""
    seen = [library.num_threads for library in blas().lib_controllers]
    return max(seen, default=_limit.get() or os.cpu_count() or 1)


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """For BLAS and the generated kernels."""
    token = _limit.set(count)
    try:
        with blas().limit(limits=count):
            yield
    finally:
        _limit.reset(token)


def threads_for(elements: int) -> int:
    return 1 if elements < 2 * _LEAST_ELEMENTS else min(most_threads(), elements // _LEAST_ELEMENTS)


def in_parallel(work: Callable[[slice], Any], count: int, threads: int) -> None:
    """Shares `range(count)` among the threads."""
    threads = max(min(threads, count), 1)
    first, *others = (slice(n * count // threads, (n + 1) * count // threads) for n in range(threads))
    if not others:
        work(first)
        return
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(copy_context().run, work, part) for part in others]
        work(first)
    for future in futures:
        future.result()


def ask_for_help(work: Callable[[], Any], helpers: int) -> None:
    """Has so many other threads call `work`, soon or late, and does not wait for them.

    It is for kernels that share out their own work. An executor's futures would take longer than they do.
    """
    for number in range(helpers):
        _helper(os.getpid(), number).put(work)


@cache
def _helper(process: int, number: int) -> SimpleQueue[Callable[[], Any]]:
    def serve() -> None:
        while True:
            requests.get()()

    requests: SimpleQueue[Callable[[], Any]] = SimpleQueue()
    threading.Thread(target=serve, name=f"daskmap-helper-{number}", daemon=True).start()
    return requests


def cut(arrays: Sequence[Any], axis: int, part: slice) -> list[Any]:
    """That part of each array, or all of one that is broadcast along the axis."""
    return [array[(slice(None),) * axis + (part,)] if array.shape[axis] > 1 else array for array in arrays]
