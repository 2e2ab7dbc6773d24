"""Improves a plan by searching again among the mappings near it.

Shortlists rank each step's candidates by that step alone, so they may lack the ones that suit its neighbours. A *move*
keeps one level of every step's grid, and lists the other level in full. That gives few candidates, which fit together,
and all steps choose among them at once. So a move can change a tensor's layout along with every step that reads it.
"""

import itertools
import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from daskmap.mapping.cost.local import flop_rate_of
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.progress import track
from daskmap.mapping.schedule import StepMapping
from daskmap.mapping.solve.borrowing import Pattern, by_grid, common_patterns, with_patterns
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.solve.ranking import Space, add_variants, by_reuse_pattern, interleave, reusable_reads, round_up
from daskmap.mapping.solve.search import Search, Solution
from daskmap.mapping.space.candidates import with_other_factors, with_reuses
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.mapping.space.rounds import can_add_rounds, has_streams, in_rounds_along_one_index, loopable_indices
from daskmap.program.program import Program

_LEAST_GAIN = 0.005
"""The search ends when no kind of move has gained this fraction of the plan's time."""
_LEAST_GAIN_WITH_AMPLE_MEMORY = 0.02
_OVERFLOW_POWER = 4
"""A candidate that is likely to need n times its step's free memory ranks as if it took n**4 times as long."""


class _Move(Enum):
    """What a move varies. Each may also change a step's rounds, its scattering and what it reuses."""

    NODES = auto()
    DEVICES = auto()
    BORROWED = auto()
    """Both levels, but only to factors that some step has."""
    NEITHER = auto()


