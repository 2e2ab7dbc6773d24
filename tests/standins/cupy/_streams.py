"""Streams whose work is really deferred. It runs only when something waits for it, or when the queue is full."""

import itertools
import os
import threading
import time
import weakref
from collections import deque

import numpy as np

_LONGEST_QUEUE = 32
_IS_PER_THREAD = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") == "1"

_lock = threading.RLock()
_streams = weakref.WeakSet()
_local = threading.local()


class Stream:
    def __init__(self, non_blocking=False):
        self._queue, self._queued = deque(), 0
        self._non_blocking = non_blocking
        with _lock:
            _streams.add(self)

    def __enter__(self):
        _entered().append(self)
        return self

    def __exit__(self, *_):
        _entered().pop()

    def synchronize(self):
        self._run_until(self._queued)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self._enqueue(event.synchronize)

    def _enqueue(self, work):
        with _lock:
            self._queued += 1
            self._queue.append((self._queued, work, []))
            self._run_until(self._queued - _LONGEST_QUEUE)

    def _run_until(self, ticket):
        with _lock, np.errstate(all="ignore"):
            while self._queue and self._queue[0][0] <= ticket:
                _, work, _alive = self._queue.popleft()
                work()


class Event:
    def record(self, stream=None):
        self._stream = stream or get_current_stream()
        self._stream._enqueue(lambda: setattr(self, "_time", time.perf_counter()))
        self._ticket = self._stream._queued

    def synchronize(self):
        self._stream._run_until(self._ticket)


def get_elapsed_time(start, end):
    return 1e3 * (end._time - start._time)


_default = Stream()


def _entered():
    if not hasattr(_local, "entered"):
        _local.entered = [Stream() if _IS_PER_THREAD else _default]
    return _local.entered


def get_current_stream():
    return _entered()[-1]


def enqueue(work, stream=None):
    (stream or get_current_stream())._enqueue(work)


def synchronize_all():
    with _lock:
        for stream in list(_streams):
            stream.synchronize()


def free(memory):
    """As in CuPy's pool, memory is not reused before the work that was queued has run."""
    with _lock:
        for _, _, alive in itertools.chain.from_iterable([*each._queue][-1:] for each in list(_streams)):
            alive.append(memory)
