"""Cuts a chain for a machine in a few milliseconds, by halving one index after another: the one that costs least.

It does so for the nodes and their devices, then for rounds until the operands fit, and then for blocks. For a tensor
network, that is how cotengra slices (Gray and Kourtis). Only the blocks are kept, since the mapper cuts better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from daskmap.kernels.chain.blocks import ALIGNMENT, LEAST_ALIGNED_LENGTH
from daskmap.mapping.cost.chains import AmountTable, Blocks, ChainModel
from daskmap.mapping.space.grids import Floats
from daskmap.program.box import Shape
from daskmap.program.slicing import Amounts, Slicing
from daskmap.topology import Topology

_OPERAND_FRACTION = 1 / 2
_USABLE_FRACTION = 3 / 4
"""Of the budget, the gathered operands should take at most the first fraction, and with the blocks the second."""
_MAX_SLOWDOWN = 100
_PATIENT_SECONDS = 1.0
"""Blocks stop shrinking once a chain takes over this many seconds, and that many times longer than it would whole."""
_TOLERATED_SLOWDOWN = 1.005
"""Blocks that are this nearly as fast are taken for being smaller, which leaves memory for overlap."""
_HOPELESS_SLOWDOWN = 1.25
"""Smaller blocks will not make up for this much by fitting the cache."""
_WINDOWS_PER_BLOCK = 12
_AMPLE_BLOCK_POINTS = 1 << 20
"""A block is at most so many windows long, unless it would then have fewer points than this."""


@dataclass(frozen=True, slots=True)
class Room:
    """The machine, and the memory that a chain may count on."""

    topology: Topology
    memory: float
    workspace: float
    """What its blocks should take at most."""

    def seconds_to_move(self, nbytes: float) -> float:
        """Return the time of giving a tensor another layout, in which each device's whole share leaves it."""
        topology = self.topology
        bandwidth = topology.rates.intra_node_bandwidth
        if len(topology.node_sizes) > 1:
            bandwidth = min(bandwidth, topology.rates.inter_node_bandwidth / max(topology.node_sizes))
        return nbytes / topology.devices / bandwidth if topology.devices > 1 else 0.0


class Cost(NamedTuple):
    """About what a step costs a device."""

    excess_bytes: float
    """By how much it would overflow the device."""
    kernel_seconds: float
    transfer_seconds: float

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.transfer_seconds


@lru_cache(maxsize=1024)
def cut_by_halving(slicing: Slicing, tiles: Amounts, room: Room, has_blocks: bool) -> tuple[Cost, Shape]:
    """Return a chain's cost, and the lengths of its block.

    The Slicing's own block is all of each index. `tiles` are the bytes of the operands and the results.
    """
    cutter = _Cutter(slicing, tiles, room)
    transfer_seconds = cutter.cut_among_devices()
    gathered_bytes = cutter.cut_into_rounds()
    seconds, workspace_bytes, lengths = cutter.cut_into_blocks() if has_blocks else cutter.without_blocks()
    excess_bytes = max(gathered_bytes + workspace_bytes - _USABLE_FRACTION * room.memory, 0.0)
    return Cost(excess_bytes, seconds, transfer_seconds), tuple(map(int, lengths.ravel()))


