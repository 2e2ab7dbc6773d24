"""Tells kernels how often they are about to be called, since many small calls repay a generated kernel too."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_calls = ContextVar("calls", default=1)


def expected_calls() -> int:
    """Return on how many blocks the running kernel is called in all. Outside a chain that is 1."""
    return _calls.get()


@contextmanager
def repeated(calls: int) -> Iterator[None]:
    """Within the block, each kernel may count on so many calls."""
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)
