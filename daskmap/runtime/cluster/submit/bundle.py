"""A short program on one device, as one task. Each step would otherwise wait some 5 ms to hear from the scheduler."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from daskmap.compiler.executable import CompiledPlan
from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import Compute, Pick, TaskGraph, TaskId, Token
from daskmap.program.op import Primitive
from daskmap.runtime.interpreter import Binder, Instruction, execute_in_order

_FEWEST_KERNELS = 3
_MOST_SECONDS = 0.5
"""A program predicted to take longer is not bundled, since a task cannot be interrupted, and shows no progress."""


def can_bundle(plan: CompiledPlan) -> bool:
    """Return whether the plan is short and stays on one device. Users' functions and files take an unknown time."""
    tasks = [task for task in plan.graph.tasks if not task.is_given]
    return (
        len({task.device for task in tasks}) == 1
        and sum(isinstance(task.work, Compute) for task in tasks) >= _FEWEST_KERNELS
        and all(isinstance(task.work, Compute | Assembly | Pick | Token) for task in tasks)
        and not any(step.op.primitive is Primitive.APPLY for step in plan.program.steps)
        and sum(cost.compute_seconds for cost in plan.schedule.costs) < _MOST_SECONDS
    )


@dataclass(frozen=True, slots=True)
class Bundle:
    """The function of that one task. It takes the values of the `given` tasks, and gives those of the `wanted` ones."""

    given: tuple[TaskId, ...]
    instructions: tuple[Instruction, ...]
    wanted: frozenset[TaskId]

    @classmethod
    def of(cls, graph: TaskGraph, binder: Binder, wanted: Collection[TaskId]) -> "Bundle":
        instructions = tuple(binder.bind(number, task) for number, task in enumerate(graph.tasks) if not task.is_given)
        read = dict.fromkeys(number for instruction in instructions for number in instruction.inputs)
        given = tuple(number for number in read if graph.tasks[number].is_given)
        return cls(given, instructions, frozenset(number for number in wanted if not graph.tasks[number].is_given))

    def __call__(self, gpu: bool, threads: int, *arguments: Any) -> dict[TaskId, Any]:
        values = dict(zip(self.given, arguments, strict=True))
        execute_in_order(self.instructions, values, self.wanted, gpu, threads)
        return values
