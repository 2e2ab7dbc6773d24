"""A stand-in for CuPy's extensions."""

import contextlib

from cupy.linalg import _state


@contextlib.contextmanager
def errstate(*, linalg):
    before, _state.linalg = getattr(_state, "linalg", "ignore"), linalg
    try:
        yield
    finally:
        _state.linalg = before
