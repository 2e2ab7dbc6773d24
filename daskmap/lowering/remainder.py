"""What is left of a task graph that was cut short, on the devices that are left."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from daskmap.lowering.graph import Compute, Done, Phase, Task, TaskGraph, TaskId
from daskmap.mapping.schedule import Schedule
from daskmap.topology import Device


def remainder(
    graph: TaskGraph, kept: Mapping[TaskId, Device], written: Collection[TaskId], rank_to_device: Sequence[Device]
) -> TaskGraph:
    """Return the graph of the tasks yet to run. They keep their numbers and boxes, so the results keep their bits.

    `kept` says where the surviving tiles lie, and `written` which stores are done. The graph's device
    numbers are ranks, and `rank_to_device` says which device now does the work of each. A task that is not needed is
    `Done`, like one that is kept. A loop that is needed at all runs again in full, from its first state.
    """
    needed = {*graph.stores, *graph.result_tasks}
    finished = {*kept, *written}
    loops_by_end = {loop.tasks[-1]: loop for loop in reversed(graph.loops)}  # The outermost of those that end there.
    tasks: list[Task] = []
    for number, task in reversed(list(enumerate(graph.tasks))):
        if loop := loops_by_end.get(number):
            states = {carry.state for carry in loop.carries}
            if any(state in needed and state not in finished for state in states):
                needed.update(loop.tasks, states, *loop.tests)
                finished -= states
        device = rank_to_device[task.device]
        if number in needed and number not in finished:
            after = tuple(each for each in task.after if each not in written)
            needed.update(task.inputs, after)
            destination = None if task.destination is None else rank_to_device[task.destination]
            tasks.append(replace(task, device=device, destination=destination, after=after))
        else:
            tasks.append(Task(task.name, kept.get(number, device), task.phase, Done()))
    tasks.reverse()
    loops = tuple(loop for loop in graph.loops if loop.tasks.start in needed)
    return replace(graph, tasks=tuple(tasks), loops=loops)


def kept_in_use(rest: TaskGraph, kept: Collection[TaskId]) -> set[TaskId]:
    """Return those of the kept tasks whose results the rest of the graph reads or returns."""
    used = rest.result_tasks.union(*(task.inputs for task in rest.tasks))
    used.update(*(test for loop in rest.loops for test in loop.tests))
    return {number for number in used.intersection(kept) if rest.tasks[number].is_given}


def peak_bytes(graph: TaskGraph, rest: TaskGraph, schedule: Schedule, sizes: Mapping[TaskId, int]) -> int:
    """Return a bound on the memory that the fullest device needs to run the rest of the graph.

    A device needs the plan's peak for each rank that it fills. On top of that come the kept results, of these `sizes`,
    that it holds earlier than the plan would, or for a rank that it does not fill.
    """
    ranks: dict[Device, set[Device]] = {}
    starts: dict[Device, Phase] = {}
    for planned, task in zip(graph.tasks, rest.tasks, strict=False):
        if not isinstance(task.work, Done):
            ranks.setdefault(task.device, set()).add(planned.device)
        if not task.is_given:
            starts.setdefault(task.device, task.phase)
    peaks = Counter({device: len(filled) * schedule.peak_bytes for device, filled in ranks.items()})
    results = rest.result_tasks
    for number in kept_in_use(rest, sizes):
        task = rest.tasks[number]
        start = starts.get(task.device, task.phase)
        is_due = task.phase.step <= start.step if number in results else task.phase <= start
        if not is_due or graph.tasks[number].device not in ranks.get(task.device, ()):
            peaks[task.device] += sizes[number]
    return max(peaks.values(), default=0)


def seconds(rest: TaskGraph, schedule: Schedule) -> float:
    """Predict the time of the rest, from the share of each step's kernels that its busiest device has yet to run."""
    computes = (task for task in rest.tasks if isinstance(task.work, Compute))
    kernels = Counter((task.phase.step, task.device) for task in computes)
    rounds_left: dict[int, int] = {}
    for (step, _), count in kernels.items():
        rounds_left[step] = max(rounds_left.get(step, 0), count)
    most_kernels = schedule.most_kernels
    return sum(schedule.costs[step].seconds * count / most_kernels[step] for step, count in rounds_left.items())
