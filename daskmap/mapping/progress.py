"""Tells an observer how far the mapper is. The observer cannot change a plan."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Observer = Callable[[str, int, int], None]
"""Gets the name of a stage, how many of its items are done, and how many it has."""

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Have this thread's planning report to the observer, within the block."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def track(stage: str, items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items that a stage works through, and report each."""
    observer = _observer.get()
    for done, item in enumerate(items):
        if observer:
            observer(stage, done, len(items))
        yield item
