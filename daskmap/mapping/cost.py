"""Predicted seconds and bytes of memory, as tables over the Mappings of one step or of two.

A step takes the sum of: its largest tile's arithmetic and memory traffic; for each exchange, the time of the
busiest node's link and of the busiest device's; and the scheduler's time for its tasks. Its memory is the sum of
the largest share of each live tensor, and of its own buffers.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskmap.mapping.grids import Bools, Floats, Grids, Holding, Ints
from daskmap.mapping.schedule import Mapping, StepCost
from daskmap.mapping.traffic import Exchange, Probes, between_devices, between_nodes, resident_elements
from daskmap.program.access import Access
from daskmap.program.op import Role
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Topology

_TASKS_PER_KERNEL = 2
"""The kernel's own, and the token that lets the device's next step begin."""


@dataclass(frozen=True, slots=True)
class Charge:
    """A part of a step's cost. Each table has an axis for each step in `scope`, or is a scalar."""

    scope: tuple[int, ...]
    during: range
    """The steps in which `memory` is taken."""
    seconds: Any = 0.0
    memory: Any = 0.0
    least_seconds: Any = 0.0
    """For each Mapping of the last step in `scope`, whatever the first one's is."""
    tensor: TensorId | None = None
    totals: dict[str, Any] = field(default_factory=dict)
    """Terms of the fields of `StepCost`. Kept only where the tables have one entry."""


@dataclass(frozen=True, slots=True)
class _Link:
    exchange: Exchange
    tensor: TensorId
    home: int | None
    """The step that lays the tensor out; None if it is resident."""
    read: int | None
    """None for the merging of partial results."""
    has_copies: bool = False
    """Whether several devices might hold one tile."""


def holding_of(program: Program, tensor: TensorId) -> Holding:
    step, axes = program.homes[tensor]
    origin, op = program.tensors[tensor].origin, program.steps[step].op
    copied = origin is Origin.COPIES or (origin is Origin.COMPUTED and op.combine is None)
    shared = any(n not in axes and index.role is not Role.WHOLE for n, index in enumerate(op.indices))
    return Holding(axes, scattered=not (copied and shared))


