"""From expressions to a Program and its Schedule, remembered by structure."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from daskmap.api.options import Setting
from daskmap.errors import DoesNotFit
from daskmap.lowering.graph import TaskGraph
from daskmap.lowering.lower import lower
from daskmap.mapping.mapper import best_schedule
from daskmap.mapping.request import Request
from daskmap.mapping.schedule import Mapping, Schedule
from daskmap.mapping.ways import Ways, choose_ways
from daskmap.ops.fusion import fused
from daskmap.program.builder import Builder
from daskmap.program.layout import Layout
from daskmap.program.program import Program
from daskmap.program.requests import limit_requests
from daskmap.program.streaming import streamed
from daskmap.program.values import Choice, Origin, Source, Value
from daskmap.words import format_bytes

_REMEMBERED = 128


@dataclass(frozen=True)
class Solution:
    """What depends on a program's structure alone."""

    structure: Program
    ways: tuple[int, ...]
    request: Request
    schedule: Schedule
    is_fused: bool

    @cached_property
    def steps(self) -> Program:
        """Whose steps the schedule maps."""
        return streamed(self.structure, self.schedule.stored)

    @cached_property
    def graph(self) -> TaskGraph:
        return lower(self.steps, self.schedule)


@dataclass(frozen=True, slots=True)
class Job:
    """Values to compute."""

    values: Sequence[Value]
    assumed: Sequence[tuple[Value, Origin]] = ()
    """Values to treat as inputs of that origin."""
    pins: Sequence[tuple[Value, Mapping]] = ()
    fuses: bool = True


@dataclass(frozen=True, slots=True)
class Built:
    program: Program
    choices: list[Choice]
    numbers: dict[Value, int]
    """The tensors of the job's assumed and pinned values, if the program has them."""

    def pins(self, job: Job) -> tuple[tuple[int, Mapping], ...]:
        return tuple((self.numbers[value], mapping) for value, mapping in job.pins)


def build(job: Job, setting: Setting, ways: Ways | None = None) -> Built:
    def locate(source: Source) -> Layout | None:
        # On some other machine than the one at hand, resident tiles are inputs like any other.
        layout = setting.backend.locate(source)
        return layout if layout and setting.backend.topology.node_sizes == setting.request.topology.node_sizes else None

    builder = Builder(locate, ways)
    for value, origin in job.assumed:
        builder.assume(builder.add(value), origin)
    program, renumbered = builder.program([builder.add(value) for value in job.values], fused if job.fuses else None)
    # The unfused program is the one tried when memory is short, so it makes one remote request at a time.
    program = limit_requests(program, setting.request.memory if job.fuses else 0)
    marked = {value: builder.add(value) for value, _ in (*job.assumed, *job.pins)}
    return Built(program, builder.choices, {v: renumbered[n] for v, n in marked.items() if n in renumbered})


_solutions: OrderedDict[Hashable, Solution] = OrderedDict()
_lock = threading.Lock()


def solve(job: Job, setting: Setting) -> tuple[Built, Solution]:
    """Unless the user gave a budget, the plan leaves room for the other data that the workers hold."""
    built, solution = _solve(job, setting)
    if setting.is_budget_given or (peak := solution.schedule.peak_bytes) <= setting.backend.room(built.program):
        return built, solution
    if peak <= (room := setting.backend.room(built.program, afresh=True)):
        return built, solution
    spare_bits = max(room.bit_length() - 5, 0)  # So that a like budget finds the plan remembered.
    try:
        return _solve(job, replace(setting, request=replace(setting.request, memory=room >> spare_bits << spare_bits)))
    except DoesNotFit as refusal:
        taken, capacity = format_bytes(setting.request.memory - room), format_bytes(setting.request.memory)
        raise DoesNotFit(
            f"{refusal}\n  Other data takes {taken} of a device's {capacity}. Drop it, and this fits."
        ) from None


def _solve(job: Job, setting: Setting) -> tuple[Built, Solution]:
    default = build(job, setting)
    choices, pins = tuple(choice.key for choice in default.choices), default.pins(job)
    with _lock:
        known = _solutions.get((default.program, choices, pins, setting.request))
    built = default
    if known and (any(known.ways) or not known.is_fused):
        ways = {choice: way for choice, way in zip(default.choices, known.ways, strict=True) if way}
        built = build(replace(job, fuses=known.is_fused), setting, ways)
    if not known or known.structure != built.program:
        try:
            built, known = _search(job, default, setting)
        except DoesNotFit:
            # A fused step holds all its operands at once, which separate steps need not.
            if (apart := build(job := replace(job, fuses=False), setting)).program == default.program:
                raise
            built, known = _search(job, apart, setting)
    key = (known.structure if built is default else default.program.structure(), choices, pins, setting.request)
    with _lock:
        _solutions[key] = known
        _solutions.move_to_end(key)
        if len(_solutions) > _REMEMBERED:
            _solutions.popitem(last=False)
    return built, known


def _search(job: Job, default: Built, setting: Setting) -> tuple[Built, Solution]:
    ways: Ways = {}
    if not job.pins:
        ways = choose_ways(default.program, default.choices, lambda w: build(job, setting, w).program, setting.request)
    built = build(job, setting, ways) if ways else default
    request = replace(setting.request, pins=built.pins(job))
    taken = tuple(ways.get(each, 0) for each in default.choices)
    return built, Solution(built.program.structure(), taken, request, best_schedule(built.program, request), job.fuses)