class _Cutter:
    """Halves a chain's indices. Lengths are arrays with a row for each index, and a column for each alternative."""

    def __init__(self, slicing: Slicing, tiles: Amounts, room: Room) -> None:
        self._model = ChainModel(slicing, slicing.block)
        self._tiles = AmountTable(tiles, slicing.block)
        self._total_bytes = np.array([tile.total for tile in tiles], float)[:, None]
        self._room = room
        self._mirrored = list(slicing.mirrored or ())
        self._halo = slicing.halo
        self._share = np.array(slicing.block, float)[:, None]
        """The lengths of one device's share."""
        self._box = self._share
        """The lengths of one round."""

    def cut_among_devices(self) -> float:
        """Find a device's share, and return the seconds in which it gets its operands and merges its results."""
        topology = self._room.topology
        nodes = len(topology.node_sizes)
        rates = topology.rates
        levels = [(nodes, rates.inter_node_bandwidth), (topology.devices // nodes, rates.intra_node_bandwidth)]
        seconds = 0.0
        parts = 1
        for count, bandwidth in levels:
            level_seconds = 0.0
            for _ in range(round(math.log2(count))):
                shares = _halves(self._share)
                if not shares.shape[1]:
                    break
                parts *= 2
                moved_bytes = np.maximum(self._tile_bytes(shares) - self._total_bytes / parts, 0).sum(axis=0)
                compute_seconds = self._seconds(shares, shares) * parts / topology.devices
                best = np.argmin(compute_seconds + moved_bytes / bandwidth)
                self._share = self._box = shares[:, [best]]
                level_seconds = float(moved_bytes[best]) / bandwidth
            seconds += level_seconds
        return seconds

    def cut_into_rounds(self) -> float:
        """Find a round's box, and return the bytes that it gathers."""
        while self._gathered_bytes() > _OPERAND_FRACTION * self._room.memory:
            boxes = _halves(self._box)
            added_seconds = self._seconds(self._share, boxes) - self._seconds(self._share, self._box)
            shrinking = self._tile_bytes(self._box).sum() / self._tile_bytes(boxes).sum(axis=0)
            best = _cheapest(added_seconds, shrinking)
            if best is None:
                break
            self._box = boxes[:, [best]]
        return self._gathered_bytes()

    def without_blocks(self) -> tuple[float, float, Floats]:
        return self._seconds(self._share, self._box).item(), 0.0, self._box

    def cut_into_blocks(self) -> tuple[float, float, Floats]:
        """Return the seconds, the bytes and the lengths of the fastest blocks that fit, or else of the smallest."""
        lengths = self._box.copy()
        # Halos favour long blocks. But a chain that streams has short rounds, which would cut those to slivers.
        for index in np.flatnonzero(self._halo):
            ample_length = math.ceil(_AMPLE_BLOCK_POINTS * lengths[index, 0] / lengths.prod())
            lengths[index] = min(lengths[index, 0], max(_WINDOWS_PER_BLOCK * (self._halo[index] + 1), ample_length))
        lengths[self._mirrored] = lengths[self._mirrored].min(initial=math.inf)
        seconds, workspace_bytes = (each.item() for each in self._cost(self._share, lengths))
        most_seconds = max(_MAX_SLOWDOWN * seconds, _PATIENT_SECONDS)
        least_seconds = seconds
        best = (seconds, workspace_bytes, lengths)
        while seconds < (_HOPELESS_SLOWDOWN * best[0] if best[1] <= self._room.workspace else most_seconds):
            halves = _halves(lengths, self._mirrored)
            all_seconds, all_bytes = self._cost(self._share, halves)
            shrinking = self._model.spread_of_memory(lengths) / self._model.spread_of_memory(halves)
            chosen = _cheapest(all_seconds - seconds, shrinking)
            if chosen is None:
                break
            seconds = float(all_seconds[chosen])
            lengths = halves[:, [chosen]]
            is_too_large = best[1] > self._room.workspace
            least_seconds = seconds if is_too_large else min(least_seconds, seconds)
            if seconds <= _TOLERATED_SLOWDOWN * least_seconds:
                best = (seconds, float(all_bytes[chosen]), lengths)
        return best

    def _cost(self, shares: Floats, lengths: Floats) -> tuple[Floats, Floats]:
        blocks = Blocks(shares, np.ceil(shares / lengths), lengths)
        cost = self._model.cost(blocks, self._room.topology.rates)
        return cost.seconds, cost.workspace_bytes

    def _seconds(self, shares: Floats, lengths: Floats) -> Floats:
        return self._cost(shares, lengths)[0]

    def _tile_bytes(self, lengths: Floats) -> Floats:
        return self._tiles.in_one_block(np.log(lengths))

    def _gathered_bytes(self) -> float:
        """Return the bytes of a round's copies: the tiles that are well over a device's share of their tensor."""
        tile_bytes = self._tile_bytes(self._box)
        is_gathered = tile_bytes > 1.5 * self._total_bytes / self._room.topology.devices
        return float(tile_bytes[is_gathered].sum())


def _halves(lengths: Floats, together: Sequence[int] = ()) -> Floats:
    """Return one column of lengths with each index halved in turn. Those `together` are halved at once."""
    is_halved = np.eye(len(lengths), dtype=bool)
    is_halved[np.ix_(together, together)] = True
    multiple = np.where(lengths >= 2 * LEAST_ALIGNED_LENGTH, ALIGNMENT, 1)
    halves = np.ceil(lengths / 2 / multiple) * multiple
    return np.where(is_halved, halves, lengths)[:, lengths[:, 0] > 1]


def _cheapest(added_seconds: Floats, shrinking: Floats) -> int | None:
    """Return the alternative that adds least time for the factor by which it shrinks memory, if any shrinks it."""
    gains = np.log(shrinking)
    useful = np.flatnonzero(gains > 1e-3)
    if not len(useful):
        return None
    return int(useful[np.argmin(added_seconds[useful] / gains[useful])])
