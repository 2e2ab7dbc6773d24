"""What the steward reports of a cluster's workers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

OFF_GPU_METRIC = "daskmap-off-gpu"
"""Under this name, each heartbeat of a GPU worker says how many of its bytes are not on the GPU."""


class WorkerStatus(NamedTuple):
    address: str
    id: str
    """A restarted worker has a new one, even at the same address."""
    held: int
    """Bytes of data that outlast the runs now under way."""
    unmanaged: int
    is_stuck: bool
    """Paused for want of memory, with no task running that might free some."""


class ClusterStatus(NamedTuple):
    workers: tuple[WorkerStatus, ...]
    """Those that take tasks."""
    is_restarting: bool
    """Whether a nanny is about to bring another."""

    @classmethod
    def of(cls, message: Any) -> "ClusterStatus":
        """It travels as plain tuples."""
        workers, is_restarting = message
        return cls(tuple(map(WorkerStatus._make, workers)), is_restarting)

    def has_all(self, ids: Iterable[str]) -> bool:
        return {worker.id for worker in self.workers}.issuperset(ids)
