"""Enumerates the grids of node and device factors among which the mapper chooses for each step."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.space.grids import NEARLY_EVEN_LENGTH, Bools, Grids, Sharding
from daskmap.program.items import Ints
from daskmap.program.op import Op, Role
from daskmap.topology import Topology

MAX_GRIDS = 100_000
_MAX_FACTORS = 20 * MAX_GRIDS
"""The most entries in one table of factorings."""
_MAX_OTHER_FACTORS = 1024
_EVERY_COUNT_UP_TO = 20
_LARGEST_ODD_PART = 5

Bundles = tuple[tuple[int, ...], ...]
"""Indices that take their factors together, each bundle in the order in which they are cut."""


@dataclass(frozen=True, slots=True)
class Candidates:
    """The grids that were enumerated for one step, and how complete that list is."""

    grids: Grids
    is_exhaustive: bool = True
    """False if there were too many grids, and only one of those that differ within a role is listed."""
    has_every_node_count: bool = True
    """False if even so there were too many, and some counts of nodes were left out."""


@dataclass(frozen=True, slots=True)
class _GridLimits:
    """The machine that the grids must fit, and how much of it they may use."""

    topology: Topology
    packed: bool
    most_devices: int | None
    """None asks for only the grids with as many devices as the extents allow."""
    most_grids: int


def one_device_mapping(op: Op, order: tuple[int, ...]) -> StepMapping:
    """Return the mapping that cuts nothing."""
    ones = (1,) * len(op.indices)
    return StepMapping(ones, ones, ones, order, packed=False, even=False, reuses=(False,) * len(op.reads))


def list_candidates(
    op: Op,
    order: tuple[int, ...],
    lifetimes: tuple[int, ...],
    topology: Topology,
    most_devices: int | None,
    most_grids: int = MAX_GRIDS,
) -> Candidates:
    """Return the grids of at most so many devices; or, with None, those of as many as the extents allow.

    `order` and `lifetimes` are the step's entries in `index_orders` and `index_lifetimes`. If there are more than
    `most_grids`, only some kinds are listed.
    """
    limits = _GridLimits(topology, packed=not topology.is_uniform, most_devices=most_devices, most_grids=most_grids)
    found = _enumerate(op, order, lifetimes, limits)
    if most_devices is None and not limits.packed and found.grids.device_count[0] < topology.devices:
        # An extent of 3 fills three devices of 2 × 2 only if groups need not be nodes.
        packed = _enumerate(op, order, lifetimes, replace(limits, packed=True))
        return max(found, packed, key=lambda each: each.grids.device_count[0])
    return found


def _enumerate(op: Op, order: tuple[int, ...], lifetimes: tuple[int, ...], limits: _GridLimits) -> Candidates:
    """Return the most complete list of grids that is not too long."""
    cuttable = [index for index in order if op.most_parts(index) > 1]
    unbundled = tuple((index,) for index in cuttable)
    by_role = _bundle_by_role(op, cuttable, lifetimes)
    # Each attempt lists fewer grids: it bundles indices, then skips counts of nodes, then leaves small bundles uncut.
    attempts = [(unbundled, math.inf), (by_role, math.inf), (by_role, 3)]
    attempts += [(by_role[:count], 1) for count in range(len(by_role), -1, -1)]
    for bundles, largest_odd_part in attempts:
        if factors := _list_factors(op, bundles, limits, largest_odd_part):
            break
    assert factors
    nodes, devices = factors
    # Among equal costs, those that cut long-lived indices come first.
    preference = np.array(lifetimes) @ np.log2(nodes * nodes * devices)
    columns = np.argsort(-preference, kind="stable")
    nodes = nodes[:, columns]
    grids = Grids(
        op,
        order,
        limits.packed,
        nodes=nodes,
        devices=devices[:, columns],
        rounds=np.ones_like(nodes),
        even=np.zeros(len(columns), bool),
        reuses=np.zeros((len(op.reads), len(columns)), bool),
    )
    every_node_count = math.isinf(largest_odd_part)
    is_exhaustive = bundles == unbundled and every_node_count
    return Candidates(grids, is_exhaustive, has_every_node_count=every_node_count)


def _bundle_by_role(op: Op, cuttable: list[int], lifetimes: tuple[int, ...]) -> Bundles:
    """Bundle the indices that appear in the same tensors. The largest bundles come first."""
    has_trailing = any(index.role is Role.TRAILING for index in op.indices)
    bundles: dict[tuple[bool, ...], list[int]] = {}
    for index in sorted(cuttable, key=lambda index: index if has_trailing else -lifetimes[index]):
        in_reads = tuple(index in access.indices for access in op.reads)
        in_writes = tuple(index in write.axes for write in op.writes)
        bundles.setdefault(in_reads + in_writes, []).append(index)

    def points(bundle: tuple[int, ...]) -> int:
        return math.prod(op.extents[index] for index in bundle)

    return tuple(sorted(map(tuple, bundles.values()), key=points, reverse=True))


@lru_cache(maxsize=64)
def _factorings(limit: int, caps: tuple[int, ...]) -> dict[int, Ints] | None:
    """Return all tuples within `caps` whose product is at most `limit`, or None if there are too many.

    Each product has a table, with a column for each tuple.
    """
    table = np.ones((0, 1), np.int64)
    products = np.ones(1, np.int64)
    for cap in caps:
        # Each column so far is repeated, with each of 1, 2, ..., count as its next factor.
        counts = np.minimum(limit // products, cap)
        if counts.sum() > _MAX_FACTORS // max(len(caps), 1):
            return None
        factor = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) + 1
        table = np.vstack([np.repeat(table, counts, axis=1), factor])
        products = np.repeat(products, counts) * factor
    by_product = np.argsort(products, kind="stable")
    distinct, starts = np.unique(products[by_product], return_index=True)
    tables = np.split(table[:, by_product], starts[1:], axis=1)
    return dict(zip(distinct.tolist(), tables, strict=True))


def _list_factors(op: Op, bundles: Bundles, limits: _GridLimits, largest_odd_part: float) -> tuple[Ints, Ints] | None:
    """Return the node and device factors of each index, or None if there are too many grids.

    Counts of nodes and of devices are a power of two times at most `largest_odd_part`, or else all that there are.
    """
    most_parts = tuple(min(math.prod(map(op.most_parts, bundle)), limits.topology.devices) for bundle in bundles)
    batches = _pair_factorings(most_parts, limits, largest_odd_part)
    if batches is None:
        return None
    for batch in batches:
        if sum(outer.shape[1] * inner.shape[1] for outer, inner in batch) > limits.most_grids:
            return None
        nodes = np.hstack([np.repeat(outer, inner.shape[1], axis=1) for outer, inner in batch])
        devices = np.hstack([np.tile(inner, outer.shape[1]) for outer, inner in batch])
        nodes, devices = _unbundle(op, bundles, nodes, devices)
        allowed = can_cut(op, nodes * devices)
        if allowed.any():
            return nodes[:, allowed], devices[:, allowed]
    raise AssertionError("one device is always a candidate")


@lru_cache(maxsize=256)
def _pair_factorings(
    most_parts: tuple[int, ...], limits: _GridLimits, largest_odd_part: float
) -> list[list[tuple[Ints, Ints]]] | None:
    """Return tables of node factors, each with a table of the device factors that go with it, or None if too many.

    They come in batches, the most devices first. Only a step that must be spread has more than one batch.
    """
    topology = limits.topology
    node_sizes = topology.node_sizes
    most_devices = limits.most_devices or topology.devices
    most_groups = min(most_devices, sum(node_sizes) if limits.packed else len(node_sizes))
    largest_group = min(most_devices, max(node_sizes))
    node_grids = _factorings(most_groups, tuple(min(parts, most_groups) for parts in most_parts))
    device_grids = _factorings(largest_group, tuple(min(parts, largest_group) for parts in most_parts))
    if node_grids is None or device_grids is None:
        return None

    by_device_count: dict[int, list[tuple[Ints, Ints]]] = {}
    for group_size, inner in device_grids.items():
        if group_size < largest_group and _odd_part(group_size) > largest_odd_part:
            continue
        available = topology.count_groups(group_size, limits.packed)
        fitting = min(available, most_devices // group_size)
        for groups, outer in node_grids.items():
            is_listed = groups < fitting and _odd_part(groups) <= largest_odd_part
            if groups == fitting or (is_listed and (not limits.most_devices or _is_worth_trying(groups, available))):
                by_device_count.setdefault(groups * group_size, []).append((outer, inner))
    batches = [by_device_count[count] for count in sorted(by_device_count, reverse=True)]
    return [list(itertools.chain(*batches))] if limits.most_devices else batches


def _is_worth_trying(groups: int, available: int) -> bool:
    """Return whether a step that need not be spread may take so many of the available groups.

    Near a step's best count of nodes its time hardly changes, so larger counts go in steps of about a fifth.
    """
    is_nearly_all = groups >= available - available // 16
    return groups <= _EVERY_COUNT_UP_TO or _odd_part(groups) <= _LARGEST_ODD_PART or is_nearly_all


def _odd_part(count: int) -> int:
    return count // (count & -count)


def can_cut(op: Op, parts: Ints) -> Bools:
    """Return, for each column of `parts`, whether the Op's indices may be cut among so many devices."""
    allowed = np.ones(parts.shape[1], bool)
    for number, index in enumerate(op.indices):
        allowed &= parts[number] <= op.most_parts(number)
        if index.role is Role.TRAILING:
            allowed &= (parts[number] == 1) | (parts[number - 1] == op.indices[number - 1].extent)
    return allowed


