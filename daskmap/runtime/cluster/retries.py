"""Tells the user of lost workers, and stops a run that keeps losing them.

A task that has ended is not blamed for a later death. Dask itself runs what the chunks of a lazy dask.array share, and
may try that on one more worker than is allowed here. A `Run`'s measured bytes are those of its last attempt.
"""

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

_MAX_KILLS = 3
"""A run stops once this many workers have died during the same task."""
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 6


def warn_of_lost_workers(client: Client, lost: Iterable[WorkerStatus]) -> None:
    """Warn once of each lost worker, however many runs and tensors it had a part in."""
    reported = session_of(client).reported_losses
    if addresses := {worker.id: worker.address for worker in lost if worker.id not in reported}:
        reported.update(addresses)
        noun = "workers" if len(addresses) > 1 else "worker"
        left = f"{noun} {', '.join(addresses.values())} left the cluster"
        warnings.warn(f"{left}. daskmap is recomputing what was lost.", RuntimeWarning, stacklevel=2)


@dataclass(frozen=True, slots=True)
class SuspiciousTask:
    """A task that was with a worker when it died."""

    description: str
    plan: object
    key: Hashable
    """It tells the task from the others of its plan."""
    role: Hashable
    """What it does in its program, whatever the plan: its kind of work and its step, or its key in a user's graph."""
    box: Box = ()
    chunks_written: int = 0

    def matches(self, other: "SuspiciousTask") -> bool:
        """Return whether the two may be the same work, in two attempts."""
        if other is UNKNOWN_TASK:
            return True
        if self.plan is other.plan:
            return self.key == other.key
        # A new plan has other tasks, but the one to blame covers the same point of the same step.
        if self.role != other.role or self.chunks_written != other.chunks_written:
            return False
        axes = zip(self.box, other.box, strict=False)
        return all(a.start < b.stop and b.start < a.stop for a, b in axes)


UNKNOWN_TASK = SuspiciousTask("task", plan=None, key=None, role=None)
"""Stands for any task of the graph. Workers say what they are running only once one has died."""


def planned_suspect(plan: CompiledPlan, number: TaskId, chunks_written: int) -> SuspiciousTask:
    """Return the SuspiciousTask for one task of a plan's graph."""
    task = plan.graph.tasks[number]
    description = f"{task.name} task of {plan.streamed_program.describe(task.phase.step)}"
    box = getattr(task.work, "box", ())
    role = type(task.work).__name__, task.destination is None, task.phase.step
    return SuspiciousTask(description, plan.graph, number, role, box, chunks_written)


def deadly_task_error(deaths: int, task: str) -> WorkerLost:
    return WorkerLost(
        f"{deaths} workers died in turn during the same {task}, so the run is stopped. "
        "Their logs may say why. If they ran out of memory, pass a lower memory=."
    )


class RetryPolicy:
    """Decides whether a run gets another attempt. It gets none if a task keeps killing workers, or if it stalls."""

    def __init__(self) -> None:
        self._deaths: list[Collection[SuspiciousTask]] = []
        self._fewest_tasks = math.inf
        self._attempts_without_progress = 0

    @property
    def has_seen_a_death(self) -> bool:
        return bool(self._deaths)

    def add(self, suspects: Collection[SuspiciousTask] | None, task_count: int) -> None:
        """Record the failure of an attempt of so many tasks. Raises `WorkerLost` if there should be no other.

        `suspects` is None unless a worker died.
        """
        if suspects is not None:
            self._deaths.append(suspects)
        for suspect in suspects or ():
            if sum(any(map(suspect.matches, death)) for death in self._deaths) >= _MAX_KILLS:
                raise deadly_task_error(_MAX_KILLS, suspect.description)
        if task_count < self._fewest_tasks:
            self._fewest_tasks = task_count
            self._attempts_without_progress = 0
        else:
            self._attempts_without_progress += 1
        if self._attempts_without_progress >= _MAX_ATTEMPTS_WITHOUT_PROGRESS:
            raise WorkerLost(
                f"the run lost workers or data {self._attempts_without_progress} times in a row, and came no further. "
                "The workers' logs may say why, such as that they ran out of memory or cannot reach each other."
            )
