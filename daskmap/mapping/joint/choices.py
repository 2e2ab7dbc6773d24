"""Lists the few mappings among which each free step of a window chooses.

How much memory a step will have depends on the order and on what streams, which are chosen with it. So its list has the
fastest mapping for each of several amounts.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.recost import is_valid_mapping
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule
from daskmap.mapping.solve.pipelining import can_overlap
from daskmap.mapping.solve.ranking import add_variants, by_reuse_pattern, interleave, reusable_reads
from daskmap.mapping.space.candidates import is_allowed, with_other_factors
from daskmap.mapping.space.grids import Bools, Floats, Grids
from daskmap.mapping.space.rounds import has_streams
from daskmap.program.items import Ints
from daskmap.program.values import Origin

_WIDTH = 14
"""The most mappings that a step has for one set of streamed tensors."""
_COSTED = 96
"""So many are costed beside their neighbours, to choose those from."""
_MAX_FULLNESS = 1e6
"""Mappings that need more than so many times the free memory rank alike, which keeps their scores within float32."""


class Choices(NamedTuple):
    """The mappings of one step. The first is its present one, if that is still allowed."""

    grids: Grids
    overlaps: Bools
    """Which of them overlap their transfers with their kernels."""


def exact_terms(model: CostModel, step: int, choices: Sequence[Choices]) -> list[CostTerm]:
    """Return the terms of a step's cost over these choices of every step."""
    terms = model.cost_terms(step, [each.grids for each in choices], exact=True)
    return model.with_overlap(step, choices[step].grids, terms, choices[step].overlaps)


def present_choices(model: CostModel, schedule: Schedule) -> list[Choices]:
    """Return, for each step, just the mapping that the Schedule gives it."""
    steps = zip(model.grids_of(schedule.mappings), schedule.costs, strict=True)
    return [Choices(grids, np.array([cost.overlap_bytes > 0])) for grids, cost in steps]


