"""Lets a task of Dask's start a run."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def client_of_this_task() -> Iterator[Any | None]:
    """Give a client if this is a task on a worker, and else None. The task leaves its thread to the run meanwhile."""
    if "distributed" not in sys.modules:
        yield None
        return
    from distributed import get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        yield None
        return
    with worker_client() as client:
        yield client
