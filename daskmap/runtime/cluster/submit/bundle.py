"""A short program on one device, as one task. Each step would otherwise wait some 5 ms to hear from the scheduler."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import get_worker

from daskmap.compiler.executable import CompiledPlan
from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import Compute, Pick, TaskGraph, TaskId, Token
from daskmap.program.op import Primitive
from daskmap.program.values import Origin
from daskmap.runtime.cluster.keys import profiler_name
from daskmap.runtime.interpreter import Binder, Instruction, execute_in_order

_MIN_KERNELS = 3
_MAX_SECONDS = 0.5
"""A program predicted to take longer is not bundled, since a task cannot be interrupted, and shows no progress."""
_MAX_EXCESS_BYTES = 4 << 20
"""How far a bundle may pass the plan's peak, by holding uploads after their last use."""


def can_bundle(plan: CompiledPlan) -> bool:
    """Return whether the plan is short and stays on one device. Users' functions and files take an unknown time."""
    tasks = [task for task in plan.graph.tasks if not task.is_given]
    return (
        len({task.device for task in tasks}) == 1
        and sum(isinstance(task.work, Compute) for task in tasks) >= _MIN_KERNELS
        and all(isinstance(task.work, Compute | Assembly | Pick | Token) for task in tasks)
        and not any(step.op.primitive is Primitive.APPLY for step in plan.program.steps)
        and sum(cost.compute_seconds for cost in plan.schedule.costs) < _MAX_SECONDS
        and _can_hold_uploads_to_the_end(plan)
    )


def _can_hold_uploads_to_the_end(plan: CompiledPlan) -> bool:
    """Dask frees a task's inputs only when it ends, whereas the plan frees an upload after its last use."""
    program = plan.program
    uploads = [tensor for tensor, variable in enumerate(program.tensors) if variable.origin is Origin.CLIENT]
    freed_after = [0] * len(program.steps)
    for tensor in set(uploads) - set(program.results):
        freed_after[program.uses[tensor][-1].step] += program.tensors[tensor].nbytes
    overstaying_bytes = 0
    for cost, freed in zip(plan.schedule.costs, freed_after, strict=True):
        if cost.peak_bytes + overstaying_bytes > plan.schedule.peak_bytes + _MAX_EXCESS_BYTES:
            return False
        overstaying_bytes += freed
    return True


@dataclass(frozen=True, slots=True)
class Bundle:
    """The function of that one task. It takes the values of the `given` tasks, and gives those of the `wanted` ones."""

    run: str
    given: tuple[TaskId, ...]
    instructions: tuple[Instruction, ...]
    wanted: frozenset[TaskId]

    @classmethod
    def of(cls, run: str, graph: TaskGraph, binder: Binder, wanted: Collection[TaskId]) -> "Bundle":
        instructions = tuple(binder.bind(number, task) for number, task in enumerate(graph.tasks) if not task.is_given)
        read = dict.fromkeys(number for instruction in instructions for number in instruction.inputs)
        given = tuple(number for number in read if graph.tasks[number].is_given)
        computed = frozenset(number for number in wanted if not graph.tasks[number].is_given)
        return cls(run, given, instructions, computed)

    def __call__(self, gpu: bool, threads: int, *arguments: Any) -> dict[TaskId, Any]:
        values = dict(zip(self.given, arguments, strict=True))
        profiler: Any = get_worker().plugins.get(profiler_name(self.run))
        observer = partial(profiler.record_bundled, values) if profiler else None
        execute_in_order(self.instructions, values, self.wanted, gpu, threads, observer=observer)
        return values
