"""Solves windows of a finished plan again, and keeps each answer that the cost model finds to fit and to be faster."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from daskmap.errors import LIMITS
from daskmap.mapping.chunking import choose_chunks
from daskmap.mapping.cost.model import CostModel
from daskmap.mapping.joint.choices import ChoiceLister
from daskmap.mapping.joint.precedence import movable_pairs
from daskmap.mapping.joint.problem import Answer, JointProblem, Variant
from daskmap.mapping.joint.window import Window, choose_window, promising_runs
from daskmap.mapping.progress import track
from daskmap.mapping.recost import is_valid_mapping
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Schedule, fits
from daskmap.mapping.solve.effort import Effort
from daskmap.mapping.streams import switchable_tensors
from daskmap.program.program import Program, TensorId
from daskmap.transforms.reordering import reorder
from daskmap.transforms.streaming import StoredTensor, keep_in_storage, outputs_of

_LEAST_GAIN = 0.01
"""An answer must gain this fraction of the plan's time."""


def improve_jointly(program: Program, request: Request, schedule: Schedule) -> Schedule:
    """Return a Schedule of the traced program that is no slower. Its gap is still that of the one given."""
    if program.loops or request.pins or schedule.following or request.strategy != "two-level":
        return schedule
    runs = promising_runs(schedule.rewrite(program), schedule)
    effort = Effort(request.effort, len(schedule.mappings), pairs=0)
    for run in track("Z3 is solving order, streams and mappings together", list(runs)[: effort.joint_windows]):
        schedule = _Neighbourhood(program, request, schedule).improve(run, effort.joint_rlimit)
    return schedule


class _Neighbourhood:
    """The plans that differ from one Schedule within a window."""

    def __init__(self, traced: Program, request: Request, schedule: Schedule) -> None:
        self._traced = traced
        self._request = request
        self._schedule = schedule
        self._ordered = reorder(traced, schedule.order)
        self._program = keep_in_storage(self._ordered, schedule.stored)

    def improve(self, run: range, rlimit: int) -> Schedule:
        """Return a faster Schedule if Z3 finds one in the window around this run, and otherwise the present one."""
        schedule = self._schedule
        movable = self._movable_pairs(run)
        switchable = switchable_tensors(self._ordered, self._request)
        if not movable and not switchable:
            return schedule  # Only mappings would be free, and the search has had windows of those.
        model = self._model_of(self._program)
        terms_by_step = model.exact_cost_terms(schedule.mappings)
        window = choose_window(model, list(itertools.chain(*terms_by_step)), run, switchable)
        lister = ChoiceLister(schedule, self._request, terms_by_step)
        variants: list[Variant] = []
        stored_by_variant = []
        for stored in self._storage_choices(window.switched):
            variant_model = self._model_of(keep_in_storage(self._ordered, stored)) if variants else model
            if choices := lister.list_choices(variant_model, window.free_steps):
                variants.append(Variant(variant_model, choices))
                stored_by_variant.append(stored)
        problem = JointProblem(variants, window, movable, self._request.memory)
        answer = problem.solve(_LEAST_GAIN * schedule.seconds, rlimit)
        if answer is None:
            return schedule
        found = self._verify(answer, window, variants[answer.variant], stored_by_variant[answer.variant])
        return found if found and found.seconds < schedule.seconds * (1 - _LEAST_GAIN) else schedule

    def _movable_pairs(self, run: range) -> list[tuple[int, int]]:
        """Return the pairs of steps that may change places whatever streams. A held tensor keeps its first reader."""
        kept = _kept_steps(self._ordered, self._program)
        if_all_held = set(movable_pairs(self._ordered, range(kept[run[0]], kept[run[-1]] + 1)))
        return [
            (one, other) for one, other in movable_pairs(self._program, run) if (kept[one], kept[other]) in if_all_held
        ]

    def _model_of(self, program: Program) -> CostModel:
        return CostModel(program, self._request.topology, self._request.to_client)

    def _storage_choices(self, switched: Sequence[TensorId]) -> Iterator[tuple[StoredTensor, ...]]:
        """Yield what stays in storage if each subset of these tensors is switched, the empty one first."""
        yield self._schedule.stored
        # A result that a step copies to storage is listed too, and `choose_chunks` adds that itself.
        copies = set(self._ordered.results) - set(outputs_of(self._ordered))
        streamed = frozenset(each.tensor for each in self._schedule.stored) - copies
        for count in range(1, len(switched) + 1):
            for subset in itertools.combinations(switched, count):
                yield choose_chunks(self._ordered, streamed.symmetric_difference(subset), self._request)

    def _verify(
        self, answer: Answer, window: Window, variant: Variant, stored: tuple[StoredTensor, ...]
    ) -> Schedule | None:
        """Rewrite the program as the answer says, and cost that exactly. Return None unless it fits."""
        schedule = self._schedule
        steps = [*range(window.run.start), *answer.run, *range(window.run.stop, len(answer.values))]
        mappings = tuple(variant.choices[step].grids.mapping(answer.values[step]) for step in steps)
        overlapped = {new for new, old in enumerate(steps) if variant.choices[old].overlaps[answer.values[old]]}
        is_reordered = answer.run != list(window.run)
        found = replace(
            schedule,
            mappings=mappings,
            stored=stored,
            order=self._traced_order(answer.run) if is_reordered else schedule.order,
            decided_by="z3",
            is_proved_by_z3=False,
            is_ordered_by_z3=schedule.is_ordered_by_z3 or is_reordered,
            is_streamed_by_z3=schedule.is_streamed_by_z3 or stored != schedule.stored,
        )
        program = found.rewrite(self._traced)
        if not all(is_valid_mapping(program, n, program.steps[n], mapping) for n, mapping in enumerate(mappings)):
            return None
        model = self._model_of(program)
        found = replace(found, costs=model.evaluate(mappings, overlapped), prefetch_bytes=model.prefetch_bytes)
        host = self._request.topology.host
        fits_host = not host or found.host_bytes <= host.memory
        is_within_limit = found.kernel_count <= LIMITS["kernels in one run"]
        return found if fits(found.costs, found.memory) and fits_host and is_within_limit else None

    def _traced_order(self, run: Sequence[int]) -> tuple[int, ...]:
        """Return the order of the traced steps in which the run has this order, or nothing if that is as traced."""
        # Streaming has removed the steps that only load a stored tensor. Those wait for nothing, and go first.
        kept = _kept_steps(self._ordered, self._program)
        moved = [kept[step] for step in run]
        span = range(min(moved), max(moved) + 1)
        removed = [position for position in span if position not in moved]
        positions = [*range(span.start), *removed, *moved, *range(span.stop, len(self._ordered.steps))]
        traced_steps = self._schedule.order or range(len(positions))
        order = tuple(traced_steps[position] for position in positions)
        return () if list(order) == sorted(order) else order


def _kept_steps(whole: Program, streamed: Program) -> list[int]:
    """Return, for each step of a program that streams, its number in the program that it was rewritten from."""
    remaining = enumerate(whole.steps)
    return [
        next(number for number, old in remaining if (old.inputs, old.outputs) == (step.inputs, step.outputs))
        for step in streamed.steps
    ]
