"""Maps one step at a time, each as well as it can be given those before it. A baseline, and the search's start."""

import math
from collections.abc import Sequence

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.cost.probes import samples_every_device
from daskmap.mapping.progress import track
from daskmap.mapping.solve.ranking import Space, cheapest_first
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.program.items import Ints
from daskmap.program.lifetimes import peak_with

_FIRST_BATCH = 64
"""So many candidates with the best guesses are always costed."""
_SECOND_BATCH_WORK = 1500
"""The most further candidates that are costed, times the number of their indices."""
_FINALISTS = 4
"""So many are costed exactly."""


def choose_greedily(model: CostModel, spaces: Sequence[Space], memory: float) -> list[int]:
    """Return the number of a candidate in each step's Space."""
    devices = model.topology.devices
    has_budget = math.isfinite(memory)
    chosen: list[int] = []
    grids: list[Grids] = []
    # A tensor counts as an even share until its layout is chosen.
    used_bytes = model.base_bytes + model.live_bytes() / devices

    def rank(step: int, candidates: Ints, exact: bool) -> tuple[Ints, Floats]:
        """Return the candidates and their seconds: those that fit by time, then the others by how far they overflow."""
        grids[step] = spaces[step].grids.take(candidates)
        terms = model.cost_terms(step, grids, exact, with_memory=has_budget)
        seconds = np.sum([np.ravel(term.table.seconds) for term in terms], axis=0)
        overflow = np.where(np.isinf(seconds), np.inf, 0.0)
        if has_budget:
            loads = [(term.during, np.ravel(term.table.memory)) for term in terms]
            overflow = np.maximum(overflow, peak_with(used_bytes, loads) - memory)
        order = np.lexsort((seconds, overflow))
        return candidates[order], np.where(overflow > 0, np.inf, seconds)[order]

    def rank_all(step: int) -> Ints:
        """Return the most promising of a step's candidates, best first."""
        space = spaces[step]
        guesses = space.least_seconds + model.guess_extra_seconds(step, grids)
        by_guess = cheapest_first(guesses)

        first_batch = np.union1d(by_guess[:_FIRST_BATCH], [space.leanest])
        ranked, seconds = rank(step, first_batch, exact=False)
        rest = by_guess[_FIRST_BATCH:]
        most = _SECOND_BATCH_WORK // max(len(space.grids.order), 3)
        second_batch = rest[guesses[rest] < seconds[0]][:most]
        if len(second_batch):
            ranked, _ = rank(step, np.union1d(ranked[:_FINALISTS], second_batch), exact=False)
        if not samples_every_device(model.topology):
            ranked, _ = rank(step, ranked[:_FINALISTS], exact=True)
        return ranked

    for step, space in enumerate(track("making a first plan", spaces)):
        for tensor in model.laid_out[step]:
            lifetime = model.lifetime(tensor)
            used_bytes[lifetime.start : lifetime.stop] -= model.program.tensors[tensor].nbytes / devices
        grids.append(space.grids)
        ranked = rank_all(step) if len(space.grids) > 1 else np.zeros(1, np.int64)
        chosen.append(int(ranked[0]))
        grids[step] = space.grids.take(ranked[:1])
        if has_budget:
            for term in model.cost_terms(step, grids, exact=True):
                used_bytes[term.during.start : term.during.stop] += np.sum(term.table.memory)
    return chosen