def is_allowed(grids: Grids) -> bool:
    """Return whether the Op allows the node and device factors of all these mappings. Rounds are not checked."""
    return bool(can_cut(grids.op, grids.parts).all())


def _unbundle(op: Op, bundles: Bundles, nodes: Ints, devices: Ints) -> tuple[Ints, Ints]:
    """Turn the node and device factors of each bundle into those of each index."""
    factors = np.ones((2, len(op.indices), nodes.shape[1]), np.int64)
    for row, bundle in enumerate(bundles):
        if len(bundle) == 1:
            factors[:, bundle[0]] = nodes[row], devices[row]
            continue
        # Each pair of a node factor and a device factor is packed into one number, to find the distinct pairs.
        base = int(devices[row].max()) + 1
        pairs, which = np.unique(nodes[row] * base + devices[row], return_inverse=True)
        extents = tuple(map(op.most_parts, bundle))
        shares = np.array([_share_out(extents, *divmod(pair, base)) for pair in pairs.tolist()])
        factors[:, bundle] = shares[which].transpose(1, 2, 0)
    return factors[0], factors[1]


@lru_cache(maxsize=1 << 16)
def _share_out(extents: tuple[int, ...], *totals: int) -> list[list[int]]:
    """Give each prime factor of each total to the first extent that it divides well, or else to the longest."""
    lengths = list(extents)
    shares = []
    for total in totals:
        share = [1] * len(extents)
        for prime in reversed(_prime_factors(total)):
            suitable = (n for n, length in enumerate(lengths) if _divides_well(prime, length))
            chosen = next(suitable, lengths.index(max(lengths)))
            share[chosen] *= prime
            lengths[chosen] //= prime
        shares.append(share)
    return shares


