"""Builds each step's search space: its candidates, cheap bounds on their cost, and the order in which to try them."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from daskmap.mapping.cost.model import CostModel, Estimate
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.space.candidates import Candidates, list_candidates, with_even_scatter, with_reuses
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.mapping.space.orders import index_lifetimes, index_orders
from daskmap.mapping.space.rounds import has_streams, with_rounds, with_streaming_rounds, with_time_rounds
from daskmap.program.items import Ints
from daskmap.program.program import Use

_FEW_GRIDS = 200
"""With more, and memory to spare, a step that has neighbours is not also tried with even scattering."""
_STREAMING_GRIDS = 256
"""A step that streams has many rounds to choose from, so only its most promising grids get them."""
_MEMORY_WEIGHTS = (1, 30)
"""In each of these further rankings, taking all the free memory counts as so many times a candidate's seconds."""


@dataclass(frozen=True, slots=True)
class Space:
    """The candidates among which the search chooses for one step. A candidate is known by its number here."""

    grids: Grids
    """The most promising come first."""
    least_seconds: Floats
    """A lower bound for each candidate, whatever the other steps do."""
    leanest: int
    """The candidate that is likely to need least memory."""
    omitted_seconds: float
    """A lower bound for any mapping that is not here."""

    @property
    def all_least_seconds(self) -> Floats:
        """The lower bound of each candidate, and last that of the omitted mappings."""
        return np.append(self.least_seconds, self.omitted_seconds)


def cheapest_first(scores: Floats) -> Ints:
    """Return the order that sorts the scores. Those that differ only by rounding keep their order."""
    return np.argsort(scores.astype(np.float32), kind="stable")


def build_spaces(
    model: CostModel, spread: bool, memory: float, pins: Mapping[int, StepMapping], most_kept: int
) -> list[Space]:
    """Return a Space for each step, of about `most_kept` candidates at most. Steps that are alike share one.

    With a finite `memory`, steps may run in rounds. A pinned step has just its one mapping.
    """
    program = model.program
    topology = model.topology
    # However the other steps are mapped, their live tensors take at least an even share of each device.
    live_shares = model.live_bytes() / topology.devices

    # Beside steps that are spread, a loop's replicated steps may take as few devices as suits them.
    looped_ops = [step.op for step, loops in zip(program.steps, program.loops_around, strict=True) if loops]
    has_cut_steps = any(op.writes and not op.is_replicated for op in looped_ops)

    known: dict[Hashable, Space] = {}
    spaces = []
    steps = zip(program.steps, index_orders(program), index_lifetimes(program), strict=True)
    for number, (step, order, lifetimes) in enumerate(steps):
        laid_out_bytes = sum(program.tensors[tensor].nbytes for tensor in model.laid_out[number])
        other_tensors_bytes = live_shares[number] - laid_out_bytes / topology.devices
        free_bytes = memory - model.base_bytes - other_tensors_bytes
        reusable = [read for read in range(len(step.inputs)) if Use(number, read) in program.reuse_sources]
        must_spread = spread and not (step.op.is_replicated and has_cut_steps)
        key = (model.kinds[number], order, lifetimes, free_bytes, tuple(reusable), pins.get(number))
        if key not in known:
            omitted_seconds = math.inf
            if number in pins:
                found = Candidates(Grids.of(step.op, pins[number]))
            else:
                most_devices = None if must_spread else topology.devices
                if not spread and math.isinf(memory):
                    most_devices, omitted_seconds = model.device_limit(number)
                found = list_candidates(step.op, order, lifetimes, topology, most_devices)
                grids = _add_variants(model, number, found.grids, reusable, free_bytes)
                found = replace(found, grids=grids)
            known[key] = _make_space(model, number, found, free_bytes, most_kept, omitted_seconds)
        spaces.append(known[key])
    return spaces