class ChoiceLister:
    """Lists choices around one plan, for models that differ from its own only in which tensors stream."""

    def __init__(self, schedule: Schedule, request: Request, terms_by_step: Sequence[Sequence[CostTerm]]) -> None:
        self._schedule = schedule
        self._request = request
        self._terms_by_step = terms_by_step
        self._known: dict[Hashable, Choices] = {}

    def list_choices(self, model: CostModel, free_steps: Sequence[int]) -> list[Choices] | None:
        """Return the choices of every step, or None if the model does not allow what the steps must keep."""
        program = model.program
        choices = present_choices(model, self._schedule)
        for step, mapping in enumerate(self._schedule.mappings):
            if step in free_steps and not is_allowed(choices[step].grids):
                return None
            if step not in free_steps and not is_valid_mapping(program, step, program.steps[step], mapping):
                return None
        # Beside these, a step may reuse any copy that its neighbours' grids allow.
        plain = [Choices(_without_rounds_or_reuse(each.grids), np.zeros(1, bool)) for each in choices]
        held_bytes = model.live_bytes()
        for step in free_steps:
            laid_out_bytes = sum(program.tensors[tensor].nbytes for tensor in model.laid_out[step])
            others_share = (held_bytes[step] - laid_out_bytes) / model.topology.devices
            free_bytes = max(self._request.memory - model.base_bytes - others_share, 1)
            are_stored = tuple(
                program.tensors[tensor].origin is Origin.STORED for tensor in program.steps[step].tensors
            )
            suited_bytes = free_bytes if has_streams(program, program.steps[step]) else None
            key = (step, are_stored, reusable_reads(program, step), suited_bytes)
            if key not in self._known:
                self._known[key] = self._choose(model, step, choices[step], plain, free_bytes)
            choices[step] = self._known[key]
        return choices

    def _choose(
        self, model: CostModel, step: int, present: Choices, plain: Sequence[Choices], free_bytes: float
    ) -> Choices:
        program = model.program
        many = self._promising(model, step, plain[step].grids, free_bytes)
        seconds, nbytes = _cost_beside(model, step, [*plain[:step], many, *plain[step + 1 :]])
        # In another order, the step may have all the memory that no resident tensor takes.
        amounts = (self._present_room(step), free_bytes, self._request.memory - model.base_bytes, free_bytes / 2, 0)
        slowest = seconds.max(where=np.isfinite(seconds), initial=0)
        scores = [np.where(nbytes <= amount, seconds, slowest * (2 + nbytes / nbytes.max())) for amount in amounts]
        is_present = many.grids.equals(present.grids) & (many.overlaps == present.overlaps[0])
        is_wanted = np.isfinite(seconds) & ~is_present
        groups = [group[is_wanted[group]] for group in _groups(many.grids, plain[step].grids)]
        kept = interleave(scores, groups, _WIDTH - 1)
        if not is_valid_mapping(program, step, program.steps[step], self._schedule.mappings[step]):
            kept = kept if len(kept) else np.zeros(1, int)
            return Choices(many.grids.take(kept), many.overlaps[kept])
        return Choices(
            present.grids.concatenate(many.grids.take(kept)), np.append(present.overlaps, many.overlaps[kept])
        )

    def _present_room(self, step: int) -> float:
        """Return the memory that the other steps leave to this one in the present plan."""
        own_bytes = sum(term.table.memory.item() for term in self._terms_by_step[step] if step in term.during)
        cost = self._schedule.costs[step]
        return self._request.memory - (cost.peak_bytes - cost.overlap_bytes) + own_bytes

    def _promising(self, model: CostModel, step: int, present: Grids, free_bytes: float) -> Choices:
        """Return the variants with the best estimates, of the step's grid and of those that differ at one level."""
        topology = model.topology
        present = replace(present, even=np.zeros(1, bool))
        others = []
        for across_nodes, count in ((True, present.groups[0]), (False, present.group_size[0])):
            counts = {int(count)} if self._request.spread else {int(count), topology.devices}
            others.append(with_other_factors(present, topology, across_nodes, counts).take(slice(1, None)))
        grids = add_variants(model, step, present.concatenate(*others), free_bytes, scatters_evenly=True)
        estimate = model.estimate(step, grids)
        seconds = estimate.least_seconds
        fullness = np.minimum(estimate.likely_bytes / free_bytes, _MAX_FULLNESS)
        scores = [seconds, seconds * np.maximum(fullness, 1) ** 4, seconds * fullness, fullness]
        grids = grids.take(interleave(scores, _groups(grids, present), _COSTED))
        may_hide = (grids.rounds.prod(axis=0) > 1) & can_overlap(topology)
        overlaps = np.repeat([False, True], [len(grids), may_hide.sum()])
        return Choices(grids.concatenate(grids.take(may_hide)), overlaps)


def _without_rounds_or_reuse(grids: Grids) -> Grids:
    return replace(grids, rounds=np.ones_like(grids.rounds), reuses=np.zeros_like(grids.reuses))


def _groups(grids: Grids, present: Grids) -> list[Ints]:
    """Group the mappings by what they reuse, and by whether they keep the present grid, which suits the neighbours."""
    is_same = ((grids.nodes == present.nodes) & (grids.devices == present.devices)).all(axis=0)
    by_reuse = by_reuse_pattern(grids)
    return [*(group[is_same[group]] for group in by_reuse), np.arange(len(grids))]


def _cost_beside(model: CostModel, step: int, choices: Sequence[Choices]) -> tuple[Floats, Floats]:
    """Return the seconds that depend on each choice of one step, and the memory that it takes during that step."""
    seconds = np.zeros(len(choices[step].grids))
    nbytes = np.zeros(len(seconds))
    readers = {use.step for tensor in model.laid_out[step] for use in model.program.uses[tensor]}
    for costed in sorted({step, *readers}):
        for term in exact_terms(model, costed, choices):
            if step in term.scope:
                seconds += np.ravel(term.table.seconds)
                nbytes += np.ravel(term.table.memory) * (step in term.during)
    return seconds, np.maximum(nbytes, math.ulp(0))
