"""The Mappings among which the mapper chooses for each step."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.space.grids import Bools, Grids, Sharding
from daskmap.program.items import Ints
from daskmap.program.op import Op, Role
from daskmap.topology import Topology

_MOST_GRIDS = 100_000

Bundles = tuple[tuple[int, ...], ...]
"""Indices that take their factors together, each bundle in the order in which they are cut."""


@dataclass(frozen=True, slots=True)
class Candidates:
    grids: Grids
    exhaustive: bool = True
    """False if there were too many grids, and only one of those that differ within a role is listed."""
    every_count: bool = True
    """False if even so there were too many, and some counts of nodes were left out."""


def one_device(op: Op, order: tuple[int, ...]) -> StepMapping:
    ones = (1,) * len(op.indices)
    return StepMapping(ones, ones, ones, order, False, False, (False,) * len(op.reads))


def candidates(
    op: Op, order: tuple[int, ...], lives: tuple[int, ...], topology: Topology, most: int | None
) -> Candidates:
    """Those on at most `most` devices; or, with None, those on as many as the extents allow."""
    found = _enumerate(op, order, lives, _Room(topology, not topology.is_uniform, most))
    if most is None and not found.grids.packed and found.grids.device_count[0] < topology.devices:
        # An extent of 3 fills three devices of 2 × 2 only if groups need not be nodes.
        packed = _enumerate(op, order, lives, _Room(topology, True, most))
        return max(found, packed, key=lambda each: each.grids.device_count[0])
    return found


@dataclass(frozen=True, slots=True)
class _Room:
    topology: Topology
    packed: bool
    most: int | None


def _enumerate(op: Op, order: tuple[int, ...], lives: tuple[int, ...], room: _Room) -> Candidates:
    cuttable = [i for i in order if op.most_parts(i) > 1]
    singly = tuple((index,) for index in cuttable)
    bundles = _bundles(op, cuttable, lives)
    attempts = [(singly, True), (bundles, True), *((bundles[:n], False) for n in range(len(bundles), -1, -1))]
    for chosen, every_count in attempts:
        if factors := _factors(op, chosen, room, every_count):
            break
    assert factors
    nodes, devices = factors
    # Among equal costs, those that cut long-lived indices come first.
    rows = np.argsort(-(np.array(lives) @ np.log2(nodes * nodes * devices)), kind="stable")
    nodes, devices = nodes[:, rows], devices[:, rows]
    flags = np.zeros((1 + len(op.reads), len(rows)), bool)
    grids = Grids(op, order, room.packed, nodes, devices, np.ones_like(nodes), flags[0], flags[1:])
    return Candidates(grids, chosen == singly and every_count, every_count)


def _bundles(op: Op, cuttable: list[int], lives: tuple[int, ...]) -> Bundles:
    """Indices that appear in the same tensors; the largest bundles first."""
    trailing = any(index.role is Role.TRAILING for index in op.indices)
    bundles: dict[tuple[bool, ...], list[int]] = {}
    for index in sorted(cuttable, key=lambda index: index if trailing else -lives[index]):
        role = (*(index in access.indices for access in op.reads), *(index in write.axes for write in op.writes))
        bundles.setdefault(role, []).append(index)
    return tuple(sorted(map(tuple, bundles.values()), key=lambda b: -math.prod(op.extents[i] for i in b)))


@lru_cache(maxsize=64)
def _factorings(limit: int, caps: tuple[int, ...]) -> dict[int, Ints] | None:
    """All tuples within `caps` whose product is at most `limit`, by product; None if they are too many."""
    rows, products = np.ones((0, 1), np.int64), np.ones(1, np.int64)
    for cap in caps:
        counts = np.minimum(limit // products, cap)
        if counts.sum() > 20 * _MOST_GRIDS // max(len(caps), 1):
            return None
        factor = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts) + 1
        rows, products = (np.vstack([np.repeat(rows, counts, axis=1), factor]), np.repeat(products, counts) * factor)
    by_product = np.argsort(products, kind="stable")
    values, starts = np.unique(products[by_product], return_index=True)
    return dict(zip(values.tolist(), np.split(rows[:, by_product], starts[1:], axis=1), strict=True))


def _factors(op: Op, bundles: Bundles, room: _Room, every_count: bool) -> tuple[Ints, Ints] | None:
    """Node and device factors of each index; None if there are too many."""
    sizes, most = room.topology.node_sizes, room.most or room.topology.devices
    extents = [math.prod(map(op.most_parts, bundle)) for bundle in bundles]
    across, inside = (
        _factorings(limit, tuple(min(extent, limit) for extent in extents))
        for limit in (min(most, sum(sizes) if room.packed else len(sizes)), min(most, max(sizes)))
    )
    if across is None or inside is None:
        return None
    shapes: dict[int, list[tuple[int, int]]] = {}
    for size in inside:
        seats = min(room.topology.groups_of(size, room.packed), most // size)
        for groups in across:
            odd_part = groups // (groups & -groups)
            if groups == seats or (groups < seats and (every_count or odd_part <= 3)):
                shapes.setdefault(groups * size, []).append((groups, size))

    batches = [shapes[count] for count in sorted(shapes, reverse=True)]
    for batch in batches if room.most is None else [list(itertools.chain(*batches))]:
        if sum(across[groups].shape[1] * inside[size].shape[1] for groups, size in batch) > _MOST_GRIDS:
            return None
        nodes = np.hstack([np.repeat(across[groups], inside[size].shape[1], axis=1) for groups, size in batch])
        devices = np.hstack([np.tile(inside[size], across[groups].shape[1]) for groups, size in batch])
        nodes, devices = _unbundled(op, bundles, nodes, devices)
        if (allowed := _allows_cuts(op, nodes * devices)).any():
            return nodes[:, allowed], devices[:, allowed]
    raise AssertionError("one device is always a candidate")


def _allows_cuts(op: Op, parts: Ints) -> Bools:
    allowed = np.ones(parts.shape[1], bool)
    for number, index in enumerate(op.indices):
        allowed &= parts[number] <= op.most_parts(number)
        if index.role is Role.TRAILING:
            allowed &= (parts[number] == 1) | (parts[number - 1] == op.indices[number - 1].extent)
    return allowed


def is_allowed(grids: Grids) -> bool:
    """Leaving rounds aside."""
    return bool(_allows_cuts(grids.op, grids.parts).all())


def _unbundled(op: Op, bundles: Bundles, nodes: Ints, devices: Ints) -> tuple[Ints, Ints]:
    factors = np.ones((2, len(op.indices), nodes.shape[1]), np.int64)
    for row, bundle in enumerate(bundles):
        if len(bundle) == 1:
            factors[:, bundle[0]] = nodes[row], devices[row]
            continue
        base = int(devices[row].max()) + 1
        pairs, which = np.unique(nodes[row] * base + devices[row], return_inverse=True)
        extents = tuple(map(op.most_parts, bundle))
        shares = np.array([_share_out(extents, *divmod(pair, base)) for pair in pairs.tolist()])
        factors[:, bundle] = shares[which].transpose(1, 2, 0)
    return factors[0], factors[1]


@lru_cache(maxsize=1 << 16)
def _share_out(extents: tuple[int, ...], *totals: int) -> list[list[int]]:
    """Give each prime factor of each total to the first extent that takes it well, or else the longest."""
    left, shares = list(extents), []
    for total in totals:
        share = [1] * len(extents)
        for prime in reversed(_primes(total)):
            suits = (n for n, length in enumerate(left) if length >= 8 * prime or (length and length % prime == 0))
            taker = next(suits, left.index(max(left)))
            share[taker] *= prime
            left[taker] //= prime
        shares.append(share)
    return shares


def _primes(number: int) -> list[int]:
    primes = []
    for prime in range(2, math.isqrt(number) + 1):
        while number % prime == 0:
            primes.append(prime)
            number //= prime
    return primes + [number] * (number > 1)


def with_even_scatter(grids: Grids, shardings: Sequence[Sharding]) -> Grids:
    """Each grid, and again with `even` set where that changes how one of these tensors lies."""
    even, differs = replace(grids, even=~grids.even), np.zeros(len(grids), bool)
    for sharding in shardings:
        differs |= (grids.tile_counts(sharding) != even.tile_counts(sharding)).any(axis=0)
    return grids.joined(even.take(differs))


def with_reuses(grids: Grids, reads: Sequence[int]) -> Grids:
    """Each Mapping, with and without each of these reads reusing its lender's tiles."""
    for read in reads:
        grids = grids.joined(replace(grids, reuses=grids.reuses | (np.arange(len(grids.reuses)) == read)[:, None]))
    return grids