def _divides_well(factor: int, length: int) -> bool:
    return length >= NEARLY_EVEN_LENGTH * factor or (length > 0 and length % factor == 0)


def _prime_factors(number: int) -> list[int]:
    primes = []
    for prime in range(2, math.isqrt(number) + 1):
        while number % prime == 0:
            primes.append(prime)
            number //= prime
    if number > 1:
        primes.append(number)
    return primes


def with_other_factors(chosen: Grids, topology: Topology, across_nodes: bool, counts: Collection[int]) -> Grids:
    """Return one grid, and those that differ from it only across nodes, or only within them.

    The factors of that level multiply to one of the `counts`. A count with too many factorings is left out.
    """
    op = chosen.op
    if across_nodes:
        most = topology.count_groups(int(chosen.group_size[0]), chosen.packed)
    else:
        sizes = range(1, max(topology.node_sizes) + 1)
        most = max(size for size in sizes if topology.count_groups(size, chosen.packed) >= chosen.groups[0])
    counts = sorted({min(count, most) for count in counts}, reverse=True)
    caps = tuple(min(op.most_parts(index), most) for index in range(len(op.indices)))
    by_count = _factorings(most, caps) or {}
    present = chosen.nodes if across_nodes else chosen.devices
    tables = (by_count[count] for count in counts if count in by_count)
    factors = np.hstack([present, *(table for table in tables if table.shape[1] <= _MAX_OTHER_FACTORS)])
    is_new = (factors != present).any(axis=0)
    factors = np.hstack([present, factors[:, is_new]])
    copies = chosen.take(np.zeros(factors.shape[1], int))
    varied = replace(copies, nodes=factors) if across_nodes else replace(copies, devices=factors)
    return varied.take(can_cut(op, varied.parts))


def with_even_scatter(grids: Grids, shardings: Sequence[Sharding]) -> Grids:
    """Return each grid, and each again with `even` set where that changes how one of these tensors lies."""
    even = replace(grids, even=~grids.even)
    differs = np.zeros(len(grids), bool)
    for sharding in shardings:
        differs |= (grids.tile_counts(sharding) != even.tile_counts(sharding)).any(axis=0)
    return grids.concatenate(even.take(differs))


def with_reuses(grids: Grids, reads: Sequence[int]) -> Grids:
    """Return each mapping with and without each of these reads reusing the tiles that an earlier step gathered."""
    for read in reads:
        is_this_read = (np.arange(len(grids.reuses)) == read)[:, None]
        grids = grids.concatenate(replace(grids, reuses=grids.reuses | is_this_read))
    return grids