class LocalSearch:
    """The moves of one search. `spread` keeps each step on as many devices, and `pinned` steps stay as they are."""

    def __init__(self, model: CostModel, memory: float, effort: Effort, spread: bool, pinned: Container[int]) -> None:
        self._model = model
        self._memory = memory
        self._effort = effort
        self._spread = spread
        self._pinned = pinned
        self._neighbours = _neighbours(model.program)
        self._spaces: dict[Hashable, Space] = {}
        self._multipliers: Floats | None = None

    def improve(self, start: Solution, bound: float, too_large: Solution | None = None) -> Solution:
        """Make moves until they gain little, the plan nears the `bound`, or the effort is spent.

        A fast plan that is `too_large` for the memory lends its grids to a first move.
        """
        best = start
        moves = self._effort.moves
        if too_large and best.seconds * (1 - _LEAST_GAIN) > bound:
            best = self.shrink(too_large, best)
            # A step that needs another grid to fit may still have its leanest, which can be a hundred times too slow.
            moves = max(moves, 0 if self._effort.is_rough else 2)
        # With ample memory there are no rounds to vary, and the other variants come up in any move.
        kinds = [_Move.NODES, _Move.DEVICES]
        if math.isfinite(self._memory):
            may_borrow = not (self._effort.is_long or self._spread or not self._model.topology.is_uniform)
            kinds += [_Move.BORROWED, _Move.NEITHER] if may_borrow else [_Move.NEITHER]
            moves += self._effort.further_moves_if_borrowing if may_borrow else 0
        least_gain = _LEAST_GAIN if math.isfinite(self._memory) else _LEAST_GAIN_WITH_AMPLE_MEMORY
        return self._make_moves(best, kinds, moves, least_gain, bound)

    def shrink(self, fast: Solution, lean: Solution) -> Solution:
        """Return a plan in which each step takes its grid from one of these two, with any rounds. `lean` fits."""
        return self._search(lean, _Move.NEITHER, fast.mappings)

    def improve_with_overlap(self, start: Solution, hideable_seconds: float) -> Solution:
        """Make moves in which steps may overlap, if so many seconds of transfers are worth that."""
        if hideable_seconds < self._effort.least_hideable_fraction * start.seconds:
            return start
        kinds = [_Move.NODES, _Move.DEVICES]
        return self._make_moves(start, kinds, self._effort.moves_with_overlap, _LEAST_GAIN, may_overlap=True)

    def _make_moves(
        self,
        start: Solution,
        kinds: Sequence[_Move],
        most_moves: int,
        least_gain: float,
        bound: float = 0.0,
        may_overlap: bool = False,
    ) -> Solution:
        """Make moves of these kinds in turn, until none of them gains that fraction or the plan nears the `bound`."""
        best = start
        idle_moves = 0
        for move in itertools.islice(itertools.cycle(kinds), most_moves):
            if idle_moves == len(kinds) or best.seconds * (1 - least_gain) <= bound:
                break
            before = best.seconds
            best = self._search(best, move, may_overlap=may_overlap)
            idle_moves = 0 if best.seconds < before * (1 - least_gain) else idle_moves + 1
        return best

    def _search(
        self, present: Solution, move: _Move, others: Sequence[StepMapping] = (), may_overlap: bool = False
    ) -> Solution:
        """Return the best plan that one move finds, which is no worse than the present one."""
        steps = track("listing mappings near the best plan", range(len(present.mappings)))
        patterns = common_patterns(present.mappings, present.costs) if move is _Move.BORROWED else ()
        spaces = [
            self._space(step, present, move, others[step] if others else None, patterns, may_overlap) for step in steps
        ]
        start = replace(present, candidates=(0,) * len(spaces))
        search = Search(self._model, spaces, self._memory, self._effort.for_moves(), start)
        search.multipliers = self._multipliers
        shortlists = search.shortlist()
        if not self._effort.is_rough and search.bound < search.cost_to_beat * (1 - _LEAST_GAIN):
            search.decide(shortlists)
        self._multipliers = search.multipliers
        return search.best

    def _space(
        self,
        step: int,
        present: Solution,
        move: _Move,
        other: StepMapping | None,
        patterns: tuple[Pattern, ...],
        may_overlap: bool,
    ) -> Space:
        """Return a step's candidates for one move. The first is its present mapping."""
        model = self._model
        mapping = present.mappings[step]
        counts = self._counts(step, present, move)
        spare_bytes = round_up(self._memory - present.costs[step].peak_bytes)
        is_fixed = step in self._pinned
        kind = (model.kinds[step], reusable_reads(model.program, step), is_fixed)
        overlap_bytes = present.costs[step].overlap_bytes
        key = (kind, mapping, other, move, counts, patterns, spare_bytes, may_overlap, overlap_bytes)
        if key not in self._spaces:
            chosen = Grids.of(model.program.steps[step].op, mapping)
            overlaps = np.array([overlap_bytes > 0])
            if not is_fixed:
                grids = _without_variants(chosen)
                if other and _is_another_grid(other, mapping):
                    grids = grids.concatenate(_without_variants(Grids.of(chosen.op, other)))
                if move is _Move.BORROWED:
                    grids = with_patterns(grids, patterns)
                elif move is not _Move.NEITHER:
                    grids = with_other_factors(grids, model.topology, move is _Move.NODES, counts)
                variants, may_hide = self._choose_variants(
                    step, chosen, grids, spare_bytes + overlap_bytes, may_overlap, is_by_grid=move is _Move.BORROWED
                )
                chosen = chosen.concatenate(variants, variants.take(may_hide))
                overlaps = np.concatenate([overlaps, np.zeros(len(variants), bool), np.ones(may_hide.sum(), bool)])
            # A move proves no bound, so it needs none on its candidates.
            self._spaces[key] = Space(chosen, np.zeros(len(chosen)), 0, math.inf, overlaps if may_overlap else None)
        return self._spaces[key]

    def _counts(self, step: int, present: Solution, move: _Move) -> frozenset[int]:
        """Return the numbers of nodes, or of devices in each, to try: one, all, and what the steps around have."""

        def count(of_step: int) -> int:
            mapping = present.mappings[of_step]
            return math.prod(mapping.nodes if move is _Move.NODES else mapping.devices)

        if move in (_Move.BORROWED, _Move.NEITHER):
            return frozenset()
        if self._spread:
            return frozenset([count(step)])
        return frozenset([1, self._model.topology.devices, count(step), *map(count, self._neighbours[step])])

    def _choose_variants(
        self, step: int, chosen: Grids, grids: Grids, spare_bytes: float, may_overlap: bool, is_by_grid: bool
    ) -> tuple[Grids, Bools]:
        """Return the most promising variants of these grids, and which of them to try with overlap too.

        With `is_by_grid`, each grid keeps its best variants, however slow it looks without its neighbours.
        """
        model = self._model
        program = model.program
        variants = [add_variants(model, step, grids, self._free_bytes(step, chosen, spare_bytes), scatters_evenly=True)]
        if may_overlap and grids.op.time is None:
            pipelined = in_rounds_along_one_index(grids, loopable_indices(program, program.steps[step]))
            variants.append(with_reuses(pipelined, reusable_reads(program, step)))
        grids = chosen.concatenate(*variants)
        estimate = model.estimate(step, grids)
        free_bytes = max(spare_bytes + float(estimate.likely_bytes[0]), 1)
        seconds = estimate.least_seconds
        may_hide = np.zeros(len(grids), bool)
        if may_overlap:
            may_hide = can_add_rounds(grids, chosen) & (grids.rounds.prod(axis=0) > 1)
            seconds = seconds - may_hide * _hoped_hidden_seconds(model, grids, seconds)
        if_fitting = seconds * np.maximum(estimate.likely_bytes / free_bytes, 1) ** _OVERFLOW_POWER
        # A grid that cuts few indices suits many neighbours, whatever order they number their devices in.
        cut_indices = (grids.nodes > 1).sum(axis=0) + (grids.devices > 1).sum(axis=0)
        scores = [seconds, if_fitting, if_fitting * 2.0**cut_indices]
        if may_overlap:
            # A step may have transfers to hide that only its neighbours bring about.
            scores.append(np.where(may_hide, if_fitting, math.inf))
        elif math.isfinite(free_bytes):
            scores.append(seconds * estimate.likely_bytes)
        is_wanted = ~grids.equals(chosen)
        is_wanted[0] = may_hide[0]
        if is_by_grid:
            scores = [
                np.where(estimate.likely_bytes <= free_bytes, seconds, if_fitting),
                seconds * estimate.likely_bytes,
            ]
        groups = [each[is_wanted[each]] for each in (by_grid(grids) if is_by_grid else by_reuse_pattern(grids))]
        kept = interleave(scores, groups, self._effort.move_width - 1)
        return grids.take(kept), may_hide[kept]

    def _free_bytes(self, step: int, chosen: Grids, spare_bytes: float) -> float:
        """Return the memory to suit a step's rounds to. Only for a step that streams does the amount matter."""
        program = self._model.program
        if math.isinf(spare_bytes) or not has_streams(program, program.steps[step]):
            return spare_bytes
        return max(spare_bytes + float(self._model.estimate(step, chosen).likely_bytes[0]), 1)


