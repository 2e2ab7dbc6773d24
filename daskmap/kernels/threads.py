"""Runs CPU kernels on several threads. They use as many as BLAS may, which is the worker's share of the cores."""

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

_MIN_ELEMENTS_PER_THREAD = 1 << 18
"""Fewer elements than this do not repay starting a thread."""

_limit: ContextVar[int | None] = ContextVar("threads", default=None)


@cache
def blas() -> Any:
    """Return threadpoolctl's controller of the BLAS libraries in this process."""
    return ThreadpoolController().select(user_api="blas")


def max_threads() -> int:
    """Return how many threads a kernel may use."""
    counts = [library.num_threads for library in blas().lib_controllers]
    if counts:
        return max(counts)
    # This is for a BLAS that threadpoolctl does not see, such as Apple's Accelerate. Counting cores takes 10 µs.
    return _limit.get() or os.cpu_count() or 1


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit BLAS and the generated kernels to `count` threads within the block."""
    token = _limit.set(count)
    try:
        with blas().limit(limits=count):
            yield
    finally:
        _limit.reset(token)


def threads_for(elements: int) -> int:
    """Return how many threads are worth using on that many elements."""
    if elements < 2 * _MIN_ELEMENTS_PER_THREAD:
        return 1
    return min(max_threads(), elements // _MIN_ELEMENTS_PER_THREAD)


def parallel_for(work: Callable[[slice], Any], count: int, threads: int) -> None:
    """Cut `range(count)` into a slice for each thread, call `work` on each, and wait. This thread takes the first."""
    threads = max(min(threads, count), 1)
    bounds = [n * count // threads for n in range(threads + 1)]
    first, *others = map(slice, bounds, bounds[1:])
    if not others:
        work(first)
        return
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(copy_context().run, work, part) for part in others]
        work(first)
    for future in futures:
        future.result()


def run_in_background(work: Callable[[], Any], helpers: int) -> None:
    """Have that many background threads call `work`, sooner or later, and do not wait for them.

    This is for kernels that share out their own work. An executor's futures would take longer than such a kernel.
    """
    for number in range(helpers):
        _helper_queue(os.getpid(), number).put(work)


@cache
def _helper_queue(process: int, number: int) -> SimpleQueue[Callable[[], Any]]:
    """Start a background thread, and return its queue. The process is in the key, since a fork inherits no threads."""

    def serve() -> None:
        while True:
            requests.get()()

    requests: SimpleQueue[Callable[[], Any]] = SimpleQueue()
    threading.Thread(target=serve, name=f"daskmap-helper-{number}", daemon=True).start()
    return requests


def slice_along(arrays: Sequence[Any], axis: int, part: slice) -> list[Any]:
    """Return that part of each array along the axis, or all of an array that is broadcast along it."""
    key = (slice(None),) * axis + (part,)
    return [array[key] if array.shape[axis] > 1 else array for array in arrays]
