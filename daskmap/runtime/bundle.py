"""A short program on one device, as one task. Each step would otherwise wait some 5 ms to hear from the scheduler."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from daskmap.kernels.apply import Apply
from daskmap.kernels.assembly import Assembly
from daskmap.kernels.linalg import Lapack
from daskmap.lowering.graph import Compute, Pick, TaskGraph, TaskId, Token
from daskmap.program.lifetimes import last_uses
from daskmap.runtime.actions import Call, Calls, perform
from daskmap.runtime.backend import Work

_FEWEST = 3
_SHORT = 0.5
"""Predicted seconds. A task cannot be interrupted, and shows no progress."""


def can_bundle(work: Work) -> bool:
    """Users' functions and files take an unknown time."""
    tasks = [task for task in work.graph.tasks if not task.is_given]
    kernels = (step.op.kernel for step in work.whole.steps)
    return (
        len({task.device for task in tasks}) == 1
        and sum(isinstance(task.work, Compute) for task in tasks) >= _FEWEST
        and all(isinstance(task.work, Compute | Assembly | Pick | Token) for task in tasks)
        and not any(isinstance(kernel, Apply) and not isinstance(kernel.function, Lapack) for kernel in kernels)
        and sum(cost.compute_seconds for cost in work.schedule.costs) < _SHORT
    )


@dataclass(frozen=True, slots=True)
class Bundle:
    given: tuple[TaskId, ...]
    tasks: tuple[tuple[TaskId, Call, tuple[TaskId, ...]], ...]
    """Each with its inputs."""
    wanted: frozenset[TaskId]

    @classmethod
    def of(cls, graph: TaskGraph, calls: Calls, wanted: Collection[TaskId]) -> "Bundle":
        tasks = tuple((n, calls.of(task), task.inputs) for n, task in enumerate(graph.tasks) if not task.is_given)
        given = {each: None for *_, inputs in tasks for each in inputs if graph.tasks[each].is_given}
        return cls(tuple(given), tasks, frozenset(n for n in wanted if not graph.tasks[n].is_given))

    def __call__(self, gpu: bool, threads: int, *arguments: Any) -> dict[TaskId, Any]:
        values = dict(zip(self.given, arguments, strict=True))
        spent = last_uses([(*inputs, number) for number, _, inputs in self.tasks], self.wanted)
        for (number, call, inputs), dropped in zip(self.tasks, spent, strict=True):
            values[number] = perform(call.action, call.step, gpu, threads, len(inputs), *map(values.get, inputs))
            for each in dropped:
                del values[each]
        return values