class CostModel:
    def __init__(self, program: Program, topology: Topology, to_client: bool) -> None:
        self.program, self.topology = program, topology
        self._downloads = set(program.results if to_client else ())
        self._links = [self._links_of(step) for step in range(len(program.steps))]
        self._homed: list[list[TensorId]] = [[] for _ in program.steps]
        for tensor, (step, _) in program.homes.items():
            self._homed[step].append(tensor)
        self._prices: dict[Any, Charge] = {}
        resident = {
            tensor: resident_elements(variable.layout, topology) * variable.dtype.itemsize
            for tensor, variable in enumerate(program.tensors)
            if variable.layout
        }
        self.resident_shares = {tensor: float(shares.max()) for tensor, shares in resident.items()}
        self.resident_bytes = float(np.max(sum(resident.values())))

    def _links_of(self, number: int) -> list[_Link]:
        program, step = self.program, self.program.steps[number]
        links = []
        for read, (tensor, access) in enumerate(zip(step.inputs, step.op.reads, strict=True)):
            variable = program.tensors[tensor]
            held = variable.layout or holding_of(program, tensor)
            if isinstance(held, Holding):
                home, has_copies = program.homes[tensor][0], not held.scattered
            else:
                home, has_copies = None, any(len(holders) > 1 for holders in held.holders)
            exchange = Exchange(variable.shape, variable.dtype.itemsize, access, held)
            links.append(_Link(exchange, tensor, home, read, has_copies))
        if combine := step.op.combine:
            (tensor,), (write,) = step.outputs, step.op.writes
            shape, held = program.tensors[tensor].shape, holding_of(program, tensor)
            links.append(
                _Link(
                    Exchange(shape, combine.dtype.itemsize, Access.along(write.axes), held),
                    tensor,
                    number,
                    None,
                )
            )
        return [link for link in links if math.prod(link.exchange.shape) and self.topology.devices > 1]

    def lifetime(self, tensor: TensorId) -> range:
        origin, uses = self.program.tensors[tensor].origin, self.program.uses[tensor]
        home = self.program.homes[tensor][0]
        first = home if origin in (Origin.COMPUTED, Origin.WORKERS) else 0
        if origin in (Origin.SYMBOL, Origin.COPIES) or tensor in self.program.results:
            return range(first, len(self.program.steps))
        return range(first, (uses[-1].step if uses else home) + 1)

    def homed(self, step: int) -> list[TensorId]:
        return self._homed[step]

    def signature(self, step: int) -> Hashable:
        """Equal for steps whose floors are the same."""
        program = self.program
        links = tuple(
            (link.exchange, link.home == step, link.read, link.has_copies) for link in self._links[step]
        )
        homed = tuple(
            (
                program.tensors[t].origin,
                program.tensors[t].dtype,
                holding_of(program, t),
                t in self._downloads,
            )
            for t in self._homed[step]
        )
        return (
            program.steps[step].op,
            links,
            homed,
            tuple(program.tensors[t].dtype for t in program.steps[step].inputs),
        )

    def charges(self, step: int, grids: Sequence[Grids], probes: Probes) -> list[Charge]:
        """`grids` has the Mappings to consider for this step and those before it."""
        own = grids[step]
        charges = self._local_charges(step, own)
        for link in self._links[step]:
            home = step if link.home is None else link.home
            price = self._price(link.exchange, grids[home], own, home == step, probes)
            gathers = 1.0 if link.read is None else 1.0 - own.reuses[link.read]
            charges.append(
                Charge(
                    (step,) if home == step else (home, step),
                    range(step, step + 1),
                    _scaled(price.seconds, gathers),
                    _scaled(price.memory, gathers),
                    0.0 if home == step else self._floor(link, step, own, loosely=False)[0],
                    link.tensor,
                    {name: total * gathers for name, total in price.totals.items()},
                )
            )
            if link.read is not None and own.reuses[link.read].any():
                charges.append(self._loan(Use(step, link.read), grids, link))
        return charges

    def floor(self, step: int, grids: Grids, loosely: bool = False) -> tuple[Floats, Floats, Floats]:
        """Cheap bounds for each Mapping: least seconds, and least and likely memory in this step.

        The `loosely` bounded seconds hold too for Mappings that trade factors among indices of one role.
        """
        charges = self._local_charges(step, grids, loosely)
        seconds = sum(charge.seconds for charge in charges)
        least = likely = sum(charge.memory for charge in charges)
        for link in self._links[step]:
            time, tile, moves = self._floor(link, step, grids, loosely)
            seconds, least, likely = seconds + time, least + tile * moves, likely + 3 * tile
        return seconds, least, likely

    def _local_charges(self, step: int, grids: Grids, loosely: bool = False) -> list[Charge]:
        """The kernel, and the tensors that this step lays out."""
        op, rates = grids.op, self.topology.rates
        tensors = [self.program.tensors[tensor] for tensor in self.program.steps[step].inputs]
        lengths = grids.extents / grids.parts if loosely else np.ceil(grids.extents / grids.parts)
        rounds = grids.rounds.prod(axis=0)
        summing = grids.rounds[[index.role is Role.REDUCED for index in op.indices]].prod(axis=0)

        touched = memory = np.zeros(len(grids))
        for access, variable in zip(op.reads, tensors, strict=True):
            read = lengths[list(access.indices)].prod(axis=0) * variable.dtype.itemsize
            touched = touched + read * grids.rounds[grids.spare(access.indices)].prod(axis=0)
        for access, workspace in zip(op.reads, op.workspace, strict=False):
            memory = memory + workspace * grids.tile_size(access.indices)
        for write in op.writes:
            indices = [index for index in write.axes if index is not None]
            itemsize = (op.combine or write).dtype.itemsize
            touched = touched + lengths[indices].prod(axis=0) * itemsize * (3 * summing - 2)
            shared = grids.parts[grids.spare(indices)].prod(axis=0) > 1
            # A partial result is a buffer unless it is itself the finished tile, or a piece of it.
            buffers = (summing > 1) * 1.0 + ((shared & bool(op.combine)) | (itemsize > write.dtype.itemsize))
            memory = memory + buffers * grids.tile_size(indices) * itemsize
        compute = op.flops * lengths.prod(axis=0) / rates.flop_rate + touched / rates.memory_bandwidth
        scheduler = grids.device_count * rounds * (_TASKS_PER_KERNEL * bool(op.writes) * rates.task_seconds)

        held = []
        for tensor in self._homed[step]:
            variable, holding = self.program.tensors[tensor], holding_of(self.program, tensor)
            counts = grids.tile_counts(holding)
            share = np.ceil(np.array(variable.shape)[:, None] / counts).prod(axis=0) * variable.dtype.itemsize
            trips = (variable.origin is Origin.CLIENT) + (tensor in self._downloads)
            tasks = counts.prod(axis=0) * (trips + (variable.origin is Origin.WORKERS)) * (not loosely)
            client = trips * variable.nbytes
            totals = {"client_bytes": client, "transfer_seconds": client / rates.client_bandwidth}
            totals["scheduler_seconds"] = tasks * rates.task_seconds
            seconds = totals["transfer_seconds"] + totals["scheduler_seconds"]
            held.append(Charge((step,), self.lifetime(tensor), seconds, share, tensor=tensor, totals=totals))
            if variable.origin is Origin.COMPUTED:  # A tile made in several rounds is copied together.
                memory = memory + share * (rounds > summing)
        totals = {"compute_seconds": compute, "scheduler_seconds": scheduler}
        return [Charge((step,), range(step, step + 1), compute + scheduler, memory, totals=totals), *held]

    def _price(self, exchange: Exchange, home: Grids, user: Grids, paired: bool, probes: Probes) -> Charge:
        key = (exchange, paired or home.key, user.key, probes)
        if key in self._prices:
            return self._prices[key]
        rates, access, itemsize = self.topology.rates, exchange.access, exchange.itemsize
        home = user if paired else home.take(slice(None))  # The traffic tables pair Grids by identity.
        devices = between_devices(exchange, home, user, self.topology, probes)
        moves, passes = devices.total > 0, user.passes(access)
        rounds = user.rounds[list(set(access.indices))].prod(axis=0)
        transfer = passes * (
            devices.busiest * (itemsize / rates.intra_node_bandwidth) + moves * (rounds * rates.latency)
        )
        across: Any = 0.0
        if len(self.topology.node_sizes) > 1:
            nodes = between_nodes(exchange, home, user, self.topology, probes)
            transfer += nodes.busiest * (passes * itemsize / rates.inter_node_bandwidth)
            across = nodes.total

        if isinstance(exchange.held, Holding):
            counts = home.tile_counts(exchange.held)
        else:
            counts = np.array([len(cuts) - 1 for cuts in exchange.held.cuts], np.int64)[:, None]
        pieces, joins = _pieces(access, counts[:, None, :] if paired else counts[:, :, None], user)
        tasks = moves * np.maximum(pieces * passes - devices.all_hold_some * user.device_count, 1)
        # Pieces that arrive, the tile that they are joined into, and copies of the pieces that leave.
        memory = (
            user.tile_size(access.indices) * (1.0 * moves + joins) + devices.busiest / rounds
        ) * itemsize
        totals = {
            "inter_node_bytes": across * passes * itemsize,
            "intra_node_bytes": (devices.total - across) * passes * itemsize,
            "transfer_seconds": transfer,
            "scheduler_seconds": tasks * rates.task_seconds,
        }
        seconds, rows = transfer + totals["scheduler_seconds"], 0 if paired else slice(None)
        price = Charge(
            (), range(0), seconds[rows], np.ceil(memory[rows]), totals=totals if seconds.size == 1 else {}
        )
        return self._prices.setdefault(key, price)

    def _floor(self, link: _Link, step: int, user: Grids, loosely: bool) -> tuple[Floats, Floats, Bools]:
        """Least seconds, bytes of a tile, and whether anything must move, however the tensor is laid out."""
        exchange, rates = link.exchange, self.topology.rates
        access, held = exchange.access, exchange.held
        gathers = np.ones(len(user), bool) if link.read is None else ~user.reuses[link.read]
        tile = user.tile_size(access.indices) * exchange.itemsize * gathers
        read = math.prod(user.op.indices[index].extent for index in access.indices) * exchange.itemsize
        if link.has_copies or not access.is_additive or not read:
            return np.zeros(len(user)), tile, np.zeros(len(user), bool)

        # Of the owners that use an element, one at most holds it; and the busiest has no less than the mean.
        spare, passes = user.spare(access.indices), user.passes(access)
        sharers = user.parts[spare].prod(axis=0)
        seconds = (sharers - 1) / user.device_count * (read / rates.intra_node_bandwidth)
        if not user.packed:
            seconds += (
                (user.nodes[spare].prod(axis=0) - 1) / user.groups * (read / rates.inter_node_bandwidth)
            )
        tasks = user.device_count
        if link.home == step and isinstance(held, Holding) and not loosely:
            pieces, _ = _pieces(access, user.tile_counts(held), user)
            tasks = np.maximum(pieces - user.device_count, tasks)
        moves = (sharers > 1) & gathers
        return moves * passes * (seconds + rates.latency + tasks * rates.task_seconds), tile, moves

    def _loan(self, use: Use, grids: Sequence[Grids], link: _Link) -> Charge:
        """Keeping the tiles that the previous reader gathered: impossible unless they cover this reader's."""
        lender = self.program.lenders[use]
        before, after = grids[lender.step], grids[use.step]
        axes = list(
            zip(self.program.plain_axes(lender) or (), self.program.plain_axes(use) or (), strict=True)
        )
        covers = (before.group_size[:, None] == after.group_size) & (before.groups[:, None] >= after.groups)
        covers &= before.packed == after.packed

        def alike(level: str, old: int, new: int) -> Bools:
            a, b = getattr(before, level), getattr(after, level)
            strides = before.strides(a)[old][:, None] == after.strides(b)[new]
            return (a[old][:, None] == b[new]) & (strides | (b[new] == 1))

        for old, new in axes:
            if old is not None and new is not None:
                inside = (before.devices[old] == 1)[:, None] | alike("devices", old, new)
                covers &= (before.parts[old] == 1)[:, None] | (alike("nodes", old, new) & inside)
                covers &= (before.rounds[old] == 1)[:, None]
        reuses = after.reuses[use.read]
        kept = before.tile_size([old for old, _ in axes if old is not None]) * link.exchange.itemsize
        seconds = np.where(reuses & ~covers, np.inf, 0.0)
        during = range(lender.step + 1, use.step + 1)
        return Charge((lender.step, use.step), during, seconds, kept[:, None] * reuses, tensor=link.tensor)

    def exact_charges(self, mappings: Sequence[Mapping]) -> list[list[Charge]]:
        grids = [
            Grids.of(step.op, mapping) for step, mapping in zip(self.program.steps, mappings, strict=True)
        ]
        probes = Probes.every(self.topology)
        return [self.charges(step, grids, probes) for step in range(len(grids))]

    def evaluate(self, mappings: Sequence[Mapping]) -> tuple[StepCost, ...]:
        charges = self.exact_charges(mappings)
        changes = np.zeros(len(mappings) + 1)
        for charge in (charge for step in charges for charge in step):
            changes[[charge.during.start, charge.during.stop]] += np.array([1, -1]) * np.sum(charge.memory)
        peaks = np.cumsum(changes) + self.resident_bytes

        def total(step: int, name: str) -> float:
            return sum(float(np.sum(charge.totals.get(name, 0))) for charge in charges[step])

        def broken(step: int) -> float:
            return sum(float(np.sum(charge.seconds)) for charge in charges[step] if not charge.totals)

        return tuple(
            StepCost(
                *(round(total(step, f"{kind}_bytes")) for kind in ("inter_node", "intra_node", "client")),  # type: ignore[arg-type]
                peak_bytes=round(peaks[step]),
                compute_seconds=total(step, "compute_seconds"),
                transfer_seconds=total(step, "transfer_seconds") + broken(step),
                scheduler_seconds=total(step, "scheduler_seconds"),
            )
            for step in range(len(mappings))
        )


def _scaled(table: Floats, factor: Any) -> Floats:
    """Without a copy where nothing changes, so that steps of one shape share their tables."""
    return table if np.all(factor == 1) else table * factor


def _pieces(access: Access, counts: Ints, user: Grids) -> tuple[Floats, Bools]:
    """About how many (piece, device) pairs one pass has, and whether a tile is joined from several pieces."""
    pieces: Any = 1.0
    boxes: Any = 1.0
    for span, axes in zip(access.spans, access.axes, strict=True):
        if span.indices:
            held = counts[axes.start : axes.stop].prod(axis=0)
            used = (user.parts * user.rounds)[list(span.indices)].prod(axis=0)
            # Even cuts into p and into q parts have gcd(p, q) - 1 inner points in common.
            pieces, boxes = pieces * (held + used - np.gcd(held, used)), boxes * used
    return pieces * user.parts[user.spare(access.indices)].prod(axis=0), np.asarray(pieces > boxes)
