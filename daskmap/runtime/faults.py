"""Tells the user of lost workers, and stops a run that keeps losing them."""

import math
import warnings
import weakref
from collections.abc import Collection, Iterable

from distributed import Client

from daskmap.errors import WorkerLost
from daskmap.lowering.graph import TaskGraph, TaskId
from daskmap.program.box import Box
from daskmap.program.program import Program
from daskmap.runtime.steward import WorkerReport

_MOST_KILLS = 3
_MOST_FRUITLESS = 6

_mourned: weakref.WeakKeyDictionary[Client, set[str]] = weakref.WeakKeyDictionary()


def warn_of(client: Client, lost: Iterable[WorkerReport]) -> None:
    """Once for each worker, however many runs and tensors it had a part in."""
    known = _mourned.setdefault(client, set())
    if news := {worker.id: worker.address for worker in lost if worker.id not in known}:
        known.update(news)
        left = f"worker{'s' * (len(news) > 1)} {', '.join(news.values())} left the cluster"
        warnings.warn(f"{left}. daskmap is recomputing what was lost.", RuntimeWarning, stacklevel=2)


class Strikes:
    def __init__(self) -> None:
        self._deaths: list[list[tuple[tuple[str, str], Box]]] = []
        self._fewest_tasks, self._fruitless = math.inf, 0

    def add(self, program: Program, graph: TaskGraph, suspects: Collection[TaskId]) -> None:
        """After an attempt at `graph` has failed. Raises if there should be no other."""
        death: list[tuple[tuple[str, str], Box]] = []
        for task in (graph.tasks[number] for number in suspects):
            # A new plan has other tasks, but the one to blame covers the same point of the same step.
            kind, box = (task.name, program.steps[task.phase.step].op.label), getattr(task.work, "box", ())
            earlier = sum(any(kind == k and _overlap(box, b) for k, b in each) for each in self._deaths)
            if earlier + 1 >= _MOST_KILLS:
                raise WorkerLost(
                    f"{_MOST_KILLS} workers died in turn during the same {task.name} task of "
                    f"{program.describe(task.phase.step)}, so the run is stopped. Their logs may say why. "
                    "If they ran out of memory, pass a lower memory=."
                )
            death.append((kind, box))
        self._deaths.append(death)
        self._fruitless = 0 if graph.task_count < self._fewest_tasks else self._fruitless + 1
        self._fewest_tasks = min(self._fewest_tasks, graph.task_count)
        if self._fruitless >= _MOST_FRUITLESS:
            raise WorkerLost(f"the run lost workers or data {self._fruitless} times in a row, and came no further")


def _overlap(one: Box, other: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=False))
