"""Each step's candidates, with cheap bounds on their cost and the order in which to try them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.space.candidates import Candidates, candidates, with_even_scatter, with_reuses
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.mapping.space.orders import index_lives, index_orders
from daskmap.mapping.space.rounds import streams, with_depths, with_rounds, with_streaming_rounds
from daskmap.program.items import Ints
from daskmap.program.program import Use

_FEW_GRIDS = 200
"""With more, and room to spare, a step that has neighbours is not also tried with even scattering."""
_STREAMING_GRIDS = 256
"""A step that streams has many rounds to choose from, so only its most promising grids get them."""


@dataclass(frozen=True, slots=True)
class Space:
    grids: Grids
    """The most promising first."""
    floors: Floats
    """Least seconds, whatever the other steps do."""
    leanest: int
    """The one that is likely to need least memory."""
    beyond: float
    """Least seconds of any Mapping that is not here."""


def cheapest_first(scores: Floats) -> Ints:
    """Scores that differ only by rounding keep their order."""
    return np.argsort(scores.astype(np.float32), kind="stable")


def build_spaces(
    model: CostModel, spread: bool, memory: float, pins: Mapping[int, StepMapping], kept: int
) -> list[Space]:
    """With a finite `memory`, steps may run in rounds. A pinned step has its one Mapping."""
    program, topology = model.program, model.topology
    # However the other steps are mapped, their live tensors take at least an even share of each device.
    shares = model.live_bytes() / topology.devices

    known: dict[Any, Space] = {}
    spaces = []
    steps = zip(program.steps, index_orders(program), index_lives(program), strict=True)
    for number, (step, order, lives) in enumerate(steps):
        own = sum(program.tensors[tensor].nbytes for tensor in model.laid_out[number]) / topology.devices
        room = memory - model.base_bytes - (shares[number] - own)
        lent = [read for read in range(len(step.inputs)) if Use(number, read) in program.reuse_sources]
        key = (model.kinds[number], order, lives, room, tuple(lent), pins.get(number))
        if key not in known:
            most, beyond = model.devices_worth(number) if math.isinf(memory) else (topology.devices, math.inf)
            if number in pins:
                found, beyond = Candidates(Grids.of(step.op, pins[number])), math.inf
            else:
                found = candidates(step.op, order, lives, topology, None if spread else most)
                found = replace(found, grids=_variants(model, number, found.grids, lent, room))
            known[key] = _space(model, number, found, room, kept, math.inf if spread else beyond)
        spaces.append(known[key])
    return spaces


def _variants(model: CostModel, number: int, grids: Grids, lent: list[int], room: float) -> Grids:
    step, topology, memory_is_short = model.program.steps[number], model.topology, math.isfinite(room)
    affordable = len(grids) <= _FEW_GRIDS or not model.pair_count
    if topology.rates.task_seconds and (memory_is_short or affordable):
        grids = with_even_scatter(grids, model.shardings(number))
    if memory_is_short and streams(model.program, step):
        seconds, _, likely = model.floor(number, grids)
        best = (np.argsort(score, kind="stable")[:_STREAMING_GRIDS] for score in (seconds, likely))
        grids = with_streaming_rounds(grids.take(np.union1d(*best)), model.program, step, room)
    elif step.op.time is not None:
        grids = grids if streams(model.program, step) else with_depths(grids)
    elif memory_is_short:
        grids = with_rounds(grids, model.program, step)
    return with_reuses(grids, lent if topology.devices > 1 else [])


def _space(model: CostModel, step: int, found: Candidates, room: float, most: int, beyond: float) -> Space:
    grids = found.grids
    seconds, least, likely = model.floor(step, grids)
    if not found.exhaustive:
        beyond = min(beyond, float(model.floor(step, grids, loosely=True)[0].min()) if found.every_count else 0.0)

    patterns = np.zeros(len(grids), np.int64)
    for reuses in grids.reuses[grids.reuses.any(axis=1)]:
        patterns = 2 * patterns + reuses
    plain = np.flatnonzero(patterns == 0)
    leanest = plain[np.lexsort((seconds[plain], likely[plain]))[0] if math.isfinite(room) else seconds[plain].argmin()]
    possible = least <= room * (1 + 1e-9)

    # Take in turn from several rankings: with and without reuse, and, if memory is short, at several prices of it.
    scores = [seconds] + [seconds * (1 + rent * likely / max(room, 1)) for rent in (1, 30) if math.isfinite(room)]
    place = np.full(len(grids), np.inf)
    for pattern in range(patterns.max() + 1):
        rows = np.flatnonzero(possible & (patterns == pattern))
        for score in scores:
            best = rows if len(rows) <= most else rows[score[rows] <= np.partition(score[rows], most)[most]]
            best = best[cheapest_first(score[best])]
            place[best] = np.minimum(place[best], np.arange(len(best)))
    ranked = np.flatnonzero(np.isfinite(place))
    kept = ranked[np.argsort(place[ranked], kind="stable")][:most]
    if leanest not in kept:
        kept = np.append(kept, leanest)
    possible[kept] = False
    beyond = min(beyond, float(seconds[possible].min(initial=np.inf)))
    return Space(grids.take(kept), seconds[kept], int(np.flatnonzero(kept == leanest)[0]), beyond)
