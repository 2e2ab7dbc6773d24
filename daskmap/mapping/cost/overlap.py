"""What a step gains by overlap, and the memory that this takes.

A device looks one round ahead. While a round's kernel runs, the next round's pieces and file reads arrive, and the last
round's writes drain. So one batch of each transfer is never hidden, and each other batch hides behind one kernel at
most. Merges and halos wait for the kernel that makes them, and do not overlap.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.tables import Background, CostTable
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.topology import Topology

ROUND_PENALTY = 0.02
"""Each doubling of a step's rounds must gain this fraction of its time, for the costs that the model does not see."""


class Overlap(NamedTuple):
    """For each mapping of one step, the seconds that overlap hides and the bytes that it adds."""

    hidden_seconds: Floats
    device_bytes: Floats
    host_bytes: Floats


def overlap_of(tables: Sequence[CostTable], grids: Grids, topology: Topology) -> Overlap:
    """Return the overlap of a step, from the exact tables of its cost. Every other step has one mapping in those."""
    rounds = grids.rounds.prod(axis=0)
    round_seconds = _compute_seconds(tables, grids) / rounds

    hidden_seconds = np.zeros(len(grids))
    device_bytes = np.zeros(len(grids))
    for background in filter(None, (table.background for table in tables)):
        batches = background.batches
        batch_seconds = np.ravel(background.seconds) / batches
        hidden_seconds += (batches - 1) * np.minimum(batch_seconds, round_seconds)
        # A device spends its allowance on whatever comes first, so that must cover transfers that gain nothing too.
        device_bytes += (batches > 1) * np.ravel(background.batch_bytes)
    hidden_seconds = np.minimum(hidden_seconds, (rounds - 1) * round_seconds)
    device_bytes = np.ceil(device_bytes) * (hidden_seconds > 0)

    # Any of the allowance may go to pieces, if only to those of the next step.
    relays_pieces = bool(topology.host and topology.host.relays_pieces) and topology.devices > 1
    return Overlap(hidden_seconds, device_bytes, host_bytes=device_bytes * relays_pieces)


def credit_overlap(tables: Sequence[CostTable], grids: Grids, overlaps: Bools) -> list[CostTable]:
    """Return a step's tables, in which the mappings that overlap take less time and more memory.

    This is `overlap_of`, as a sum of tables on two steps. For that each transfer may hide behind only its own share of
    the kernels' time, which follows its mean over the other step's mappings.
    """
    rounds = grids.rounds.prod(axis=0)
    round_seconds = _compute_seconds(tables, grids) / rounds

    def mean_idle_seconds(background: Background) -> Floats:
        idle_seconds = background.seconds * (background.batches > 1)
        return idle_seconds.reshape(-1, len(grids)).mean(axis=0)

    all_idle_seconds = sum(mean_idle_seconds(table.background) for table in tables if table.background)
    credited = []
    for table in tables:
        if background := table.background:
            batches = background.batches
            share = mean_idle_seconds(background) / np.maximum(all_idle_seconds, 1e-300)
            hidden_seconds = (batches - 1) * np.minimum(background.seconds / batches, round_seconds)
            hidden_seconds = np.minimum(hidden_seconds, share * (rounds - 1) * round_seconds)
            added_bytes = background.batch_bytes * (overlaps & (batches > 1))
            table = replace(table, seconds=table.seconds - hidden_seconds * overlaps, memory=table.memory + added_bytes)
        elif "compute_seconds" in table.totals:
            penalty_seconds = ROUND_PENALTY * np.log2(rounds) * table.totals["compute_seconds"]
            table = replace(table, seconds=table.seconds + penalty_seconds * overlaps)
        credited.append(table)
    return credited


def _compute_seconds(tables: Sequence[CostTable], grids: Grids) -> Floats:
    computing = (table for table in tables if "compute_seconds" in table.totals)
    return sum((table.totals["compute_seconds"] for table in computing), np.zeros(len(grids)))
