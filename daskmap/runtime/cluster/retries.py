"""Tells the user of lost workers, and stops a run that keeps losing them."""

import math
import warnings
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from distributed import Client

from daskmap.compiler.executable import CompiledPlan
from daskmap.errors import WorkerLost
from daskmap.lowering.graph import TaskId
from daskmap.program.box import Box
from daskmap.runtime.cluster.session import session_of
from daskmap.runtime.cluster.status import WorkerStatus

_MOST_KILLS = 3
_MOST_FRUITLESS = 6


def warn_of_lost_workers(client: Client, lost: Iterable[WorkerStatus]) -> None:
    """Once for each worker, however many runs and tensors it had a part in."""
    known = session_of(client).reported_losses
    if news := {worker.id: worker.address for worker in lost if worker.id not in known}:
        known.update(news)
        left = f"worker{'s' * (len(news) > 1)} {', '.join(news.values())} left the cluster"
        warnings.warn(f"{left}. daskmap is recomputing what was lost.", RuntimeWarning, stacklevel=2)


@dataclass(frozen=True, slots=True)
class SuspiciousTask:
    """A task that was with a worker when it died."""

    description: str
    plan: object
    key: Hashable
    """Unique within its plan."""
    box: Box = ()
    chunks_written: int = 0

    def may_be(self, other: "SuspiciousTask") -> bool:
        if self.plan is other.plan:
            return self.key == other.key
        # A new plan has other tasks, but the one to blame covers the same point of the same step.
        overlap = all(a.start < b.stop and b.start < a.stop for a, b in zip(self.box, other.box, strict=False))
        return (self.description, self.chunks_written) == (other.description, other.chunks_written) and overlap


def planned_suspect(plan: CompiledPlan, number: TaskId, chunks_written: int) -> SuspiciousTask:
    task = plan.graph.tasks[number]
    description = f"{task.name} task of {plan.streamed_program.describe(task.phase.step)}"
    return SuspiciousTask(description, plan.graph, number, getattr(task.work, "box", ()), chunks_written)


class RetryPolicy:
    def __init__(self) -> None:
        self._deaths: list[Collection[SuspiciousTask]] = []
        self._fewest_tasks, self._fruitless = math.inf, 0

    def add(self, suspects: Collection[SuspiciousTask], task_count: int) -> None:
        """After an attempt of that many tasks has failed. Raises if there should be no other."""
        self._deaths.append(suspects)
        for suspect in suspects:
            if sum(any(map(suspect.may_be, death)) for death in self._deaths) >= _MOST_KILLS:
                raise WorkerLost(
                    f"{_MOST_KILLS} workers died in turn during the same {suspect.description}, so the run is stopped. "
                    "Their logs may say why. If they ran out of memory, pass a lower memory=."
                )
        self._fruitless = 0 if task_count < self._fewest_tasks else self._fruitless + 1
        self._fewest_tasks = min(self._fewest_tasks, task_count)
        if self._fruitless >= _MOST_FRUITLESS:
            raise WorkerLost(
                f"the run lost workers or data {self._fruitless} times in a row, and came no further. "
                "The workers' logs may say why, such as that they ran out of memory."
            )
