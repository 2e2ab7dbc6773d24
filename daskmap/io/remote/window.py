"""Keeps a sliding window of requests in flight, on the event loop that Zarr's stores belong to."""

import asyncio
import queue
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
PendingRequest = Coroutine[Any, Any, T]


def run_in_window(requests: Iterable[PendingRequest[T]], size: int) -> Iterator[T]:
    """Run at most `size` requests at once, and yield their results as they arrive.

    The next request is taken from `requests`, in the calling thread, as soon as any one result has been used. So
    a slow request holds up no other. The first error is raised, and the requests still in flight are cancelled.
    """
    loop = event_loop()
    in_flight: set[Future[T]] = set()
    finished: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()

    def take_result() -> T:
        future = finished.get()
        in_flight.remove(future)
        return future.result()

    def start(request: PendingRequest[T]) -> None:
        future = asyncio.run_coroutine_threadsafe(request, loop)
        in_flight.add(future)
        future.add_done_callback(finished.put)

    try:
        # No variable holds a request here, so its arguments are freed as soon as it ends.
        for _ in map(start, requests):
            if len(in_flight) >= size:
                yield take_result()
        while in_flight:
            yield take_result()
    finally:
        for future in in_flight:
            future.cancel()


def run_all(requests: Iterable[PendingRequest[T]], size: int) -> list[T]:
    """Run the requests in a window, and return their results in any order."""
    return list(run_in_window(requests, size))


def run_one(request: PendingRequest[T]) -> T:
    """Run a request and wait for it. An interrupt cancels it."""
    (result,) = run_all([request], 1)
    return result


def event_loop() -> asyncio.AbstractEventLoop:
    """Return Zarr's loop, which has a thread of its own. A store's connections serve only the loop that made them."""
    from zarr.core.sync import sync

    async def running_loop() -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    return sync(running_loop())