def _hoped_hidden_seconds(model: CostModel, grids: Grids, least_seconds: Floats) -> Floats:
    """Return what overlap would hide, if all but the arithmetic were transfers that each round shares in."""
    arithmetic_seconds = grids.op.total_flops / flop_rate_of(grids.op, model.topology.rates) / grids.device_count
    other_seconds = np.maximum(least_seconds - arithmetic_seconds, 0)
    return np.minimum(arithmetic_seconds, other_seconds) * (1 - 1 / grids.rounds.prod(axis=0))


def _is_another_grid(other: StepMapping, mapping: StepMapping) -> bool:
    """Return whether the two have different factors, and can stand in one list."""
    return other.packed == mapping.packed and (other.nodes, other.devices) != (mapping.nodes, mapping.devices)


def _without_variants(grids: Grids) -> Grids:
    rounds = np.ones_like(grids.rounds)
    return replace(grids, rounds=rounds, even=np.zeros_like(grids.even), reuses=np.zeros_like(grids.reuses))


def _neighbours(program: Program) -> list[set[int]]:
    """Return, for each step, the steps that lay out what it reads, and those that read what it lays out."""
    neighbours: list[set[int]] = [set() for _ in program.steps]
    for tensor, (step, _) in program.layout_steps.items():
        for use in program.uses[tensor]:
            neighbours[step].add(use.step)
            neighbours[use.step].add(step)
    return neighbours
