"""Compiles expressions: traces them into a Program, and takes its plan from a cache or from the mapper."""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from daskmap.compiler.disk_cache import Entry, disk_cache
from daskmap.compiler.executable import Compiled, CompiledPlan
from daskmap.compiler.rolling import roll_sums
from daskmap.errors import DoesNotFit, LimitExceeded
from daskmap.mapping.algorithms import TASK_FRACTIONS, first_algorithms
from daskmap.mapping.contraction_paths import choose_paths
from daskmap.mapping.estimates import smallest_task_bytes
from daskmap.mapping.loop_costs import cost_model
from daskmap.mapping.mapper import best_schedule
from daskmap.mapping.refusal import refusal
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Infeasible, StepMapping
from daskmap.program.builder import Builder, PathChoices, TracedProgram
from daskmap.program.layout import Layout
from daskmap.program.program import Program, TensorId
from daskmap.program.values import AlgorithmAlternatives, Origin, Source, Value
from daskmap.transforms.fusion import fuse
from daskmap.transforms.pushdown import Pushdown, push_slices
from daskmap.transforms.requests import limit_requests
from daskmap.transforms.side_by_side import group_factorisations

_MAX_CACHED_PLANS = 128


@dataclass(frozen=True)
class Computation:
    """Values to compute, and where their inputs lie."""

    values: Sequence[Value]
    layouts: Mapping[Source, Layout]
    """The layouts of the inputs that are on the devices already."""
    assumed: Sequence[tuple[Value, Origin]] = ()
    """Values to treat as inputs of that origin."""
    pins: Sequence[tuple[Value, StepMapping]] = ()
    """Values whose step must take that mapping. They are among the `values`."""
    pushdown: Pushdown = Pushdown.INTO_SOURCES
    may_regroup: bool = True
    """Whether long sums may become loops, and independent factorisations one step."""

    @cached_property
    def _regrouped_values(self) -> Sequence[Value]:
        # Regrouping may replace any computed value, and a caller that assumes or pins one asks for it later.
        asks_for_values = self.pins or not all(isinstance(value, Source) for value, _ in self.assumed)
        return group_factorisations(roll_sums(self.values)) if self.may_regroup and not asks_for_values else self.values

    @cached_property
    def _pushed_values(self) -> list[Value]:
        """The values with their slices pushed down. Every trace must meet the same einsums, so this is done once."""
        assumed = [value for value, _ in self.assumed]
        return push_slices(self._regrouped_values, assumed, self.layouts, self.pushdown)

    def plainer_forms(self) -> Iterator["Computation"]:
        """Yield the computation with its sums and factorisations as written, and then without pushed slices."""
        as_written = self
        if list(self._regrouped_values) != list(self.values):
            as_written = replace(self, may_regroup=False)
            yield as_written
        if as_written._pushed_values != list(self.values):
            yield replace(as_written, pushdown=Pushdown.OFF)

    def trace(self, budget: int, paths: PathChoices | None = None, fuses: bool = True) -> TracedProgram:
        """Flatten the values into a Program. The `budget` sets how many remote requests a device has in flight."""
        builder = Builder(self.layouts, paths or {})
        for value, origin in self.assumed:
            builder.assume(value, origin)
        asked = [value for value, _ in self.assumed] + [self._pushed(value) for value, _ in self.pins]
        traced = builder.build(self._pushed_values, fuse if fuses else None, asked)
        # The unfused program is the one tried when memory is short, so it makes one remote request at a time.
        return replace(traced, program=limit_requests(traced.program, budget if fuses else 0))

    def pinned_tensors(self, traced: TracedProgram) -> tuple[tuple[TensorId, StepMapping], ...]:
        """Return the pins, with each value replaced by its tensor in the traced program."""
        return tuple((traced.tensors[self._pushed(value)], mapping) for value, mapping in self.pins)

    def _pushed(self, value: Value) -> Value:
        return self._pushed_values[self.values.index(value)]


class PlanCache:
    """The plans that were used most lately, for any thread."""

    def __init__(self) -> None:
        self._plans: OrderedDict[Hashable, CompiledPlan] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> CompiledPlan | None:
        with self._lock:
            plan = self._plans.get(key)
            if plan:
                self._plans.move_to_end(key)
            return plan

    def put(self, key: Hashable, plan: CompiledPlan) -> None:
        with self._lock:
            self._plans[key] = plan
            if len(self._plans) > _MAX_CACHED_PLANS:
                self._plans.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()


plan_cache = PlanCache()


def compile_computation(computation: Computation, request: Request) -> Compiled:
    """Return an Executable for the values, and its Arguments. Raises `DoesNotFit` if no plan fits the budget."""
    try:
        return _compile(computation, request)
    except (DoesNotFit, LimitExceeded):
        # A loop holds all that it indexes. Slices of large operands can take more than one slice of their result.
        for form in computation.plainer_forms():
            with contextlib.suppress(DoesNotFit, LimitExceeded):
                return _compile(form, request)
        raise


def _compile(computation: Computation, request: Request) -> Compiled:
    default = computation.trace(request.memory)
    alternatives = tuple(each.key for each in default.alternatives)
    context = (alternatives, computation.pinned_tensors(default))
    plan = plan_cache.get((default.program, request, context))
    if plan:
        traced = _retrace(computation, default, request, plan.paths, plan.is_fused)
        if traced.program == plan.program:
            renamed = plan.with_names_of(traced.program)
            if renamed is not plan:  # The next call most likely has these names too.
                plan_cache.put((default.program.structure(), request, context), renamed)
            return Compiled.of(traced, renamed)
    entry = disk_cache.entry_for(default.program, request, context)
    found = _read_plan(entry, computation, default, request) if entry else None
    traced, plan = found or _search_fused_or_not(computation, default, request)
    if entry and not found:
        entry.write(plan)
    plan_cache.put((default.program.structure(), request, context), plan)
    return Compiled.of(traced, plan)


