"""What the devices saw of a run: which tasks they ran and when, what they received, and what they held."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from daskmap.kernels.arrays import owner
from daskmap.lowering.graph import Compute, Resident, TaskGraph, TaskId, Token
from daskmap.topology import Device, Topology


@dataclass
class WorkerTrace:
    """Of one device."""

    ran: set[TaskId] = field(default_factory=set)
    received: Counter[TaskId] = field(default_factory=Counter)
    times: dict[TaskId, tuple[float, float]] = field(default_factory=dict)
    """When it began and ended each task that it ran, and each that it received."""
    peak_bytes: int = 0
    _blocks: dict[Hashable, list[tuple[int, int]]] = field(default_factory=dict)
    _users: Counter[tuple[int, int]] = field(default_factory=Counter)
    _bytes: int = 0

    def hold(self, key: Hashable, value: Any) -> None:
        """Count a task's result, which may be a tuple of arrays. Views of one block of memory count once."""
        if key in self._blocks:
            return
        arrays = value if isinstance(value, tuple) else (value,)
        self._blocks[key] = [owner(array) for array in arrays if hasattr(array, "nbytes")]
        for block in self._blocks[key]:
            self._users[block] += 1
            self._bytes += block[1] * (self._users[block] == 1)
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    def drop(self, key: Hashable) -> None:
        for block in self._blocks.pop(key, ()):
            self._users[block] -= 1
            self._bytes -= block[1] * (self._users[block] == 0)


class Activity(Enum):
    KERNEL = "kernels"
    OTHER = "loading, cutting, joining and storing"
    RECEIVING = "receiving"


class Busy(NamedTuple):
    device: Device
    activity: Activity
    start: float
    stop: float


@dataclass(frozen=True, slots=True)
class Measurement:
    inter_node_bytes: int
    intra_node_bytes: int
    peak_bytes: int
    misplaced_tasks: int
    devices_used: int
    spans: tuple[Busy, ...]


def measure(traces: Mapping[Device, WorkerTrace], graph: TaskGraph, topology: Topology) -> Measurement:
    ran_on = {task: device for device, trace in traces.items() for task in trace.ran}
    moved = Counter[bool]()
    for device, trace in traces.items():
        for task, nbytes in trace.received.items():
            source = ran_on.get(task, graph.tasks[task].device)
            moved[topology.node_of[source] != topology.node_of[device]] += nbytes
    planned = ((n, task) for n, task in enumerate(graph.tasks) if not task.is_given)

    def activity(trace: WorkerTrace, number: TaskId) -> Activity:
        own = Activity.KERNEL if isinstance(graph.tasks[number].work, Compute) else Activity.OTHER
        return own if number in trace.ran else Activity.RECEIVING

    spans = (
        Busy(device, activity(trace, number), *times)
        for device, trace in traces.items()
        for number, times in trace.times.items()
        if not isinstance(graph.tasks[number].work, Token | Resident)
    )
    return Measurement(
        inter_node_bytes=moved[True],
        intra_node_bytes=moved[False],
        peak_bytes=max((trace.peak_bytes for trace in traces.values()), default=0),
        misplaced_tasks=sum(ran_on.get(number) != task.device for number, task in planned),
        devices_used=len({d for task, d in ran_on.items() if isinstance(graph.tasks[task].work, Compute)}),
        spans=tuple(spans),
    )
