"""Runs CPU kernels on several threads. They use as many as BLAS may, which is the worker's share of the cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

MULTIPLY_ADDS_PER_ELEMENT = 32
"""So many multiply-adds take about as long as one element of a pass over memory, which is how threads are counted."""
_MIN_ELEMENTS_PER_THREAD = 1 << 18
"""Fewer elements than this do not repay starting a thread."""
_LEAST_BUSY_FRACTION = 0.75
"""Threads that take whole jobs must be so busy. Otherwise they do better to share each call of BLAS."""

_limit: ContextVar[int | None] = ContextVar("threads", default=None)
_all_cores = threading.Lock()
"""Is held while BLAS is limited to one thread. That limit is the process's, so only one kernel may set it at a time."""

Job = TypeVar("Job")


@cache
def blas() -> Any:
    """Return threadpoolctl's controller of the BLAS libraries in this process."""
    return ThreadpoolController().select(user_api="blas")


def max_threads() -> int:
    """Return how many threads a kernel may use."""
    if _limit.get() == 1:
        return 1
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


@contextmanager
def own_threads() -> Iterator[None]:
    """Keep BLAS and the generated kernels on one thread, within a block that starts threads of its own."""
    with _all_cores, limit_threads(1):
        yield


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


def keeps_busy(threads: int, waves: Sequence[Sequence[float]]) -> bool:
    """Return whether jobs of these costs are worth sharing out, if each wave has to end before the next starts."""
    if threads == 1:
        return False
    longest_path = sum(max(sum(costs) / threads, *costs) for costs in waves)
    return sum(map(sum, waves)) >= _LEAST_BUSY_FRACTION * threads * longest_path


def share_out(runners: Sequence[Callable[[Job], Any]], jobs: Sequence[Job]) -> None:
    """Give each runner a thread, on which it takes the next job until none is left. Put the longest jobs first."""
    waiting = iter(list(jobs))  # A list's iterator hands out each item once, whichever threads ask.

    def work(own: slice) -> None:
        try:
            for job in waiting:
                runners[own.start](job)
        finally:
            deque(waiting, maxlen=0)  # After an error or Ctrl-C, the other threads find no more jobs.

    threads = min(len(runners), len(jobs))
    parallel_for(work, threads, threads)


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
