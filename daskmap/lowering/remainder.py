"""What is left of a task graph that was cut short, on the devices that are left."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from daskmap.lowering.graph import Compute, Done, Phase, Task, TaskGraph, TaskId
from daskmap.lowering.pacing import add_control_deps
from daskmap.mapping.schedule import Schedule
from daskmap.topology import Device


def remainder(
    graph: TaskGraph,
    kept: Mapping[TaskId, Device],
    written: Collection[TaskId],
    seats: Sequence[Device],
    prefetch_bytes: int,
) -> TaskGraph:
    """Tasks keep their numbers and their boxes, so the results keep their bits.

    `kept` says where the surviving results of tasks lie, `written` which stores are done, and `seats` which device
    now does the work of each of the graph's. A task that is not needed is `Done`, like one that is kept.
    """
    needed = {*graph.stores, *graph.result_tasks}
    tasks: list[Task] = []
    for number, task in reversed(list(enumerate(graph.tasks))):
        if number in needed and number not in kept and number not in written:
            after = tuple(each for each in task.after if each not in written)
            needed.update(task.inputs, after)
            to = None if task.destination is None else seats[task.destination]
            tasks.append(replace(task, device=seats[task.device], destination=to, after=after, control_deps=()))
        else:
            tasks.append(Task(task.name, kept.get(number, seats[task.device]), task.phase, Done()))
    tasks.reverse()
    return add_control_deps(replace(graph, tasks=tuple(tasks)), prefetch_bytes)


def kept_in_use(rest: TaskGraph, kept: Collection[TaskId]) -> set[TaskId]:
    return rest.result_tasks.union(*(task.inputs for task in rest.tasks)).intersection(kept)


def peak_bytes(graph: TaskGraph, rest: TaskGraph, schedule: Schedule, sizes: Mapping[TaskId, int]) -> int:
    """A bound for the fullest device: the plan's for each seat that it fills, and the kept results that come early."""
    seats: dict[Device, set[Device]] = {}
    starts: dict[Device, Phase] = {}
    for planned, task in zip(graph.tasks, rest.tasks, strict=False):
        if not isinstance(task.work, Done):
            seats.setdefault(task.device, set()).add(planned.device)
        if not task.is_given:
            starts.setdefault(task.device, task.phase)
    peaks = Counter({device: len(own) * schedule.peak_bytes for device, own in seats.items()})
    results = rest.result_tasks
    for number in kept_in_use(rest, sizes):
        task = rest.tasks[number]
        start = starts.get(task.device, task.phase)
        is_due = task.phase.step <= start.step if number in results else task.phase <= start
        if not is_due or graph.tasks[number].device not in seats.get(task.device, ()):
            peaks[task.device] += sizes[number]
    return max(peaks.values(), default=0)


def seconds(rest: TaskGraph, schedule: Schedule) -> float:
    """Predicted, from the share of each step's kernels that its busiest device has yet to run."""
    kernels = Counter((task.phase.step, task.device) for task in rest.tasks if isinstance(task.work, Compute))
    most: dict[int, int] = {}
    for (step, _), count in kernels.items():
        most[step] = max(most.get(step, 0), count)
    return sum(
        schedule.costs[step].seconds * count / math.prod(schedule.mappings[step].rounds) for step, count in most.items()
    )