def compile_program(program: Program, request: Request) -> CompiledPlan:
    """Return a plan for a Program whose steps are settled. Recovery maps a run onto other workers with this."""
    context = ((), ())
    key = (program, request, context)
    plan = plan_cache.get(key)
    if plan and plan.program == program:
        return plan.with_names_of(program)
    entry = disk_cache.entry_for(program, request, context)
    decisions = entry.read() if entry else None
    plan = decisions.plan_for(program, request) if decisions else None
    if plan is None:
        found = best_schedule(program, request)
        if isinstance(found, Infeasible):
            raise refusal(program, request, found)
        plan = CompiledPlan(program.structure(), request, found)
        if entry:
            entry.write(plan)
    plan_cache.put(key, plan)
    return plan


def _retrace(
    computation: Computation, default: TracedProgram, request: Request, paths: tuple[int, ...], is_fused: bool
) -> TracedProgram:
    """Trace the values along a plan's contraction paths, and fused only if it is."""
    if is_fused and not any(paths):
        return default
    choices = dict(zip(default.alternatives, paths, strict=True))
    return computation.trace(request.memory, choices, is_fused)


def _read_plan(
    entry: Entry, computation: Computation, default: TracedProgram, request: Request
) -> tuple[TracedProgram, CompiledPlan] | None:
    """Return what a search would, if the entry on disk has it."""
    decisions = entry.read()
    if decisions is None or not default.has_paths(decisions.paths):
        return None
    traced = _retrace(computation, default, request, decisions.paths, decisions.is_fused)
    plan = decisions.plan_for(traced.program, replace(request, pins=computation.pinned_tensors(traced)))
    return (traced, plan) if plan else None


def _search_fused_or_not(
    computation: Computation, default: TracedProgram, request: Request
) -> tuple[TracedProgram, CompiledPlan]:
    traced, found = _search(computation, default, request, fuses=True)
    if isinstance(found, Infeasible):
        unfused = computation.trace(request.memory, fuses=False)
        if _may_need_less(unfused.program, default.program, request):
            traced, found = _search(computation, unfused, request, fuses=False)
    if isinstance(found, Infeasible):
        error = refusal(traced.program, replace(request, pins=computation.pinned_tensors(traced)), found)
        raise DoesNotFit("\n  ".join([str(error), *_advice(default, request)]))
    return traced, found


def _advice(traced: TracedProgram, request: Request) -> list[str]:
    """Return the ways out that the operations know of, for those of their results that are large beside the budget."""
    results = (each for each in traced.alternatives if isinstance(each, AlgorithmAlternatives))
    large = (each for each in results if each.choice.results(0)[each.position].nbytes > request.memory / 4)
    return list(filter(None, dict.fromkeys(each.choice.advice(each.position) for each in large)))


def _may_need_less(unfused: Program, fused: Program, request: Request) -> bool:
    """Return whether the unfused program might fit where the fused one does not.

    A fused step holds all its operands at once, or streams them all at once, which separate steps need not.
    """
    if unfused == fused:
        return False
    if request.may_spill or any(variable.storage for variable in fused.tensors):
        return True

    def most_live_bytes(program: Program) -> float:
        return float(cost_model(program, request.topology, request.to_client).live_bytes().max())

    return most_live_bytes(unfused) < most_live_bytes(fused)


def _search(
    computation: Computation, default: TracedProgram, request: Request, fuses: bool
) -> tuple[TracedProgram, CompiledPlan | Infeasible]:
    """Map the program. While no plan fits, operations that have several algorithms take those with smaller tasks."""
    tried: list[PathChoices] = []
    failures: list[tuple[TracedProgram, Infeasible]] = []
    for start in _starts(default, request):
        if start not in tried:
            tried.append(start)
            traced, found = _search_from(start, computation, default, request, fuses)
            if not isinstance(found, Infeasible):
                return traced, found
            failures.append((traced, found))
            if len(failures) > 1 and found.needed >= failures[-2][1].needed > 0:
                break  # Smaller tasks have not helped.
    return min(failures, key=lambda failure: failure[1].needed or math.inf)


def _starts(default: TracedProgram, request: Request) -> Iterator[PathChoices]:
    """Yield the algorithms to try in turn."""
    for fraction in TASK_FRACTIONS:
        yield first_algorithms(default.alternatives, request, fraction)
    # What an algorithm needs is only estimated, so the plainest ones may fit where no others did.
    if smallest_task_bytes(default.program, request.topology).max(initial=0) <= 2 * request.memory:
        yield {}


def _search_from(
    start: PathChoices, computation: Computation, default: TracedProgram, request: Request, fuses: bool
) -> tuple[TracedProgram, CompiledPlan | Infeasible]:
    """Choose the contraction paths and the algorithms, and map the program that they give."""

    def program_along(paths: PathChoices) -> Program:
        return computation.trace(request.memory, paths, fuses).program

    # Trials know nothing of pins. They still tell which algorithm suits the operands, but einsums keep their paths.
    free = [each for each in default.alternatives if not computation.pins or isinstance(each, AlgorithmAlternatives)]
    paths = choose_paths(program_along(start) if start else default.program, free, program_along, request, start)
    traced = computation.trace(request.memory, paths, fuses) if paths else default
    pinned = replace(request, pins=computation.pinned_tensors(traced))
    found = best_schedule(traced.program, pinned)
    if isinstance(found, Infeasible):
        return traced, found
    taken = tuple(paths.get(each, 0) for each in default.alternatives)
    return traced, CompiledPlan(traced.program.structure(), pinned, found, taken, fuses)
