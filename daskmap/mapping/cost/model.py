"""Predicted seconds and bytes of memory, as tables over the Mappings of one step or of two.

A step takes the sum of its largest tile's arithmetic and memory traffic, its exchanges, and the scheduler's time
for its tasks. Its memory is the sum of the largest share of each live tensor, and of its own buffers.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmap.mapping.cost.exchange import CostTable, exchange_cost, least_seconds, likely_extra_cost, node_extra_cost
from daskmap.mapping.cost.local import (
    TASKS_PER_KERNEL,
    flop_rate_of,
    holding_cost,
    kernel_cost,
    loading_cost,
    streaming_cost,
    waiting_seconds,
)
from daskmap.mapping.cost.profiles import Profile, StepExchange, profile_of
from daskmap.mapping.cost.traffic import resident_elements
from daskmap.mapping.schedule import StepCost, StepMapping
from daskmap.mapping.space.grids import Floats, Grids, Sharding
from daskmap.mapping.space.reuse import covers
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Rates, Topology

_MOST_PREFETCH_BYTES = 1 << 22


@dataclass(frozen=True, slots=True)
class CostTerm:
    """A part of a step's cost. Each table has an axis for each step in `scope`."""

    scope: tuple[int, ...]
    during: range
    """The steps in which the memory is taken."""
    table: CostTable
    tensor: TensorId | None = None


