"""Predicts seconds and bytes of memory, as tables over the mappings of one step or of two.

A step's time is the sum of its largest tile's arithmetic and memory traffic, its exchanges, and its share of the
run's launch, less what overlap hides. Its memory is the sum of the largest share of each live tensor, and of its
own buffers.
"""

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.exchange import (
    depends_on_nodes_alone,
    exchange_cost,
    guess_extra_seconds,
    least_buffer_bytes,
    least_seconds,
    node_extra_seconds,
)
from daskmap.mapping.cost.following import cost_of_boxes, step_alone
from daskmap.mapping.cost.following_tables import gather_table, settled_memory, step_table
from daskmap.mapping.cost.holding import lifetime_of
from daskmap.mapping.cost.launch import launch_seconds, launch_shares
from daskmap.mapping.cost.local import (
    flop_rate_of,
    holding_cost,
    kernel_cost,
    loading_cost,
    serial_seconds,
    streaming_cost,
)
from daskmap.mapping.cost.overlap import Overlap, credit_overlap, overlap_of
from daskmap.mapping.cost.profiles import StepExchange, StepProfile, profile_of
from daskmap.mapping.cost.tables import Background, CostTable
from daskmap.mapping.cost.traffic import bytes_by_device
from daskmap.mapping.progress import track
from daskmap.mapping.schedule import StepCost, StepMapping
from daskmap.mapping.space.grids import Bools, Floats, Grids, Sharding
from daskmap.mapping.space.reuse import can_reuse
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Topology

_PREFETCH_DIVISOR = 32
"""Prefetching may take a device's even share of the largest tensor divided by this, up to the next limit."""
_MAX_PREFETCH_BYTES = 1 << 22
_DEVICE_LIMIT_MARGIN = 4
"""A step is tried on up to this many times the devices at which its work and its launch would take equally long."""
_LOWEST_DEVICE_LIMIT = 16

StepScope = tuple[int, ...]
"""The one or two steps on whose mappings a table depends, in ascending order."""


@dataclass(frozen=True, slots=True)
class CostTerm:
    """A part of a step's cost. Each table has an axis for each step in `scope`."""

    scope: StepScope
    during: range
    """The steps in which the memory is taken."""
    table: CostTable
    tensor: TensorId | None = None
    """The tensor that takes the memory, if one does."""
    least_memory: float = 0.0
    """It takes no less under any mapping, listed or not."""
    is_held: bool = False
    """Whether the memory is the tensor's own tiles, which stay for its lifetime."""
    reused_bytes: Floats | None = None
    """If the memory is a copy that one step keeps for a later one, how much of it each mapping of that one reads."""


class Estimate(NamedTuple):
    """Cheap figures for each mapping of one step, which hold whatever the other steps do."""

    least_seconds: Floats
    least_bytes: Floats
    likely_bytes: Floats


class _LocalCost(NamedTuple):
    """A part of a step's cost that is no exchange."""

    table: CostTable
    position: int | None = None
    """Its tensor, for `StepProfile.tensor_at`. Steps of one kind share their local costs, but not their tensors."""
    is_held: bool = False
    """Whether its memory is taken for the tensor's whole lifetime, and not just during the step."""


