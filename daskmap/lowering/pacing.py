"""Makes a task graph keep to the plan's order, and so to its memory.

Dask starts every pinned task that it can, and frees a result only when its readers have finished, wherever they
run. So a device starts a phase only when its earlier tasks have run, and other devices have used what it sent.
"""

import itertools
from collections import defaultdict
from dataclasses import replace

from daskmap.kernels.assembly import Assembly
from daskmap.lowering.graph import Phase, Store, Task, TaskGraph, TaskId, Token
from daskmap.mapping.routes import FAN_OUT
from daskmap.topology import Device

_FEW = 3
"""Tasks wait for up to this many tokens directly. More are first joined into one, which saves edges but takes a hop."""

DevicePhase = tuple[Device, Phase]
"""The tasks of one device in one phase."""


def add_control_deps(graph: TaskGraph, prefetch_bytes: int) -> TaskGraph:
    """Return the graph with the edges and tokens that hold each task back until its phase.

    Each device may hold `prefetch_bytes` of small pieces early, since a relay takes tens of milliseconds.
    """
    pacer = _Pacer(graph, prefetch_bytes)
    numbers = (number for number, task in enumerate(graph.tasks) if not task.is_given)
    for _, group in itertools.groupby(numbers, lambda number: graph.tasks[number].phase):
        pacer.pace(list(group))
    sinks = pacer.sinks()
    return replace(graph, tasks=tuple(pacer.tasks), sinks=sinks)


class _Pacer:
    def __init__(self, graph: TaskGraph, prefetch_bytes: int) -> None:
        self.tasks, self._graph = list(graph.tasks), graph
        self._prefetch_bytes: defaultdict[Device, int] = defaultdict(lambda: prefetch_bytes)
        self._early: set[TaskId] = set()
        self._awaited: defaultdict[Device, dict[DevicePhase, None]] = defaultdict(dict)
        """The phases, its own or other devices', that must end before a device goes on."""
        self._last: defaultdict[DevicePhase, dict[TaskId, None]] = defaultdict(dict)
        """The tasks of each device's phase that no other task of it reads."""
        self._ends: dict[DevicePhase, TaskId] = {}

    def pace(self, phase: list[TaskId]) -> None:
        control_deps: dict[Device, tuple[TaskId, ...]] = {}
        behind_gate: set[TaskId] = set()
        for number in phase:
            task = self.tasks[number]
            if self._goes_early(task):
                self._early.add(number)
                continue
            is_held_back = any(each in behind_gate and self.tasks[each].device == task.device for each in task.inputs)
            if not is_held_back and not self._follows_all(task):
                if task.device not in control_deps:
                    control_deps[task.device] = self._gate(task)
                self.tasks[number] = replace(task, control_deps=control_deps[task.device])
            behind_gate.add(number)
        for number in behind_gate:
            self._awaited[self.tasks[number].device].clear()
        for number in phase:
            self._note(number)

    def sinks(self) -> tuple[TaskId, ...]:
        graph = self._graph
        used = {each for task in graph.tasks for each in task.inputs + task.after}
        used |= graph.result_tasks
        unused: defaultdict[Device, dict[DevicePhase, None]] = defaultdict(dict)
        for number, task in enumerate(graph.tasks):
            if number not in used and not task.is_given:
                unused[task.device][task.device, task.phase] = None
        return tuple(self._token(*max(phases), tuple(map(self._end, phases))) for phases in unused.values())

    def _goes_early(self, task: Task) -> bool:
        is_transfer = task.destination is not None or task.is_relay
        if not is_transfer or not isinstance(task.work, Assembly):
            return False
        size = task.work.nbytes
        devices = (task.device,) if task.destination is None else (task.device, task.destination)
        if is_small := all(2 * FAN_OUT * size <= self._prefetch_bytes[device] for device in devices):
            for device in devices:
                self._prefetch_bytes[device] -= size
        return is_small

    def _follows_all(self, task: Task) -> bool:
        """Return whether the task reads every task that its gate would wait for, and so needs no gate."""
        return all(
            each in task.inputs for device_phase in self._awaited[task.device] for each in self._last[device_phase]
        )

    def _gate(self, task: Task) -> tuple[TaskId, ...]:
        ends = tuple(map(self._end, self._awaited[task.device]))
        return ends if len(ends) <= _FEW else (self._token(task.device, task.phase, ends),)

    def _note(self, number: TaskId) -> None:
        task = self.tasks[number]
        device_phase = task.device, task.phase
        self._awaited[task.device][device_phase] = self._last[device_phase][number] = None
        for each in task.inputs:
            self._last[device_phase].pop(each, None)
            if self.tasks[each].destination is not None and each not in self._early:
                self._awaited[self.tasks[each].device][device_phase] = None

    def _end(self, device_phase: DevicePhase) -> TaskId:
        """Return a task that ends with a device's phase and has no result.

        Waiting for a task that has a result would keep that result alive, so a token follows such tasks.
        """
        if device_phase not in self._ends:
            first, *others = last = tuple(self._last[device_phase])
            is_empty = not others and isinstance(self.tasks[first].work, Store | Token)
            self._ends[device_phase] = first if is_empty else self._token(*device_phase, last)
        return self._ends[device_phase]

    def _token(self, device: Device, phase: Phase, control_deps: tuple[TaskId, ...]) -> TaskId:
        self.tasks.append(Task("token", device, phase, Token(), control_deps=control_deps))
        return len(self.tasks) - 1