class CostModel:
    def __init__(self, program: Program, topology: Topology, to_client: bool, host_cap: float = math.inf) -> None:
        self.program, self.topology, self._host_cap = program, topology, host_cap
        self._results = set(program.results)
        leaving = self._results if to_client else set()
        self.laid_out: list[list[TensorId]] = [[] for _ in program.steps]
        """For each step, the tensors that it lays out."""
        for tensor, (step, _) in program.layout_steps.items():
            self.laid_out[step].append(tensor)
        self._profiles = [profile_of(program, n, own, topology, leaving) for n, own in enumerate(self.laid_out)]
        kinds: dict[Profile, int] = {}
        self.kinds = [kinds.setdefault(profile, len(kinds)) for profile in self._profiles]
        """Equal for steps whose floors are the same."""
        self._known: dict[Hashable, Any] = {}
        self._reuse_sources = set(program.reuse_sources.values())
        scopes = {self._scope(step, link) for step, each in enumerate(self._profiles) for link in each.links}
        scopes |= {(reuse_source.step, use.step) for use, reuse_source in program.reuse_sources.items()}
        self.pair_count = sum(len(scope) == 2 for scope in scopes)
        """Of steps whose costs depend on each other's Mappings."""
        resident = {
            tensor: resident_elements(variable.layout, topology) * variable.dtype.itemsize
            for tensor, variable in enumerate(program.tensors)
            if variable.layout
        }
        self.resident_shares = {tensor: float(shares.max()) for tensor, shares in resident.items()}
        self.fetched_bytes = sum(program.tensors[tensor].nbytes for tensor in leaving & resident.keys())
        self.fetched_share = (
            round(sum(self.resident_shares[t] for t in leaving & resident.keys())) if topology.host else 0
        )
        """Of those, what passes through the fullest GPU's host."""
        self.resident_bytes = float(np.max(sum(resident.values())))
        largest = max((program.tensors[tensor].nbytes for tensor in (*program.layout_steps, *resident)), default=0)
        has_time_to_gain = topology.devices > 1 and len(program.steps) > 1
        self.prefetch_bytes = has_time_to_gain * min(largest // (32 * topology.devices), _MOST_PREFETCH_BYTES)
        self.base_bytes = self.resident_bytes + self.prefetch_bytes
        """Taken at every step, whatever the Mappings."""

    def shardings(self, step: int) -> list[Sharding]:
        return [home.sharding for home in self._profiles[step].layout_steps]

    def lifetime(self, tensor: TensorId) -> range:
        origin, uses = self.program.tensors[tensor].origin, self.program.uses[tensor]
        home = self.program.layout_steps[tensor][0]
        first = home if origin in (Origin.COMPUTED, Origin.WORKERS) else 0
        if origin in (Origin.SYMBOL, Origin.COPIES) or tensor in self._results:
            return range(first, len(self.program.steps))
        return range(first, (uses[-1].step if uses else home) + 1)

    def live_bytes(self) -> Floats:
        """For each step, on all devices together: of the tensors that steps lay out, without copies."""
        lives = ((self.lifetime(tensor), self.program.tensors[tensor].nbytes) for tensor in self.program.layout_steps)
        return totals_by_step(lives, len(self.program.steps))

    def cost_terms(self, step: int, grids: Sequence[Grids], exact: bool, with_memory: bool = True) -> list[CostTerm]:
        """`grids` has the Mappings to consider for this step and those before it. Inexact charges err low."""
        own, profile, now = grids[step], self._profiles[step], range(step, step + 1)
        if (key := (self.kinds[step], own.key)) not in self._known:
            self._known[key] = list(map(self._capped, _local_costs(profile, own, self.topology.rates)))
        local = zip(self._local_spans(step), self._known[key], strict=True)
        cost_terms = [CostTerm((step,), during, cost, tensor) for (during, tensor), cost in local]

        for link in profile.links:
            scope = self._scope(step, link)
            other = grids[scope[0]] if len(scope) == 2 else None
            if (pair := (link.exchange, other and other.key, own.key, exact, with_memory)) not in self._known:
                self._known[pair] = self._capped(
                    exchange_cost(link.exchange, other, own, self.topology, exact, with_memory)
                )
            cost: CostTable = self._known[pair]
            if link.read is not None and own.reuses[link.read].any():
                gathers = ~own.reuses[link.read]
                totals = {name: total * gathers for name, total in cost.totals.items()}
                memory = cost.memory * gathers if with_memory else cost.memory
                cost = CostTable(cost.seconds * gathers, memory, totals, cost.host * gathers)
                cost_terms.append(self._reuse_cost(Use(step, link.read), grids, link))
            cost_terms.append(CostTerm(scope, now, cost, link.tensor))
        return cost_terms

    def _capped(self, cost: CostTable) -> CostTable:
        if self._host_cap == math.inf:
            return cost
        return replace(cost, memory=cost.memory + _host_penalty(cost.host, self._host_cap, self.topology.device_memory))

    def _local_spans(self, step: int) -> list[tuple[range, TensorId | None]]:
        """When, and for which tensor, each of the step's own prices takes memory."""
        profile, now = self._profiles[step], range(step, step + 1)
        return [
            (now, None),
            (now, None),
            *((self.lifetime(home.tensor), home.tensor) for home in profile.layout_steps),
            *((now, home.tensor) for home in profile.layout_steps if home.storage),
            *((now, stream.tensor) for stream in profile.streams),
        ]

    def _scope(self, step: int, link: StepExchange) -> tuple[int, ...]:
        laid_out_earlier = isinstance(link.exchange.held, Sharding) and not link.is_own
        return (self.program.layout_steps[link.tensor][0], step) if laid_out_earlier else (step,)

    def _reuse_cost(self, use: Use, grids: Sequence[Grids], link: StepExchange) -> CostTerm:
        """Keeping the tiles that the previous reader gathered."""
        reuse_source = self.program.reuse_sources[use]
        before, after = grids[reuse_source.step], grids[use.step]
        old, new = (self.program.plain_axes(each) or () for each in (reuse_source, use))
        # Tiles that may be lent on must be no larger than this step's own, by which the next loan is sized.
        possible = covers(before, old, after, new, exactly=use in self._reuse_sources)
        reuses = after.reuses[use.read]
        seconds = np.where(reuses & ~possible, np.inf, 0.0)
        kept = before.tile_size([index for index in old if index is not None]) * link.exchange.itemsize
        cost = CostTable(seconds, kept[:, None] * reuses, {"transfer_seconds": seconds} if seconds.size == 1 else {})
        return CostTerm((reuse_source.step, use.step), range(reuse_source.step + 1, use.step + 1), cost, link.tensor)

    def _link_floor(self, link: StepExchange, grids: Grids, loosely: bool) -> tuple[Floats, Floats, Floats]:
        """Least seconds, and least and likely memory."""
        gathers = True if link.read is None else ~grids.reuses[link.read]
        tile = grids.read_size(link.exchange.access) * link.exchange.itemsize * gathers
        if link.has_copies:
            return 0 * tile, 0 * tile, tile
        seconds, moves = least_seconds(link.exchange, grids, self.topology, link.is_own and not loosely)
        moving = tile * (moves | (not link.is_own))
        is_relayed = bool(self.topology.host and self.topology.host.relays_pieces)
        excess = _host_penalty(2 * moving * is_relayed, self._host_cap, self.topology.device_memory)
        return seconds * gathers, tile * moves, 3 * moving + excess

    def pair_floors(self, step: int, grids: Grids) -> list[tuple[tuple[int, ...], Floats]]:
        """For each exchange with an earlier step: its scope, and its least seconds whatever that step does."""
        links = (link for link in self._profiles[step].links if len(self._scope(step, link)) == 2)
        return [(self._scope(step, link), self._link_floor(link, grids, loosely=False)[0]) for link in links]

    def node_extra_costs(self, step: int, grids: Sequence[Grids]) -> Iterator[tuple[tuple[int, ...], Floats]]:
        """What the node factors of two steps alone add to this step's floor. `grids` has no other factors."""
        own = grids[step]
        for link in self._profiles[step].links:
            scope, exchange = self._scope(step, link), link.exchange
            other, reuses = grids[scope[0]], link.read is not None and own.reuses[link.read]
            if len(scope) == 2 and exchange.access.is_additive and not (own.packed or other.packed):
                if (key := (exchange, other.key, own.key)) not in self._known:
                    self._known[key] = node_extra_cost(exchange, other, own, self.topology, link.has_copies)
                yield scope, self._known[key] * np.logical_not(reuses)
            if link.read is not None and np.any(reuses):
                loan = self._reuse_cost(Use(step, link.read), grids, link)
                yield loan.scope, loan.table.seconds

    def likely_extra_cost(self, step: int, grids: Sequence[Grids]) -> Floats:
        """A quick guess at what each Mapping of this step pays above its floor, given one for each earlier step."""
        own, seconds = grids[step], np.zeros(len(grids[step]))
        for link in self._profiles[step].links:
            if link.read is None:
                continue
            if len(scope := self._scope(step, link)) == 2:
                extra = likely_extra_cost(link.exchange, grids[scope[0]], own, self.topology, link.has_copies)
                seconds += extra * ~own.reuses[link.read]
            if own.reuses[link.read].any():
                seconds += self._reuse_cost(Use(step, link.read), grids, link).table.seconds[0]
        return seconds

    def floor(self, step: int, grids: Grids, loosely: bool = False) -> tuple[Floats, Floats, Floats]:
        """Cheap bounds for each Mapping: least seconds, and least and likely memory in this step.

        The `loosely` bounded seconds hold too for Mappings that trade factors among indices of one role.
        """
        profile = self._profiles[step]
        local = map(self._capped, _local_costs(profile, grids, self.topology.rates, loosely))
        parts = [(each.seconds, each.memory, each.memory) for each in local]
        parts += [self._link_floor(link, grids, loosely) for link in profile.links]
        seconds, least, likely = (sum(column[1:], column[0]) for column in zip(*parts, strict=True))
        return seconds, least, likely

    def devices_worth(self, step: int) -> tuple[int, float]:
        """Several times the devices whose tasks a step can repay, and its least seconds on any more."""
        profile, rates = self._profiles[step], self.topology.rates
        per_device = TASKS_PER_KERNEL * rates.task_seconds * bool(profile.op.writes)
        if not per_device or any(not isinstance(link.exchange.held, Sharding) for link in profile.links):
            return self.topology.devices, math.inf
        tensors = self.program.steps[step].tensors
        slowest = min(rates.memory_bandwidth, rates.intra_node_bandwidth, rates.inter_node_bandwidth)
        if profile.streams or any(home.storage for home in profile.layout_steps):
            slowest = min(slowest, rates.storage_bandwidth)
        flops = profile.op.total_flops / flop_rate_of(profile.op, rates)
        seconds = flops + sum(self.program.tensors[tensor].nbytes for tensor in tensors) / slowest
        most = max(int(6 * math.sqrt(seconds / per_device)), 16)
        if most >= self.topology.devices:
            return self.topology.devices, math.inf
        # If some tensor lacks each index, any cut makes devices share one, and each of them needs a task for that.
        shared = [link.exchange.access for link in profile.links if not link.has_copies]
        must_share = all(
            any(access.is_additive and index not in access.indices for access in shared)
            for index in range(len(profile.op.indices))
        )
        sharing = must_share * (rates.task_seconds * (most + 1) + rates.latency)
        return most, per_device * (most + 1) + sharing + waiting_seconds(profile.is_first, rates)

    def exact_cost_terms(self, mappings: Sequence[StepMapping]) -> list[list[CostTerm]]:
        grids = [Grids.of(step.op, mapping) for step, mapping in zip(self.program.steps, mappings, strict=True)]
        return [self.cost_terms(step, grids, exact=True) for step in range(len(grids))]

    def evaluate(self, mappings: Sequence[StepMapping]) -> tuple[StepCost, ...]:
        cost_terms = self.exact_cost_terms(mappings)
        taken = ((term.during, term.table.memory.item()) for step in cost_terms for term in step)
        peaks = totals_by_step(taken, len(mappings)) + self.base_bytes
        passing = ((term.during, float(np.sum(term.table.host))) for step in cost_terms for term in step)
        host_peaks = (totals_by_step(passing, len(mappings)) + self.fetched_share) * bool(self.topology.host)

        def cost(step: int) -> StepCost:
            def total(name: str) -> float:
                return sum(c.table.totals[name].item() for c in cost_terms[step] if name in c.table.totals)

            kinds = ("inter_node", "intra_node", "client", "storage")
            inter, intra, client, storage = (round(total(f"{kind}_bytes")) for kind in kinds)
            compute, transfer, scheduler = (
                float(total(f"{kind}_seconds")) for kind in ("compute", "transfer", "scheduler")
            )
            return StepCost(
                inter, intra, client, storage, round(peaks[step]), compute, transfer, scheduler, round(host_peaks[step])
            )

        return tuple(map(cost, range(len(mappings))))


def _host_penalty(host_bytes: Floats | float, cap: float, device_memory: int) -> Floats | float:
    """Return what to add to a GPU's memory so that a term above the cap on its host's memory does not fit.

    It grows with the excess, so that the search can tell which candidates come nearer.
    """
    return 0.0 if cap == math.inf else np.where(host_bytes > cap, device_memory * host_bytes / cap, 0.0)


def _local_costs(profile: Profile, grids: Grids, rates: Rates, loosely: bool = False) -> list[CostTable]:
    """In the order of `CostModel._local_spans`."""
    waiting = waiting_seconds(profile.is_first, rates) + (grids.repeats - 1) * waiting_seconds(False, rates)
    return [
        kernel_cost(grids, profile.itemsizes, profile.layout_steps, rates, loosely),
        CostTable(waiting, 0 * waiting, {"scheduler_seconds": waiting}),
        *(holding_cost(home, grids, rates, loosely) for home in profile.layout_steps),
        *(loading_cost(home, grids, rates, loosely) for home in profile.layout_steps if home.storage),
        *(streaming_cost(stream, grids, rates, loosely) for stream in profile.streams),
    ]