class CostModel:
    """The costs of one program on one machine, for any mappings of its steps.

    `to_client` says whether the results go to the client. A term that takes more than `host_cap` bytes on a GPU's host
    is charged more memory than a device has.

    A method that takes a sequence of `grids` finds there the mappings to consider for its step and those before it.
    """

    def __init__(self, program: Program, topology: Topology, to_client: bool, host_cap: float = math.inf) -> None:
        self.program = program
        self.topology = topology
        self._host_cap = host_cap
        self._reuse_sources = set(program.reuse_sources.values())
        self._local_cache: dict[Hashable, list[_LocalCost]] = {}
        self._exchange_cache: dict[Hashable, CostTable] = {}
        self._node_extra_cache: dict[Hashable, Floats] = {}
        downloaded = set(program.results) if to_client else set()

        self.laid_out: list[list[TensorId]] = [[] for _ in program.steps]
        """For each step, the tensors that it lays out."""
        for tensor, (step, _) in program.layout_steps.items():
            self.laid_out[step].append(tensor)
        shares = launch_shares(program, topology.rates)
        self._profiles = [
            profile_of(program, step, tensors, topology, downloaded, shares[step])
            for step, tensors in enumerate(self.laid_out)
        ]
        kinds: dict[StepProfile, int] = {}
        self.kinds = [kinds.setdefault(profile, len(kinds)) for profile in self._profiles]
        """For each step, a number that steps with equal profiles share."""
        self.pair_count = self._count_pairs()
        """The number of pairs of steps whose costs depend on each other's mappings."""

        resident = {
            tensor: bytes_by_device(variable, topology)
            for tensor, variable in enumerate(program.tensors)
            if variable.layout and variable.origin is Origin.RESIDENT
        }
        self.resident_shares = {tensor: float(by_device.max()) for tensor, by_device in resident.items()}
        """For each resident tensor, the most bytes that one device holds of it."""
        # The next four are fields of `Schedule`, which describes them.
        self.resident_bytes = float(np.max(sum(resident.values())))
        fetched = downloaded & resident.keys()
        self.fetched_bytes = sum(program.tensors[tensor].nbytes for tensor in fetched)
        fetched_share = sum(self.resident_shares[tensor] for tensor in fetched)
        self.fetched_share = round(fetched_share) if topology.host else 0
        self.prefetch_bytes = self._choose_prefetch_bytes()
        self.base_bytes = self.resident_bytes + self.prefetch_bytes
        """The bytes that are taken at every step, whatever the mappings."""

        following = {
            number: cost_of_boxes(step_alone(step, program.tensors), step.boxes, topology)
            for number, step in enumerate(program.steps)
            if step.boxes
        }
        self._following_tables = {
            number: step_table(program, number, cost, topology, downloaded, shares[number])
            for number, cost in following.items()
        }
        self._settled_memory: dict[int, list[tuple[range, CostTable]]] = {}
        """The memory of all the steps that follow tiles. The first of them is charged for it."""
        if following:
            memory = settled_memory(program, following, topology, self.lifetime, downloaded)
            self._settled_memory[min(following)] = memory

    def _count_pairs(self) -> int:
        scopes = {(source.step, use.step) for use, source in self.program.reuse_sources.items()}
        for step, profile in enumerate(self._profiles):
            holders = (self._holder_step(each) for each in profile.exchanges)
            scopes.update((holder, step) for holder in holders if holder is not None)
        return len(scopes)

    def _choose_prefetch_bytes(self) -> int:
        program = self.program
        devices = self.topology.devices
        if devices == 1 or len(program.steps) <= 1:
            return 0
        held = (*program.layout_steps, *self.resident_shares)
        largest_bytes = max((program.tensors[tensor].nbytes for tensor in held), default=0)
        return min(largest_bytes // (_PREFETCH_DIVISOR * devices), _MAX_PREFETCH_BYTES)

    def _holder_step(self, each: StepExchange) -> int | None:
        """Return the earlier step that laid out the exchange's tensor, if there is one."""
        if isinstance(each.exchange.held, Sharding) and not each.is_laid_out_here:
            return self.program.layout_steps[each.tensor][0]
        return None

    def shardings(self, step: int) -> list[Sharding]:
        """Return the shardings of the tensors that the step lays out."""
        return [tensor.sharding for tensor in self._profiles[step].laid_out]

    def lifetime(self, tensor: TensorId) -> range:
        """Return the steps during which the devices hold a tensor that some step lays out."""
        return lifetime_of(self.program, tensor)

    def live_bytes(self) -> Floats:
        """Return, for each step, the bytes of one copy of all the live tensors that steps lay out."""
        program = self.program
        held = ((self.lifetime(tensor), program.tensors[tensor].nbytes) for tensor in program.layout_steps)
        return totals_by_step(held, len(program.steps))

    def least_peak_bytes(self) -> float:
        """Return a lower bound on the peak of any plan: what a device would hold if all were spread evenly."""
        unsettled_bytes = self.live_bytes().max(initial=0) * (not self._following_tables)
        return self.base_bytes + unsettled_bytes / self.topology.devices

    def evaluate(self, mappings: Sequence[StepMapping], overlapped: Container[int] = ()) -> tuple[StepCost, ...]:
        """Return the exact cost of each step under these mappings. The `overlapped` steps hide what they can."""
        terms_by_step = self.exact_cost_terms(mappings)
        terms = [term for of_step in terms_by_step for term in of_step]
        on_device = ((term.during, term.table.memory.item()) for term in terms)
        peak_bytes = totals_by_step(on_device, len(mappings)) + self.base_bytes
        host_bytes = np.zeros(len(mappings))
        if self.topology.host:
            on_host = ((term.during, float(np.sum(term.table.host_bytes))) for term in terms)
            host_bytes = totals_by_step(on_host, len(mappings)) + self.fetched_share
        costs = list(map(_sum_step_cost, terms_by_step, peak_bytes, host_bytes))
        for step, mapping in enumerate(mappings):
            if step in overlapped:
                grids = Grids.of(self.program.steps[step].op, mapping)
                costs[step] = _with_overlap(costs[step], self.overlap(step, grids, terms_by_step[step]))
        return tuple(costs)

    def overlap(self, step: int, grids: Grids, terms: Sequence[CostTerm]) -> Overlap:
        """Return the overlap of each of a step's mappings, from their exact `cost_terms`."""
        tables = [term.table for term in terms] if self._profiles[step].can_overlap else []
        return overlap_of(tables, grids, self.topology)

    def with_overlap(self, step: int, grids: Grids, terms: Sequence[CostTerm], overlaps: Bools) -> list[CostTerm]:
        """Return about what a step's `cost_terms` become if these of its mappings overlap."""
        if not (self._profiles[step].can_overlap and overlaps.any()):
            return list(terms)
        tables = credit_overlap([term.table for term in terms], grids, overlaps)
        return [replace(term, table=table) for term, table in zip(terms, tables, strict=True)]

    def grids_of(self, mappings: Sequence[StepMapping]) -> list[Grids]:
        """Return, for each step, the Grids that have just its mapping."""
        steps = zip(self.program.steps, mappings, strict=True)
        return [Grids.of(step.op, mapping) for step, mapping in steps]

    def exact_cost_terms(self, mappings: Sequence[StepMapping]) -> list[list[CostTerm]]:
        """Return the terms of each step's cost under these mappings, as tables of one entry."""
        grids = self.grids_of(mappings)
        return [self.cost_terms(step, grids, exact=True) for step in track("costing a plan", range(len(grids)))]

    def cost_terms(self, step: int, grids: Sequence[Grids], exact: bool, with_memory: bool = True) -> list[CostTerm]:
        """Return the terms of a step's cost. Unless they are `exact`, they may be too low."""
        terms = self._local_terms(step, grids[step])
        for each in self._profiles[step].exchanges:
            holder = self._holder_step(each)
            holder_grids = None if holder is None else grids[holder]
            table = self._exchange_cost(each, holder_grids, grids[step], exact, with_memory)
            if each.read is not None and grids[step].reuses[each.read].any():
                table = _zero_unless(~grids[step].reuses[each.read], table, with_memory)
                terms.append(self._reuse_term(Use(step, each.read), grids, each))
            scope = (step,) if holder is None else (holder, step)
            terms.append(CostTerm(scope, range(step, step + 1), table, each.tensor))
        return terms

    def _local_terms(self, step: int, grids: Grids) -> list[CostTerm]:
        profile = self._profiles[step]
        key = (self.kinds[step], grids.key)
        if key not in self._local_cache:
            self._local_cache[key] = self._local_costs(profile, grids, loosely=False)
        terms = []
        for table, position, is_held in self._local_cache[key]:
            tensor = None if position is None else profile.tensor_at(position)
            if is_held and tensor is not None:
                even_share = self.program.tensors[tensor].nbytes / self.topology.devices
                terms.append(CostTerm((step,), self.lifetime(tensor), table, tensor, even_share, is_held=True))
            else:
                terms.append(CostTerm((step,), range(step, step + 1), table, tensor))
        for during, table in self._settled_memory.get(step, ()):
            terms.append(CostTerm((step,), during, table.repeat(len(grids))))
        return terms

    def _local_costs(self, profile: StepProfile, grids: Grids, loosely: bool) -> list[_LocalCost]:
        rates = self.topology.rates
        costs = []

        def add(table: CostTable, position: int | None = None, is_held: bool = False) -> None:
            costs.append(_LocalCost(self._apply_host_cap(table), position, is_held))

        if profile.following_step is None:
            add(kernel_cost(grids, profile.itemsizes, profile.laid_out, rates, loosely))
            launch = profile.launch_share * launch_seconds(rates, grids.device_count)
            add(CostTable(launch, np.zeros(len(grids)), {"overhead_seconds": launch}))
        else:
            add(self._following_tables[profile.following_step].repeat(len(grids)))
        for position, tensor in enumerate(profile.laid_out):
            add(holding_cost(tensor, grids, rates, loosely), position, is_held=True)
        for position, tensor in enumerate(profile.laid_out):
            if tensor.storage:
                add(loading_cost(tensor, grids, rates, loosely), position)
        for position, stream in enumerate(profile.streams, start=len(profile.laid_out)):
            add(streaming_cost(stream, grids, rates, loosely), position)
        return costs

    def _exchange_cost(
        self, each: StepExchange, holder: Grids | None, grids: Grids, exact: bool, with_memory: bool
    ) -> CostTable:
        key = (each.exchange, None if holder is None else holder.key, grids.key, exact, with_memory)
        if key not in self._exchange_cache:
            exchange = each.exchange
            if exchange.boxes:
                table = gather_table(exchange, holder, grids, self.topology)
            else:
                table = exchange_cost(exchange, holder, grids, self.topology, self.prefetch_bytes, exact, with_memory)
            self._exchange_cache[key] = self._apply_host_cap(table)
        return self._exchange_cache[key]

    def _reuse_term(self, use: Use, grids: Sequence[Grids], gather: StepExchange) -> CostTerm:
        """Return the cost of keeping the tiles that the previous reader gathered.

        It is infinite where those lack a part of what this step needs.
        """
        source = self.program.reuse_sources[use]
        earlier = grids[source.step]
        later = grids[use.step]
        earlier_axes = self.program.plain_axes(source) or ()
        later_axes = self.program.plain_axes(use) or ()
        # Tiles that a further step may reuse must be no larger than this step's own, by which that reuse is sized.
        exactly = use in self._reuse_sources
        is_possible = can_reuse(earlier, earlier_axes, later, later_axes, exactly)
        reuses = later.reuses[use.read]
        seconds = np.where(reuses & ~is_possible, np.inf, 0.0)
        kept_elements = earlier.tile_size([index for index in earlier_axes if index is not None])
        kept_bytes = kept_elements * gather.exchange.itemsize
        totals = {"transfer_seconds": seconds} if seconds.size == 1 else {}
        table = CostTable(seconds, kept_bytes[:, None] * reuses, totals)
        during = range(source.step + 1, use.step + 1)
        reused_lengths = later.longest_parts(later.parts)[[index for index in later_axes if index is not None]]
        reused_bytes = reused_lengths.prod(axis=0) * gather.exchange.itemsize * reuses
        return CostTerm((source.step, use.step), during, table, gather.tensor, reused_bytes=reused_bytes)

    def _apply_host_cap(self, table: CostTable) -> CostTable:
        if self._host_cap == math.inf:
            return table
        return replace(table, memory=table.memory + self._host_penalty_bytes(table.host_bytes))

    def _host_penalty_bytes(self, host_bytes: Floats | float) -> Floats | float:
        """Return what to add to a GPU's memory so that a term above the cap on its host's memory does not fit.

        It grows with the excess, so that the search can tell which candidates come nearer.
        """
        cap = self._host_cap
        if cap == math.inf:
            return 0.0
        return np.where(host_bytes > cap, self.topology.device_memory * host_bytes / cap, 0.0)

    def estimate(self, step: int, grids: Grids, loosely: bool = False) -> Estimate:
        """Return cheap bounds on the time and memory of each mapping of a step.

        The `loosely` bounded seconds hold too for mappings that trade factors among indices of one role.
        """
        profile = self._profiles[step]
        tables = (cost.table for cost in self._local_costs(profile, grids, loosely))
        parts = [Estimate(table.seconds, table.memory, table.memory) for table in tables]
        parts += [self._estimate_exchange(each, grids, loosely) for each in profile.exchanges]
        seconds, least_bytes, likely_bytes = parts[0]
        for part in parts[1:]:
            seconds = seconds + part.least_seconds
            least_bytes = least_bytes + part.least_bytes
            likely_bytes = likely_bytes + part.likely_bytes
        return Estimate(seconds, least_bytes, likely_bytes)

    def _estimate_exchange(self, each: StepExchange, grids: Grids, loosely: bool) -> Estimate:
        exchange = each.exchange
        is_made = True if each.read is None else ~grids.reuses[each.read]
        tile_bytes = grids.read_size(exchange.access) * exchange.itemsize * is_made
        if each.has_copies:
            return Estimate(0 * tile_bytes, 0 * tile_bytes, tile_bytes)
        is_layout_known = each.is_laid_out_here and not loosely
        seconds, must_move = least_seconds(exchange, grids, self.topology, self.prefetch_bytes, is_layout_known)
        moving_bytes = tile_bytes * (must_move | (not each.is_laid_out_here))
        # A device has the pieces that arrive, the joined tile and the pieces that leave. Its host has only the pieces.
        buffer_bytes = 3 * moving_bytes
        is_relayed = bool(self.topology.host and self.topology.host.relays_pieces)
        penalty_bytes = self._host_penalty_bytes(2 * moving_bytes * is_relayed)
        least_bytes = 0 * tile_bytes if loosely else least_buffer_bytes(exchange, grids) * (must_move & is_made)
        return Estimate(seconds * is_made, least_bytes, buffer_bytes + penalty_bytes)

    def refine(self, step: int, grids: Grids, estimate: Estimate) -> Estimate:
        """Return a tighter estimate, in which the exchanges that depend on no other step are counted box by box."""
        seconds, least_bytes, likely_bytes = estimate
        for each in self._profiles[step].exchanges:
            if self._holder_step(each) is None and not each.exchange.boxes:
                rough = self._estimate_exchange(each, grids, loosely=False)
                is_made = True if each.read is None else ~grids.reuses[each.read]
                table = exchange_cost(each.exchange, None, grids, self.topology, self.prefetch_bytes, False, True)
                seconds = seconds + np.maximum(table.seconds * is_made - rough.least_seconds, 0)
                least_bytes = least_bytes + np.maximum(table.memory * is_made - rough.least_bytes, 0)
        return Estimate(seconds, least_bytes, np.maximum(likely_bytes, least_bytes))

    def least_gather_seconds(self, step: int, grids: Grids) -> Iterator[tuple[StepScope, Floats]]:
        """Yield the scope of each gather from an earlier step, and its least seconds whatever that step does."""
        for each in self._profiles[step].exchanges:
            if (holder := self._holder_step(each)) is not None:
                yield (holder, step), self._estimate_exchange(each, grids, loosely=False).least_seconds

    def node_extra_seconds(self, step: int, grids: Sequence[Grids]) -> Iterator[tuple[StepScope, Floats]]:
        """Yield what the node factors of two steps alone add to this step's least seconds.

        The `grids` must have no factors but those of nodes.
        """
        for each in self._profiles[step].exchanges:
            holder = self._holder_step(each)
            reuses = each.read is not None and grids[step].reuses[each.read]
            if holder is not None and depends_on_nodes_alone(each.exchange, grids[holder], grids[step]):
                seconds = self._node_extra_seconds(each, grids[holder], grids[step])
                yield (holder, step), seconds * np.logical_not(reuses)
            if each.read is not None and np.any(reuses):
                reuse = self._reuse_term(Use(step, each.read), grids, each)
                yield reuse.scope, reuse.table.seconds

    def _node_extra_seconds(self, each: StepExchange, holder: Grids, grids: Grids) -> Floats:
        key = (each.exchange, holder.key, grids.key)
        if key not in self._node_extra_cache:
            seconds = node_extra_seconds(each.exchange, holder, grids, self.topology, each.has_copies)
            self._node_extra_cache[key] = seconds
        return self._node_extra_cache[key]

    def guess_extra_seconds(self, step: int, grids: Sequence[Grids]) -> Floats:
        """Return a quick guess at what each mapping of a step adds to its least seconds.

        The `grids` must have one mapping for each earlier step.
        """
        seconds = np.zeros(len(grids[step]))
        for each in self._profiles[step].exchanges:
            if each.read is None:
                continue
            reuses = grids[step].reuses[each.read]
            if (holder := self._holder_step(each)) is not None:
                extra = guess_extra_seconds(each.exchange, grids[holder], grids[step], self.topology, each.has_copies)
                seconds += extra * ~reuses
            if reuses.any():
                seconds += self._reuse_term(Use(step, each.read), grids, each).table.seconds[0]
        return seconds

    def least_compute_seconds(self, step: int) -> float:
        """Return the time of a step's arithmetic if every device had an even share. No mapping takes less."""
        op = self._profiles[step].op
        if op.is_replicated:
            return 0.0
        return op.total_flops / flop_rate_of(op, self.topology.rates) / self.topology.devices

    def device_limit(self, step: int) -> tuple[int, float]:
        """Return the most devices on which a step is worth trying, and its least seconds on any more."""
        profile = self._profiles[step]
        rates = self.topology.rates
        seconds_per_device = profile.launch_share * rates.dispatch_seconds
        reads_resident = any(not isinstance(each.exchange.held, Sharding) for each in profile.exchanges)
        if not seconds_per_device or reads_resident or profile.following_step is not None:
            return self.topology.devices, math.inf
        # On p devices, the work takes 1 / p of its serial time, and the launch grows with p.
        balanced_devices = math.sqrt(self._serial_seconds(step) / seconds_per_device)
        limit = max(int(_DEVICE_LIMIT_MARGIN * balanced_devices), _LOWEST_DEVICE_LIMIT)
        if limit >= self.topology.devices:
            return self.topology.devices, math.inf

        # If some tensor lacks each index, any cut makes devices share one, and that takes a message.
        accesses = [each.exchange.access for each in profile.exchanges if not each.has_copies]
        must_share = all(
            any(access.is_additive and index not in access.indices for access in accesses)
            for index in range(len(profile.op.indices))
        )
        exchange_seconds = rates.latency + rates.message_seconds if must_share else 0.0
        return limit, profile.launch_share * launch_seconds(rates, limit + 1) + exchange_seconds

    def _serial_seconds(self, step: int) -> float:
        """Return a step's time on one device, if all its tensors went through the slowest link."""
        profile = self._profiles[step]
        rates = self.topology.rates
        bandwidth = min(rates.memory_bandwidth, rates.intra_node_bandwidth, rates.inter_node_bandwidth)
        if profile.streams or any(tensor.storage for tensor in profile.laid_out):
            bandwidth = min(bandwidth, rates.storage_bandwidth)
        tensors = self.program.steps[step].tensors
        tensor_bytes = sum(self.program.tensors[tensor].nbytes for tensor in tensors)
        arithmetic_seconds = serial_seconds(profile.op, rates)
        transfer_seconds = tensor_bytes / bandwidth
        return arithmetic_seconds + transfer_seconds


def _zero_unless(is_made: Bools, table: CostTable, with_memory: bool) -> CostTable:
    """Return an exchange's cost, with zeros for the mappings that do without the exchange."""
    totals = {name: total * is_made for name, total in table.totals.items()}
    memory = table.memory * is_made if with_memory else table.memory
    background = table.background
    if background:
        background = Background(background.seconds * is_made, background.batches, background.batch_bytes * is_made)
    return CostTable(table.seconds * is_made, memory, totals, table.host_bytes * is_made, background)


def _with_overlap(cost: StepCost, overlap: Overlap) -> StepCost:
    overlap_bytes = round(overlap.device_bytes.item())
    return replace(
        cost,
        peak_bytes=cost.peak_bytes + overlap_bytes,
        host_bytes=cost.host_bytes + round(overlap.host_bytes.item()),
        overlap_bytes=overlap_bytes,
        hidden_seconds=overlap.hidden_seconds.item(),
    )


def _sum_step_cost(terms: Sequence[CostTerm], peak_bytes: float, host_bytes: float) -> StepCost:
    def total(name: str) -> float:
        return sum(term.table.totals[name].item() for term in terms if name in term.table.totals)

    return StepCost(
        inter_node_bytes=round(total("inter_node_bytes")),
        intra_node_bytes=round(total("intra_node_bytes")),
        client_bytes=round(total("client_bytes")),
        storage_bytes=round(total("storage_bytes")),
        peak_bytes=round(peak_bytes),
        compute_seconds=float(total("compute_seconds")),
        transfer_seconds=float(total("transfer_seconds")),
        overhead_seconds=float(total("overhead_seconds")),
        host_bytes=round(host_bytes),
    )
