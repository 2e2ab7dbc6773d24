"""What a step costs that follows tiles. Its boxes are listed, so its time and its memory are counted device by device.

Such a step has one round. Each device is sent all that its boxes read, and starts on those for which it has everything.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from daskmap.mapping.cost.chains import chain_cost_of_box
from daskmap.mapping.cost.local import flop_rate_of
from daskmap.mapping.routes import find_routes
from daskmap.program.access import project
from daskmap.program.box import Box, shape_of, volume
from daskmap.program.layout import Layout
from daskmap.program.program import Program, Step, Variable
from daskmap.topology import Device, Topology
from daskmap.transforms.following import (
    OperandPart,
    choose_holders,
    devices_of,
    group_devices,
    operand_parts,
    parallel_indices,
    readers_of,
)

_Hop = tuple[Device, Device, int]
"""A sender, a receiver and the bytes of a piece."""


class _Links:
    """The bytes and messages that some hops put on each link."""

    def __init__(self, topology: Topology, hops: Iterable[_Hop]) -> None:
        rates = topology.rates
        node_of = topology.node_of
        self.sent = [0] * topology.devices
        self.received = [0] * topology.devices
        self.messages = [0] * topology.devices
        left_node = [0] * len(topology.node_sizes)
        entered_node = [0] * len(topology.node_sizes)
        for sender, receiver, nbytes in hops:
            self.sent[sender] += nbytes
            self.received[receiver] += nbytes
            self.messages[receiver] += 1
            if node_of[sender] != node_of[receiver]:
                left_node[node_of[sender]] += nbytes
                entered_node[node_of[receiver]] += nbytes

        self.inter_node_bytes = sum(entered_node)
        self.intra_node_bytes = sum(self.received) - self.inter_node_bytes
        device_bytes = max(self.sent + self.received)
        node_bytes = max(left_node + entered_node)
        link_seconds = device_bytes / rates.intra_node_bandwidth + node_bytes / rates.inter_node_bandwidth
        cutting_seconds = 2 * max(self.sent) / rates.memory_bandwidth
        self.seconds = link_seconds + cutting_seconds + (rates.latency if device_bytes else 0.0)
        device_idle_seconds = device_bytes * rates.idle_seconds_per_byte(rates.intra_node_bandwidth)
        self.idle_seconds = device_idle_seconds + node_bytes * rates.idle_seconds_per_byte(rates.inter_node_bandwidth)
        """The part of `seconds` in which a device could compute."""


@dataclass(frozen=True, slots=True)
class FollowingCost:
    """The cost of a step's boxes, with the gathers of the operands whose layouts are settled, but not its launch."""

    totals: dict[str, float]
    """What it adds to each field of `StepCost`."""
    busy_seconds: float
    """The time of all the devices' kernels and transfers together."""
    devices_used: int
    buffer_bytes: list[int]
    result_bytes: list[int]
    """These two have an entry for each device."""
    in_flight_bytes: int

    @property
    def seconds(self) -> float:
        return self.totals["compute_seconds"] + self.totals["transfer_seconds"] + self.totals["overhead_seconds"]


def step_alone(step: Step, variables: Sequence[Variable]) -> Program:
    """Return a program of just this step. Equal steps of any programs then share what is worked out for it."""
    tensors = list(dict.fromkeys(step.tensors))
    inputs = tuple(map(tensors.index, step.inputs))
    outputs = tuple(map(tensors.index, step.outputs))
    own_variables = tuple(variables[tensor] for tensor in tensors)
    return Program(own_variables, (Step(step.op.structure(), inputs, outputs),), outputs)


@lru_cache(maxsize=256)
def cost_of_boxes(alone: Program, boxes: Layout, topology: Topology) -> FollowingCost:
    """Return the cost of a program's one step, if it takes these boxes on these devices."""
    return BoxCosts(alone, boxes.tiles(), topology).cost(devices_of(boxes))


class _BoxWork(NamedTuple):
    """What one box takes, on whichever device."""

    seconds: float
    temporary_bytes: int
    local_to: set[Device]
    """The devices that hold all that it reads of the settled operands."""
    partial_bytes: int
    final_bytes: int


