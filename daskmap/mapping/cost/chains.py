"""What a chain's kernel costs: its inner steps' work, as often as the blocks repeat it, and the blocks' memory."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.mapping.space.grids import Floats
from daskmap.program.box import Shape
from daskmap.program.slicing import Amounts, Slicing
from daskmap.topology import Rates

_CACHE_SPEEDUP = 4
"""How many times faster than its memory a device's cache is taken to be."""
PASSES_PER_FIRST_TOUCH = 4
"""The page faults on fresh memory take as long as so many passes over it."""
_TASKS_PER_CALL = 2
"""Calling an inner step on one block takes as long as interpreting this many tasks."""


class Blocks(NamedTuple):
    """How a device works through its share. Each array has a row for each sliced index, and a column for each case."""

    shares: Floats
    """The length of the device's share."""
    counts: Floats
    """How many blocks that makes, over all rounds."""
    lengths: Floats
    """The length of the longest block."""

    @classmethod
    def of(cls, shares: Floats, boxes: Floats, rounds: Any, block: Floats) -> "Blocks":
        """Return the blocks of a share that takes so many `rounds`, with a box of these lengths in each."""
        return cls(shares, rounds * np.ceil(boxes / block), np.minimum(boxes, block))


class ChainCost(NamedTuple):
    compute_seconds: Floats
    overhead_seconds: Floats
    workspace_bytes: Floats

    @property
    def seconds(self) -> Floats:
        return self.compute_seconds + self.overhead_seconds


class AmountTable:
    """Some amounts as arrays, with a row for each."""

    def __init__(self, amounts: Amounts, extents: Shape) -> None:
        self._has_index = np.zeros((len(amounts), len(extents)))
        for row, amount in enumerate(amounts):
            self._has_index[row, list(amount.indices)] = 1
        totals = np.array([amount.total for amount in amounts], float)
        self._log_per_point = (np.log(totals) - self._has_index @ np.log(np.array(extents, float)))[:, None]

    def in_one_block(self, log_lengths: Floats) -> Floats:
        return np.exp(self._log_per_point + self._has_index @ log_lengths)

    def in_all_blocks(self, log_shares: Floats, log_counts: Floats) -> Floats:
        repeated = self._has_index @ (log_shares - log_counts) + log_counts.sum(axis=0)
        return np.exp(self._log_per_point + repeated)


class ChainModel:
    """The costs of one chain for any blocks, whatever the lengths that its Slicing has."""

    def __init__(self, slicing: Slicing, extents: Shape) -> None:
        """`extents` are those of the sliced indices."""
        self._inner_steps = slicing.inner_steps
        self._has_costly_calls = slicing.has_costly_calls
        self._mirrored = slicing.mirrored
        self._halo = np.array(slicing.halo, float)[:, None]
        self._extents = np.array(extents, float)[:, None]
        work = (slicing.flops, slicing.half_precision_flops, slicing.outer_bytes, slicing.inner_bytes)
        self._work = AmountTable(sum(work, ()), extents)
        self._work_kinds = _memberships(work)
        self._counted_flops = AmountTable(slicing.counted_flops, extents)
        self._buffers = AmountTable(sum(slicing.buffers, ()), extents)
        self._buffer_starts = np.cumsum([0, *map(len, slicing.buffers)])[:-1]
        self._workspaces = AmountTable(sum(slicing.workspaces, ()), extents)
        self._workspace_steps = _memberships(slicing.workspaces)

    def cost(self, blocks: Blocks, rates: Rates) -> ChainCost:
        """Return the seconds of a device's share, and the bytes that it needs beside the operands and the results."""
        lengths = self._widened(blocks.lengths)
        blocks = Blocks(blocks.shares + blocks.counts * (lengths - blocks.lengths), blocks.counts, lengths)
        log_lengths = np.log(blocks.lengths)
        buffer_bytes = np.maximum.reduceat(self._buffers.in_one_block(log_lengths), self._buffer_starts).sum(axis=0)
        step_bytes = (self._workspace_steps @ self._workspaces.in_one_block(log_lengths)).max(axis=0, initial=0)

        work = self._work.in_all_blocks(np.log(blocks.shares), np.log(blocks.counts))
        flops, half_precision_flops, outer_bytes, inner_bytes = self._work_kinds @ work
        arithmetic_seconds = (flops + half_precision_flops / rates.half_precision_speedup) / rates.flop_rate
        if self._mirrored:
            # Where a share has an odd number of blocks, the busiest device computes more than half of them.
            arithmetic_seconds = arithmetic_seconds * (1 + 1 / blocks.counts[list(self._mirrored)].prod(axis=0))
        speedup = np.where(np.rint(buffer_bytes) <= rates.cache_bytes, _CACHE_SPEEDUP, 1)
        first_touched_bytes = PASSES_PER_FIRST_TOUCH * buffer_bytes if self._has_costly_calls else 0
        memory_seconds = (outer_bytes + inner_bytes / speedup + first_touched_bytes) / rates.memory_bandwidth
        calls = self._inner_steps * blocks.counts.prod(axis=0)
        overhead_seconds = calls * _TASKS_PER_CALL * rates.task_seconds
        return ChainCost(arithmetic_seconds + memory_seconds, overhead_seconds, np.rint(buffer_bytes + step_bytes))

    def spread_of_memory(self, lengths: Floats) -> Floats:
        """Return a measure of memory that falls whenever a large block shrinks, even if another is as large."""
        log_lengths = np.log(self._widened(lengths))
        sizes = np.vstack([self._buffers.in_one_block(log_lengths), self._workspaces.in_one_block(log_lengths)])
        return np.sqrt(1 + np.square(sizes).sum(axis=0))

    def _widened(self, lengths: Floats) -> Floats:
        return np.minimum(lengths + self._halo, self._extents) if len(self._halo) else lengths

    def counted_flops(self, shares: Floats, counts: Floats) -> Floats:
        """Return the arithmetic operations of so many blocks, which together have these lengths."""
        return self._counted_flops.in_all_blocks(np.log(shares), np.log(counts)).sum(axis=0)


def _memberships(groups: tuple[Amounts, ...]) -> Floats:
    """Return a matrix with a row for each group, which picks its amounts from those of all the groups."""
    return np.repeat(np.eye(len(groups)), [len(group) for group in groups], axis=1)


chain_model = lru_cache(maxsize=256)(ChainModel)


def chain_cost(slicing: Slicing, extents: Shape, shares: Floats, boxes: Floats, rounds: Any, rates: Rates) -> ChainCost:
    """Return what a chain's Op costs a device. The arrays have a row for each of the Op's indices."""
    count = len(slicing.block)
    block = np.array(slicing.block, float)[:, None]
    blocks = Blocks.of(shares[:count], boxes[:count], rounds[:count], block)
    return chain_model(slicing, extents[:count]).cost(blocks, rates)


@lru_cache(maxsize=4096)
def chain_cost_of_box(slicing: Slicing, extents: Shape, lengths: Shape, rates: Rates) -> ChainCost:
    """Return what one call of a chain's kernel costs, on a box of these lengths."""
    box = np.array(lengths, float)[:, None]
    return chain_cost(slicing, extents, box, box, np.ones_like(box), rates)