def _add_variants(model: CostModel, number: int, grids: Grids, reusable: list[int], free_bytes: float) -> Grids:
    """Add to a step's grids those with even scattering, with rounds, and with reuse of the `reusable` reads."""
    program = model.program
    step = program.steps[number]
    is_memory_short = math.isfinite(free_bytes)
    can_afford_more = len(grids) <= _FEW_GRIDS or not model.pair_count
    if model.topology.rates.message_seconds and (is_memory_short or can_afford_more):
        grids = with_even_scatter(grids, model.shardings(number))

    if is_memory_short and has_streams(program, step):
        estimate = model.estimate(number, grids)
        fastest = np.argsort(estimate.least_seconds, kind="stable")[:_STREAMING_GRIDS]
        leanest = np.argsort(estimate.likely_bytes, kind="stable")[:_STREAMING_GRIDS]
        grids = with_streaming_rounds(grids.take(np.union1d(fastest, leanest)), program, step, free_bytes)
    elif step.op.time is not None:
        if not has_streams(program, step):
            grids = with_time_rounds(grids)
    elif is_memory_short:
        grids = with_rounds(grids, program, step)
    return with_reuses(grids, reusable) if model.topology.devices > 1 else grids


def _make_space(
    model: CostModel, step: int, found: Candidates, free_bytes: float, most_kept: int, omitted_seconds: float
) -> Space:
    """Keep the most promising candidates, and lower `omitted_seconds` so that it covers the rest."""
    grids = found.grids
    estimate = model.estimate(step, grids)
    seconds = estimate.least_seconds
    if not found.has_every_node_count:
        omitted_seconds = min(omitted_seconds, 0.0)
    elif not found.is_exhaustive:
        loose_seconds = model.estimate(step, grids, loosely=True).least_seconds
        omitted_seconds = min(omitted_seconds, float(loose_seconds.min()))

    patterns = _reuse_patterns(grids)
    without_reuse = np.flatnonzero(patterns == 0)
    if math.isfinite(free_bytes):
        by_memory = np.lexsort((seconds[without_reuse], estimate.likely_bytes[without_reuse]))
        leanest = without_reuse[by_memory[0]]
    else:
        leanest = without_reuse[seconds[without_reuse].argmin()]

    may_fit = estimate.least_bytes <= free_bytes * (1 + 1e-9)
    kept = _rank(estimate, patterns, may_fit, free_bytes, most_kept)
    if leanest not in kept:
        kept = np.append(kept, leanest)
    is_omitted = may_fit.copy()
    is_omitted[kept] = False
    return Space(
        grids.take(kept),
        least_seconds=seconds[kept],
        leanest=int(np.flatnonzero(kept == leanest)[0]),
        omitted_seconds=min(omitted_seconds, float(seconds[is_omitted].min(initial=np.inf))),
    )


def _reuse_patterns(grids: Grids) -> Ints:
    """Return a number for each mapping, whose bits say which of its reads reuse tiles."""
    patterns = np.zeros(len(grids), np.int64)
    for reuses in grids.reuses[grids.reuses.any(axis=1)]:
        patterns = 2 * patterns + reuses
    return patterns


def _rank(estimate: Estimate, patterns: Ints, may_fit: Bools, free_bytes: float, most: int) -> Ints:
    """Return the most promising candidates that may fit, taken in turn from several rankings.

    Each pattern of reuse has a ranking by time and, if memory is short, further ones that weigh memory too.
    """
    seconds = estimate.least_seconds
    scores = [seconds]
    if math.isfinite(free_bytes):
        for weight in _MEMORY_WEIGHTS:
            scores.append(seconds * (1 + weight * estimate.likely_bytes / max(free_bytes, 1)))
    best_rank = np.full(len(seconds), np.inf)
    for pattern in range(patterns.max() + 1):
        candidates = np.flatnonzero(may_fit & (patterns == pattern))
        for score in scores:
            best = candidates
            if len(candidates) > most:
                threshold = np.partition(score[candidates], most)[most]
                best = candidates[score[candidates] <= threshold]
            best = best[cheapest_first(score[best])]
            best_rank[best] = np.minimum(best_rank[best], np.arange(len(best)))
    ranked = np.flatnonzero(np.isfinite(best_rank))
    return ranked[np.argsort(best_rank[ranked], kind="stable")][:most]