class BoxCosts:
    """Costs any way to share out the boxes of one step. Parts of operands and tiles of results go by number here."""

    def __init__(self, alone: Program, boxes: Sequence[Box], topology: Topology) -> None:
        self._tensors = alone.tensors
        self._topology = topology
        self._op = alone.steps[0].op
        parts = operand_parts(alone, 0, boxes)
        self._work = list(map(self._work_of, boxes, parts))
        self.box_seconds = [work.seconds for work in self._work]

        settled = [
            [part for part in of_box if self._tensors[part.tensor].layout and volume(part.box)] for of_box in parts
        ]
        self._parts = list(dict.fromkeys(itertools.chain(*settled)))
        part_numbers = {part: position for position, part in enumerate(self._parts)}
        self._reads = [[part_numbers[part] for part in of_box] for of_box in settled]
        first_boxes: dict[Box, int] = {}
        parallel = parallel_indices(self._op)
        self._results = [first_boxes.setdefault(project(box, parallel), n) for n, box in enumerate(boxes)]
        """For each box, the first that works on the same tile of the result."""
        self._gather_hops = cache(self._find_gather_hops)
        self._merge_hops = cache(self._find_merge_hops)

    def _work_of(self, box: Box, parts: Sequence[OperandPart]) -> _BoxWork:
        op = self._op
        rates = self._topology.rates
        read_bytes = joined_bytes = 0
        holders = []
        for part in filter(lambda each: volume(each.box), parts):
            variable = self._tensors[part.tensor]
            layout = variable.layout
            of_part = [set(layout.holders[tile]) for tile, _ in layout.pieces(part.box)] if layout else []
            nbytes = volume(part.box) * variable.dtype.itemsize
            read_bytes += nbytes
            joined_bytes += nbytes * (len(of_part) != 1)
            holders += of_part
        written = [volume(project(box, write.axes)) for write in op.writes]
        partial_bytes = sum(size * dtype.itemsize for size, dtype in zip(written, op.partial_dtypes, strict=True))
        final_bytes = sum(size * write.dtype.itemsize for size, write in zip(written, op.writes, strict=True))
        sizes = [volume(part.box) for part in parts] + written
        workspace_bytes = sum(size * each for size, each in zip(sizes, op.workspace, strict=False))
        if op.slicing:
            chain = chain_cost_of_box(op.slicing, op.extents, shape_of(box), rates)
            workspace_bytes = round(chain.workspace_bytes.item())
            seconds = chain.seconds.item()
        else:
            seconds = (
                op.flops * volume(box) / flop_rate_of(op, rates) + (read_bytes + partial_bytes) / rates.memory_bandwidth
            )
        seconds += 2 * joined_bytes / rates.memory_bandwidth
        local_to = set.intersection(*holders) if holders else set()
        return _BoxWork(seconds, joined_bytes + workspace_bytes, local_to, partial_bytes, final_bytes)

    def cost(self, devices: Sequence[Device]) -> FollowingCost:
        """Return the cost if these devices compute the boxes."""
        topology = self._topology
        rates = topology.rates
        readers = readers_of(self._reads, devices)
        gathers = _Links(topology, itertools.chain(*map(self._gather_hops, readers, readers.values())))
        merges, partial_bytes, result_bytes = self._merge(devices)
        remote_seconds, kernel_seconds, temporary_bytes = self._run_kernels(devices)

        def end_seconds(busy_seconds: float, remote: list[float], messages: int) -> float:
            """A device starts on its local boxes. What the others read arrives in batches, at most one for each."""
            batches = min(len(remote), messages)
            if not batches:
                return busy_seconds
            after_first = gathers.idle_seconds / batches + sum(remote)
            after_last = gathers.idle_seconds + sum(remote) / batches
            return max(busy_seconds, after_first, after_last)

        compute_seconds = max(kernel_seconds)
        ends = map(end_seconds, kernel_seconds, remote_seconds, gathers.messages)
        last_end_seconds = max(*ends, gathers.idle_seconds)
        hidden_seconds = compute_seconds + gathers.idle_seconds - last_end_seconds
        adding_seconds = 3 * max(merges.received) / rates.memory_bandwidth
        messages = max(gathers.messages) + max(merges.messages)
        task_seconds = max(Counter(devices).values()) * rates.task_seconds
        totals = {
            "inter_node_bytes": gathers.inter_node_bytes + merges.inter_node_bytes,
            "intra_node_bytes": gathers.intra_node_bytes + merges.intra_node_bytes,
            "compute_seconds": compute_seconds,
            "transfer_seconds": gathers.seconds - hidden_seconds + merges.seconds + adding_seconds,
            "overhead_seconds": task_seconds + messages * rates.message_seconds,
        }

        in_flight = _add(gathers.sent, gathers.received, merges.sent, merges.received)
        node_link_seconds = totals["inter_node_bytes"] / rates.inter_node_bandwidth
        return FollowingCost(
            totals,
            busy_seconds=sum(kernel_seconds) + sum(in_flight) / rates.intra_node_bandwidth + node_link_seconds,
            devices_used=sum(bool(seconds or sent) for seconds, sent in zip(kernel_seconds, gathers.sent, strict=True)),
            buffer_bytes=_add(in_flight, partial_bytes, temporary_bytes),
            result_bytes=result_bytes,
            in_flight_bytes=max(in_flight),
        )

    def _merge(self, devices: Sequence[Device]) -> tuple[_Links, list[int], list[int]]:
        """Return the traffic of merging, and each device's bytes of partial results and of finished tiles."""
        contributors = group_devices(self._results, devices)
        holders = choose_holders(contributors)
        hops: list[_Hop] = []
        partial_bytes = [0] * self._topology.devices
        result_bytes = [0] * self._topology.devices
        for result, group in contributors.items():
            work = self._work[result]
            result_bytes[holders[result]] += work.final_bytes
            # A partial result is a buffer unless it is itself the finished tile.
            if len(group) > 1 or work.partial_bytes != work.final_bytes:
                hops += self._merge_hops(holders[result], group, work.partial_bytes)
                for device in group:
                    partial_bytes[device] += work.partial_bytes
        return _Links(self._topology, hops), partial_bytes, result_bytes

    def _run_kernels(self, devices: Sequence[Device]) -> tuple[list[list[float]], list[float], list[int]]:
        """Return each device's times on boxes that wait for pieces, its time on all, and its largest temporaries."""
        topology = self._topology
        remote_seconds: list[list[float]] = [[] for _ in range(topology.devices)]
        kernel_seconds = [0.0] * topology.devices
        temporary_bytes = [0] * topology.devices
        begun = set()
        for device, result, work in zip(devices, self._results, self._work, strict=True):
            # A further box of a sum reads the total so far, and writes that again.
            added_bytes = 2 * work.partial_bytes * ((device, result) in begun)
            begun.add((device, result))
            seconds = work.seconds + added_bytes / topology.rates.memory_bandwidth
            kernel_seconds[device] += seconds
            if device not in work.local_to:
                remote_seconds[device].append(seconds)
            temporary_bytes[device] = max(temporary_bytes[device], work.temporary_bytes + added_bytes)
        return remote_seconds, kernel_seconds, temporary_bytes

    def _find_gather_hops(self, part: int, readers: tuple[Device, ...]) -> list[_Hop]:
        tensor, box, _ = self._parts[part]
        variable = self._tensors[tensor]
        assert variable.layout
        routes = find_routes(variable.layout, box, readers, self._topology)
        itemsize = variable.dtype.itemsize
        return [(*hop, volume(route.box) * itemsize) for route in routes for hop in route.hops]

    def _find_merge_hops(self, holder: Device, contributors: tuple[Device, ...], nbytes: int) -> list[_Hop]:
        (route,) = find_routes(Layout((), ((holder,),)), (), contributors, self._topology)
        return [(child, parent, nbytes) for parent, child in route.hops]


def _add(*by_device: Sequence[int]) -> list[int]:
    return list(map(sum, zip(*by_device, strict=True)))
