"""What the mapper decides, and what it predicts, as plain data."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from daskmap.program.program import Program, TensorId
from daskmap.topology import Topology
from daskmap.transforms.following import FollowingStep, devices_of, follow
from daskmap.transforms.reordering import reorder
from daskmap.transforms.replication import replicate
from daskmap.transforms.slicing.chain import Chain
from daskmap.transforms.slicing.rewrite import slice_steps
from daskmap.transforms.streaming import StoredTensor, keep_in_storage

Decider = Literal["z3", "bounds", "local search", "greedy", "one device"]
"""The stage of the search that chose a plan."""


@dataclass(frozen=True, slots=True)
class StepMapping:
    """How one step is cut: three factors for each index of its Op.

    The node factors cut the index space among groups of devices, and the device factors cut each share again
    inside its group. Each device then works through its box in rounds.
    """

    nodes: tuple[int, ...]
    devices: tuple[int, ...]
    rounds: tuple[int, ...]
    order: tuple[int, ...]
    """The indices along which group and device numbers grow, slowest first."""
    packed: bool
    """Whether a node takes as many groups as fit in it. Otherwise it takes one."""
    even: bool
    """Whether shared tiles are scattered as finely as they can be, to save memory at the cost of messages."""
    reuses: tuple[bool, ...]
    """For each read, whether it takes the tiles that the tensor's previous reader gathered."""

    @property
    def device_count(self) -> int:
        return math.prod(self.nodes) * math.prod(self.devices)

    def cuts(self, index: int) -> int:
        """Return into how many parts all three factors cut an index."""
        return self.nodes[index] * self.devices[index] * self.rounds[index]


@dataclass(frozen=True, slots=True)
class StepCost:
    """The predicted bytes and seconds of one step."""

    inter_node_bytes: int
    intra_node_bytes: int
    client_bytes: int
    storage_bytes: int
    """The bytes that are read from files or made by the user's code, in whole chunks, and those that are written."""
    peak_bytes: int
    """The memory that the fullest device needs during the step."""
    compute_seconds: float
    transfer_seconds: float
    overhead_seconds: float
    """The time of handling messages and instructions, and the step's share of starting the run."""
    host_bytes: int = 0
    """The bytes of tiles and pieces in the memory of the fullest GPU's host."""
    overlap_bytes: int = 0
    """The part of `peak_bytes` for the next round's pieces and loads, and for the last round's stores."""
    hidden_seconds: float = 0.0
    """The part of `transfer_seconds` that passes while kernels run."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.transfer_seconds + self.overhead_seconds - self.hidden_seconds

    @property
    def lost_seconds(self) -> float:
        """The time that it spends on other things than its kernels."""
        return self.seconds - self.compute_seconds


def fits(costs: Iterable[StepCost], memory: float) -> bool:
    """Return whether every step stays within the budget. A step of infinite seconds is impossible, and does not."""
    return all(cost.peak_bytes <= memory and math.isfinite(cost.seconds) for cost in costs)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A mapping for each step of a program, with the costs that are predicted for it."""

    topology: Topology
    memory: int
    """The budget of each device."""
    strategy: str
    mappings: tuple[StepMapping, ...]
    costs: tuple[StepCost, ...]
    resident_bytes: int
    """The bytes that the fullest device holds of the inputs that are already there."""
    prefetch_bytes: int
    """The bytes of each step's peak that are set aside for small pieces, which are sent ahead of their step."""
    fetched_bytes: int
    """The bytes of the results that are already on the devices, and go to the client."""
    gap: float
    """Without overlap, no plan is predicted to take less than `seconds / (1 + gap)`."""
    decided_by: Decider
    stored: tuple[StoredTensor, ...] = ()
    """The tensors that stay in storage."""
    fetched_share: int = 0
    """The part of `fetched_bytes` that passes through the fullest GPU's host."""
    replicated: tuple[int, ...] = ()
    """The steps of loops that are not cut, and that each of their devices does in full."""
    is_proved_by_z3: bool = False
    """Whether Z3 proved it optimal, where the bounds alone had not."""
    following: tuple[FollowingStep, ...] = ()
    """The steps that follow their operands' tiles. The mapping of such a step only lays out its new inputs."""
    order: tuple[int, ...] = ()
    """The traced steps in the order in which they run, if that is another."""
    is_ordered_by_z3: bool = False
    is_streamed_by_z3: bool = False
    """Whether Z3 found that order, and the tensors that stay in storage, where the heuristics had not."""
    is_short_of_memory: bool = False
    """Whether the budget binds: a plan that might have been faster did not fit."""

    chains: tuple[Chain, ...] = ()
    """The traced steps that run as one, a block at a time. All other fields count each chain as one step."""

    def rewrite(self, program: Program) -> Program:
        """Return the program whose steps it maps: with its tensors in storage, and its steps as it has them."""
        sliced = slice_steps(program, self.chains)
        streamed = keep_in_storage(reorder(sliced, self.order), self.stored)
        return replicate(follow(streamed, self.following), self.replicated, self.topology.devices)

    @property
    def seconds(self) -> float:
        return math.fsum(cost.seconds for cost in self.costs)

    @property
    def hidden_seconds(self) -> float:
        return math.fsum(cost.hidden_seconds for cost in self.costs)

    @property
    def overlapped_steps(self) -> set[int]:
        return {step for step, cost in enumerate(self.costs) if cost.overlap_bytes}

    @property
    def kernel_count(self) -> int:
        counts = [mapping.device_count * math.prod(mapping.rounds) for mapping in self.mappings]
        for each in self.following:
            counts[each.step] = len(each.boxes.holders)
        return sum(counts)

    @property
    def most_kernels(self) -> list[int]:
        """For each step, the most kernels that one device runs."""
        counts = [math.prod(mapping.rounds) for mapping in self.mappings]
        for each in self.following:
            counts[each.step] = max(Counter(devices_of(each.boxes)).values())
        return counts

    @property
    def inter_node_bytes(self) -> int:
        return sum(cost.inter_node_bytes for cost in self.costs)

    @property
    def intra_node_bytes(self) -> int:
        return sum(cost.intra_node_bytes for cost in self.costs)

    @property
    def client_bytes(self) -> int:
        return self.fetched_bytes + sum(cost.client_bytes for cost in self.costs)

    @property
    def storage_bytes(self) -> int:
        return sum(cost.storage_bytes for cost in self.costs)

    @property
    def host_bytes(self) -> int:
        return max((cost.host_bytes for cost in self.costs), default=self.fetched_share)

    @property
    def peak_bytes(self) -> int:
        return max((cost.peak_bytes for cost in self.costs), default=self.resident_bytes)


class Infeasible(NamedTuple):
    """The nearest that a program came to fitting.

    It is no exception, because an exception's traceback would keep the callers' tiles alive.
    """

    reason: str
    needed: int
    """A budget that would do, or 0 if it is a GPU's host that lacks memory."""
    suggests_scratch: bool
    stored: frozenset[TensorId]
    order: tuple[int, ...] = ()
    chains: tuple[Chain, ...] = ()
