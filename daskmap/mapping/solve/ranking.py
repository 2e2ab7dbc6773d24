"""Builds each step's search space: its candidates, cheap bounds on their cost, and the order in which to try them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.model import CostModel, Estimate
from daskmap.mapping.progress import track
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.space.candidates import Candidates, list_candidates, with_even_scatter, with_reuses
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.mapping.space.orders import index_lifetimes, index_orders
from daskmap.mapping.space.rounds import has_streams, with_rounds, with_streaming_rounds, with_time_rounds
from daskmap.program.items import Ints
from daskmap.program.program import Program, Use

_FEW_GRIDS = 200
"""With more, and memory to spare, a step that has neighbours is not also tried with even scattering."""
_STREAMING_GRIDS = 256
"""A step that streams has many rounds to choose from, so only its most promising grids get them."""
_PRESCREENING = 64
"""Memory is estimated for so many times the grids that are kept."""
_FREE_MEMORY_BITS = 3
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
    overlaps: Bools | None = None
    """Which candidates overlap their transfers with their kernels, if any may."""

    @property
    def all_least_seconds(self) -> Floats:
        """The lower bound of each candidate, and last that of the omitted mappings."""
        return np.append(self.least_seconds, self.omitted_seconds)


class _Listing(NamedTuple):
    """The candidates of a step, before the free memory has ranked them."""

    grids: Grids
    estimate: Estimate
    omitted_seconds: float

    @classmethod
    def of(cls, model: CostModel, step: int, grids: Grids, omitted_seconds: float) -> "_Listing":
        # Estimating leaves large arrays cached on the Grids, so it gets a copy.
        return cls(grids, model.estimate(step, replace(grids)), omitted_seconds)


def least_seconds(spaces: Sequence[Space]) -> float:
    """Return a lower bound on the seconds of any plan: the sum of each step's least."""
    return sum(float(space.all_least_seconds.min()) for space in spaces)


def leanest_mappings(spaces: Sequence[Space]) -> tuple[StepMapping, ...]:
    return tuple(space.grids.mapping(space.leanest) for space in spaces)


def cheapest_first(scores: Floats) -> Ints:
    """Return the order that sorts the scores. Those that differ only by rounding keep their order."""
    return np.argsort(scores.astype(np.float32), kind="stable")


def build_spaces(
    model: CostModel, spread: bool, memory: float, pins: Mapping[int, StepMapping], effort: Effort
) -> list[Space]:
    """Return a Space for each step. Steps that are alike share one.

    With a finite `memory`, steps may run in rounds. A pinned step has just its one mapping.
    """
    program = model.program
    topology = model.topology
    # However the other steps are mapped, their live tensors take at least an even share of each device.
    live_shares = model.live_bytes() / topology.devices

    # Beside steps that are spread, a loop's replicated steps may take as few devices as suits them.
    looped_ops = [step.op for step, loops in zip(program.steps, program.loops_around, strict=True) if loops]
    has_cut_steps = any(op.writes and not op.is_replicated for op in looped_ops)

    listings: dict[Hashable, _Listing] = {}
    known: dict[Hashable, Space] = {}
    spaces = []
    steps = list(zip(program.steps, index_orders(program), index_lifetimes(program), strict=True))
    for number, (step, order, lifetimes) in enumerate(track("listing the candidates of each step", steps)):
        laid_out_bytes = sum(program.tensors[tensor].nbytes for tensor in model.laid_out[number])
        other_tensors_bytes = live_shares[number] - laid_out_bytes / topology.devices
        free_bytes = memory - model.base_bytes - other_tensors_bytes
        streams = has_streams(program, step)
        if effort.is_long and not streams:
            free_bytes = round_up(free_bytes)
        # Only the rounds of a step that streams are listed to suit the free memory.
        kind = (model.kinds[number], order, lifetimes, reusable_reads(program, number), pins.get(number))
        key = (kind, free_bytes if streams else None)
        if key not in listings and number in pins:
            listings[key] = _Listing.of(model, number, Grids.of(step.op, pins[number]), omitted_seconds=math.inf)
        elif key not in listings:
            must_spread = spread and not (step.op.is_replicated and has_cut_steps)
            most_devices = None if must_spread else topology.devices
            omitted_seconds = math.inf
            if not spread and math.isinf(memory):
                most_devices, omitted_seconds = model.device_limit(number)
            found = list_candidates(step.op, order, lifetimes, topology, most_devices, effort.listed_grids)
            listings[key] = _list_variants(model, number, found, free_bytes, effort, omitted_seconds)
        if (kind, free_bytes) not in known:
            space = _make_space(listings[key], free_bytes, effort.candidates)
            if effort.seeks_proof and math.isfinite(free_bytes):
                space = _refine(model, number, space, free_bytes)
            known[kind, free_bytes] = space
        spaces.append(known[kind, free_bytes])
    return spaces


def round_up(nbytes: float) -> float:
    """Round free memory up to a few leading bits, so that steps with about as much can share their candidates."""
    if not math.isfinite(nbytes):
        return nbytes
    mantissa, exponent = math.frexp(nbytes)
    return math.ldexp(math.ceil(math.ldexp(mantissa, _FREE_MEMORY_BITS)), exponent - _FREE_MEMORY_BITS)


def reusable_reads(program: Program, step: int) -> tuple[int, ...]:
    """Return the reads of a step that might reuse the tiles that an earlier step gathered."""
    reads = range(len(program.steps[step].inputs))
    return tuple(read for read in reads if Use(step, read) in program.reuse_sources)


