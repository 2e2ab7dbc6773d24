"""What the devices saw of a run: which tasks they ran and when, what they received, and what they held."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from daskmap.kernels.arrays import CACHE_LINE, allocation_of, on_gpu
from daskmap.lowering.graph import Barrier, Compute, TaskGraph, TaskId
from daskmap.topology import Device, Topology

_MAX_EARLIER_TIMES = 2000
"""A device's timeline has so many tasks of the first trips of loops, and then only those of the last trip."""


def read_clock() -> float:
    """Return the time for a trace. It is the time of day, on which the hosts of a cluster usually agree."""
    return time.time()


@dataclass
class WorkerTrace:
    """What one device ran, received and held during a run."""

    ran: set[TaskId] = field(default_factory=set)
    received: Counter[TaskId] = field(default_factory=Counter)
    """The bytes of each task's result that came from another device."""
    times: dict[TaskId, tuple[float, float]] = field(default_factory=dict)
    """When it began and ended each task that it ran, and each that it received."""
    earlier_times: list[tuple[TaskId, tuple[float, float]]] = field(default_factory=list)
    """The entries of `times` that a later trip of a loop replaced."""
    peak_bytes: int = 0
    is_gpu: bool = False
    """Whether the device is a GPU. Copies on its host, on their way in or out, then take none of its memory."""
    _blocks: dict[Hashable, list[int]] = field(default_factory=dict)
    """For each result that is held, the block of memory behind each of its arrays."""
    _sizes: dict[int, int] = field(default_factory=dict)
    _users: Counter[int] = field(default_factory=Counter)
    _bytes: int = 0

    def record(self, number: TaskId, start: float, stop: float) -> None:
        """Note that a task ran here, at these times of this process's clock."""
        self.ran.add(number)
        self._set_times(number, start, stop)

    def record_arrival(self, number: TaskId, nbytes: int, sent: float, arrived: float) -> None:
        """Note that a piece came from another device. `sent` is by that device's clock."""
        self.received[number] += nbytes
        self._set_times(number, sent, arrived)

    def _set_times(self, number: TaskId, start: float, stop: float) -> None:
        if number in self.times and len(self.earlier_times) < _MAX_EARLIER_TIMES:
            self.earlier_times.append((number, self.times[number]))
        self.times[number] = start, stop

    def hold(self, key: Hashable, value: Any) -> None:
        """Count a task's result, which may be a tuple of arrays. Views of one block of memory count once."""
        if key in self._blocks:
            return
        arrays = value if isinstance(value, tuple) else (value,)
        on_device = [array for array in arrays if hasattr(array, "nbytes")]
        if self.is_gpu:
            on_device = list(filter(on_gpu, on_device))
        self._blocks[key] = []
        for array in on_device:
            block, size = allocation_of(array)
            self._blocks[key].append(block)
            self._users[block] += 1
            if block not in self._sizes:
                # The padding that aligns an array is like its header: neither a plan nor a run counts it.
                is_padded = size == array.nbytes + CACHE_LINE
                self._sizes[block] = array.nbytes if is_padded else size
                self._bytes += self._sizes[block]
        self.peak_bytes = max(self.peak_bytes, self._bytes)

    def drop(self, key: Hashable) -> None:
        """Stop counting a task's result."""
        for block in self._blocks.pop(key, ()):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._bytes -= self._sizes.pop(block)


class Activity(Enum):
    """What a device can be busy with. The values are the words that reports use."""

    KERNEL = "kernels"
    OTHER = "loading, cutting, joining and storing"
    RECEIVING = "receiving"


class BusyInterval(NamedTuple):
    """An interval of time that a device spent on one activity."""

    device: Device
    activity: Activity
    start: float
    stop: float


@dataclass(frozen=True, slots=True)
class Measurement:
    """What a measured run did, to be set beside what its plan predicted."""

    inter_node_bytes: int
    intra_node_bytes: int
    peak_bytes: int
    misplaced_tasks: int
    devices_used: int
    timeline: tuple[BusyInterval, ...]


def measure(
    traces: Mapping[Device, WorkerTrace], graph: TaskGraph, topology: Topology, clock_offsets: Mapping[Device, float]
) -> Measurement:
    """Return the Measurement of a run, from the traces of its devices.

    `clock_offsets` has the seconds to add to a device's times, if its clock is not this process's.
    """
    ran_on = {task: device for device, trace in traces.items() for task in trace.ran}

    def device_of(number: TaskId) -> Device:
        """Return the device that ran a task. For a transfer, that is its sender."""
        return ran_on.get(number, graph.tasks[number].device)

    inter_node_bytes = intra_node_bytes = 0
    for device, trace in traces.items():
        for task, nbytes in trace.received.items():
            if task in graph.announcements:
                continue
            if topology.node_of[device_of(task)] == topology.node_of[device]:
                intra_node_bytes += nbytes
            else:
                inter_node_bytes += nbytes
    planned_on = {number: task.device for number, task in enumerate(graph.tasks) if not task.is_given}
    for loop in graph.loops:
        if loop.tests and not any(number in ran_on for number in loop.tasks):  # It made no trip.
            planned_on = {number: device for number, device in planned_on.items() if number not in loop.tasks}
    kernels = (number for number in ran_on if isinstance(graph.tasks[number].work, Compute))

    def interval(device: Device, number: TaskId, start: float, stop: float) -> BusyInterval:
        started_on = device_of(number)
        start += clock_offsets.get(started_on, 0.0)
        stop += clock_offsets.get(device, 0.0)
        if started_on != device:
            activity = Activity.RECEIVING
        else:
            activity = Activity.KERNEL if isinstance(graph.tasks[number].work, Compute) else Activity.OTHER
        return BusyInterval(device, activity, min(start, stop), stop)

    timeline = (
        interval(device, number, *times)
        for device, trace in traces.items()
        for number, times in (*trace.earlier_times, *trace.times.items())
        if not isinstance(graph.tasks[number].work, Barrier)
    )
    return Measurement(
        inter_node_bytes=inter_node_bytes,
        intra_node_bytes=intra_node_bytes,
        peak_bytes=max((trace.peak_bytes for trace in traces.values()), default=0),
        misplaced_tasks=sum(ran_on.get(number) != device for number, device in planned_on.items()),
        devices_used=len({ran_on[number] for number in kernels}),
        timeline=tuple(timeline),
    )
