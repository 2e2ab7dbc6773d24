"""Maps one step at a time, each as well as it can be given those before it. A baseline, and the search's start."""

import math
from collections.abc import Sequence

import numpy as np

from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.solve.ranking import Space, cheapest_first
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.program.items import Ints
from daskmap.program.lifetimes import peak_with

_FIRST, _FINALISTS = 64, 4
_MOST = 1500
"""Further candidates that are tried, times the number of their indices."""


def greedy(model: CostModel, spaces: Sequence[Space], memory: float) -> list[int]:
    topology, program = model.topology, model.program
    chosen: list[int] = []
    grids: list[Grids] = []
    # A tensor counts as an even share until its layout is chosen.
    used = model.base_bytes + model.live_bytes() / topology.devices

    def ranked(step: int, rows: Ints, exact: bool) -> tuple[Ints, Floats]:
        """Best first: those that fit by time, then the others by how far they overflow."""
        grids[step] = spaces[step].grids.take(rows)
        cost_terms = model.cost_terms(step, grids, exact, math.isfinite(memory))
        seconds = np.sum([np.ravel(term.table.seconds) for term in cost_terms], axis=0)
        overflow = np.where(np.isinf(seconds), np.inf, 0.0)
        if math.isfinite(memory):
            own = [(term.during, np.ravel(term.table.memory)) for term in cost_terms]
            overflow = np.maximum(overflow, peak_with(used, own) - memory)
        order = np.lexsort((seconds, overflow))
        return rows[order], np.where(overflow > 0, np.inf, seconds)[order]

    for step, space in enumerate(spaces):
        for tensor in model.laid_out[step]:
            life = model.lifetime(tensor)
            used[life.start : life.stop] -= program.tensors[tensor].nbytes / topology.devices
        grids.append(space.grids)
        guesses = space.floors + model.likely_extra_cost(step, grids)
        order = cheapest_first(guesses)
        rows, seconds = ranked(step, np.union1d(order[:_FIRST], [space.leanest]), exact=False)
        more = order[_FIRST:][guesses[order[_FIRST:]] < seconds[0]]
        if len(more := more[: _MOST // max(len(space.grids.order), 3)]):
            rows, _ = ranked(step, np.union1d(rows[:_FINALISTS], more), exact=False)
        rows, _ = ranked(step, rows[:_FINALISTS], exact=True)
        chosen.append(int(rows[0]))
        grids[step] = space.grids.take(rows[:1])
        for term in model.cost_terms(step, grids, exact=True) if math.isfinite(memory) else ():
            used[term.during.start : term.during.stop] += np.sum(term.table.memory)
    return chosen