def _list_variants(
    model: CostModel, step: int, found: Candidates, free_bytes: float, effort: Effort, omitted_seconds: float
) -> _Listing:
    """Estimate the variants of a step's most promising grids, and lower `omitted_seconds` to cover the other grids."""
    grids = found.grids
    is_memory_short = math.isfinite(free_bytes)
    most = effort.grids_with_rounds if is_memory_short else effort.grids
    # Rounds of time may make a grid faster, so nothing bounds those that are left out.
    is_screened = len(grids) > most and grids.op.time is None
    if not found.has_every_node_count:
        omitted_seconds = min(omitted_seconds, model.least_compute_seconds(step))
    if is_screened or (found.has_every_node_count and not found.is_exhaustive):
        reuses = np.zeros_like(grids.reuses)
        reuses[list(reusable_reads(model.program, step))] = True
        floors = model.estimate(step, replace(grids, reuses=reuses), loosely=True).least_seconds
        if not found.is_exhaustive:
            omitted_seconds = min(omitted_seconds, float(floors.min()))
        if is_screened:
            kept = np.sort(_screen(model, step, grids, floors, is_memory_short, most))
            omitted_seconds = min(omitted_seconds, float(np.delete(floors, kept).min()))
            grids = grids.take(kept)
    can_afford_more = len(found.grids) <= _FEW_GRIDS or not model.pair_count
    grids = add_variants(model, step, grids, free_bytes, scatters_evenly=is_memory_short or can_afford_more)
    return _Listing.of(model, step, grids, omitted_seconds)


def _screen(model: CostModel, step: int, grids: Grids, floors: Floats, is_memory_short: bool, most: int) -> Ints:
    """Return the grids whose variants are worth listing. No variant of a grid takes less than its floor."""
    if is_memory_short and len(grids) > 2 * _PRESCREENING * most:
        # The leanest grids use most devices, and share little among them.
        by_size = floors / grids.device_count.astype(float) ** 2
        some = np.sort(interleave([floors, by_size], [np.arange(len(grids))], _PRESCREENING * most))
        return some[_screen(model, step, grids.take(some), floors[some], is_memory_short, most)]
    scores = [floors]
    if is_memory_short:
        estimate = model.estimate(step, replace(grids, even=np.ones(len(grids), bool)))
        scores += [estimate.least_seconds, estimate.least_seconds * estimate.likely_bytes, estimate.likely_bytes]
    elif reusable_reads(model.program, step):
        scores.append(model.estimate(step, grids, loosely=True).least_seconds)
    return interleave(scores, [np.arange(len(grids))], most)


def add_variants(model: CostModel, number: int, grids: Grids, free_bytes: float, scatters_evenly: bool) -> Grids:
    """Add to a step's grids those with even scattering, with rounds if `free_bytes` is finite, and with reuse."""
    program = model.program
    step = program.steps[number]
    is_memory_short = math.isfinite(free_bytes)
    if model.topology.rates.message_seconds and scatters_evenly:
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
    return with_reuses(grids, reusable_reads(program, number)) if model.topology.devices > 1 else grids


def _find_leanest(listing: _Listing, is_memory_short: bool) -> int:
    """Return the fastest candidate that reuses nothing and, if memory is short, is likely to need least of it."""
    estimate = listing.estimate
    candidates = np.flatnonzero(~listing.grids.reuses.any(axis=0))
    if is_memory_short:
        likely_bytes = estimate.likely_bytes[candidates]
        candidates = candidates[likely_bytes == likely_bytes.min()]
    return int(candidates[estimate.least_seconds[candidates].argmin()])


def _make_space(listing: _Listing, free_bytes: float, most_kept: int, leanest: int | None = None) -> Space:
    """Keep the most promising candidates that may fit, taken in turn from several rankings.

    Each pattern of reuse has a ranking by time and, if memory is short, further ones that weigh memory too.
    """
    grids, estimate, omitted_seconds = listing
    seconds = estimate.least_seconds
    scores = [seconds]
    if leanest is None:
        leanest = _find_leanest(listing, is_memory_short=math.isfinite(free_bytes))
    if math.isfinite(free_bytes):
        scores += [seconds * (1 + weight * estimate.likely_bytes / max(free_bytes, 1)) for weight in _MEMORY_WEIGHTS]

    may_fit = estimate.least_bytes <= free_bytes * (1 + 1e-9)
    kept = interleave(scores, [each[may_fit[each]] for each in by_reuse_pattern(grids)], most_kept)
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


def _refine(model: CostModel, step: int, space: Space, free_bytes: float) -> Space:
    """Rank a Space's candidates again by a tighter estimate, and drop those that it shows not to fit."""
    grids = replace(space.grids)
    estimate = model.refine(step, grids, model.estimate(step, grids))
    return _make_space(_Listing(space.grids, estimate, space.omitted_seconds), free_bytes, len(grids), space.leanest)


def by_reuse_pattern(grids: Grids) -> list[Ints]:
    """Group the numbers of the mappings by which of their reads reuse tiles."""
    patterns = np.zeros(len(grids), np.int64)
    for reuses in grids.reuses[grids.reuses.any(axis=1)]:
        patterns = 2 * patterns + reuses
    return [np.flatnonzero(patterns == pattern) for pattern in range(patterns.max() + 1)]


def interleave(scores: Sequence[Floats], groups: Sequence[Ints], most: int) -> Ints:
    """Rank each group of candidates by each score, and return so many, taken from all those rankings in turn."""
    best_rank = np.full(len(scores[0]), np.inf)
    for candidates in groups:
        for score in scores:
            best = candidates
            if len(candidates) > most:
                threshold = np.partition(score[candidates], most)[most]
                best = candidates[score[candidates] <= threshold]
            best = best[cheapest_first(score[best])]
            best_rank[best] = np.minimum(best_rank[best], np.arange(len(best)))
    ranked = np.flatnonzero(np.isfinite(best_rank))
    return ranked[np.argsort(best_rank[ranked], kind="stable")][:most]
