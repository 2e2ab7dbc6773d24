"""What the scheduler plugin reports of a cluster's workers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

OFF_GPU_METRIC = "daskmap-off-gpu"
"""Under this name, each heartbeat of a GPU worker says how many of its bytes are not on the GPU."""


class WorkerStatus(NamedTuple):
    """One worker, and the state of its memory, as the scheduler sees them."""

    address: str
    id: str
    """A restarted worker has a new one, even at the same address."""
    held: int
    """The bytes of its data that will outlast the runs now under way."""
    unmanaged: int
    """The bytes that its process has long held beside Dask's data."""
    is_stuck: bool
    """Whether it is paused for want of memory, with no task running that might free some."""


class ClusterStatus(NamedTuple):
    """The workers of a cluster at one moment."""

    workers: tuple[WorkerStatus, ...]
    """The workers that are running or paused."""
    is_restarting: bool
    """Whether a nanny is about to replace a dead worker."""

    @classmethod
    def of(cls, message: Any) -> "ClusterStatus":
        """Return the status that the scheduler plugin sent as plain tuples."""
        workers, is_restarting = message
        return cls(tuple(map(WorkerStatus._make, workers)), is_restarting)

    def has_all(self, ids: Iterable[str]) -> bool:
        """Return whether all the workers with these ids are there."""
        return {worker.id for worker in self.workers}.issuperset(ids)
