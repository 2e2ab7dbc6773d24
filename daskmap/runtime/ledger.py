"""What the devices saw of a run: which tasks they ran, what they received, and what they held."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from daskmap.kernels.arrays import owner
from daskmap.lowering.graph import Compute, TaskGraph, TaskId
from daskmap.topology import Device, Topology


@dataclass
class Ledger:
    """Of one device."""

    ran: set[TaskId] = field(default_factory=set)
    received: Counter[TaskId] = field(default_factory=Counter)
    peak_bytes: int = 0
    _blocks: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    _users: Counter[tuple[int, int]] = field(default_factory=Counter)
    _bytes: int = 0

    def hold(self, key: Hashable, value: Any) -> None:
        """Views of one block of memory count once."""
        if hasattr(value, "nbytes") and key not in self._blocks:
            block = self._blocks[key] = owner(value)
            self._users[block] += 1
            self._bytes += block[1] * (self._users[block] == 1)
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    def drop(self, key: Hashable) -> None:
        if block := self._blocks.pop(key, None):
            self._users[block] -= 1
            self._bytes -= block[1] * (self._users[block] == 0)


@dataclass(frozen=True, slots=True)
class Measurement:
    inter_node_bytes: int
    intra_node_bytes: int
    peak_bytes: int
    misplaced_tasks: int
    devices_used: int


def measure(ledgers: Mapping[Device, Ledger], graph: TaskGraph, topology: Topology) -> Measurement:
    ran_on = {task: device for device, ledger in ledgers.items() for task in ledger.ran}
    moved = Counter[bool]()
    for device, ledger in ledgers.items():
        for task, nbytes in ledger.received.items():
            source = ran_on.get(task, graph.tasks[task].device)
            moved[topology.node_of[source] != topology.node_of[device]] += nbytes
    planned = ((n, task) for n, task in enumerate(graph.tasks) if not task.is_given)
    return Measurement(
        inter_node_bytes=moved[True],
        intra_node_bytes=moved[False],
        peak_bytes=max((ledger.peak_bytes for ledger in ledgers.values()), default=0),
        misplaced_tasks=sum(ran_on.get(number) != task.device for number, task in planned),
        devices_used=len({d for task, d in ran_on.items() if isinstance(graph.tasks[task].work, Compute)}),
    )
