"""From expressions to a Program and its Schedule, remembered by structure."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from daskmap.api.options import Setting
from daskmap.lowering.graph import TaskGraph
from daskmap.lowering.lower import lower
from daskmap.mapping.planner import make_schedule
from daskmap.mapping.schedule import Mapping, Schedule
from daskmap.mapping.ways import Ways, choose_ways
from daskmap.program.box import Layout
from daskmap.program.builder import Builder
from daskmap.program.program import Program
from daskmap.program.values import Choice, Origin, Source, Value

_REMEMBERED = 128


@dataclass(frozen=True)
class Solution:
    """What depends on a program's structure alone."""

    structure: Program
    ways: tuple[int, ...]
    schedule: Schedule

    @cached_property
    def graph(self) -> TaskGraph:
        return lower(self.structure, self.schedule)


@dataclass(frozen=True, slots=True)
class Job:
    """Values to compute."""

    values: Sequence[Value]
    assumed: Sequence[tuple[Value, Origin]] = ()
    """Values to treat as inputs of that origin."""
    pins: Sequence[tuple[Value, Mapping]] = ()


@dataclass(frozen=True, slots=True)
class Built:
    program: Program
    choices: list[Choice]
    numbers: dict[Value, int]
    """The tensors of the job's assumed and pinned values, if the program has them."""


def build(job: Job, setting: Setting, ways: Ways | None = None) -> Built:
    def locate(source: Source) -> Layout | None:
        # On some other machine than the one at hand, resident tiles are inputs like any other.
        at_hand = setting.backend.topology.node_sizes == setting.request.topology.node_sizes
        return setting.backend.locate(source) if at_hand else None

    builder = Builder(locate, ways)
    for value, origin in job.assumed:
        builder.assume(builder.add(value), origin)
    program, renumbered = builder.program([builder.add(value) for value in job.values])
    marked = {value: builder.add(value) for value, _ in (*job.assumed, *job.pins)}
    return Built(program, builder.choices, {v: renumbered[n] for v, n in marked.items() if n in renumbered})


_solutions: OrderedDict[Hashable, Solution] = OrderedDict()
_lock = threading.Lock()


def solve(job: Job, setting: Setting) -> tuple[Built, Solution]:
    default = build(job, setting)
    choices = tuple(choice.key for choice in default.choices)
    pins = tuple((default.numbers[value], mapping) for value, mapping in job.pins)
    with _lock:
        known = _solutions.get((default.program, choices, pins, setting.request))
    if known:
        ways = {choice: way for choice, way in zip(default.choices, known.ways, strict=True) if way}
    elif pins:
        ways = {}
    else:
        ways = choose_ways(default.program, default.choices, lambda w: build(job, setting, w).program, setting.request)
    built = build(job, setting, ways) if ways else default
    if not known or known.structure != built.program:
        pinned = tuple((built.program.homes[tensor][0], mapping) for tensor, mapping in pins)
        schedule = make_schedule(built.program, replace(setting.request, pins=pinned))
        known = Solution(built.program.structure(), tuple(ways.get(each, 0) for each in default.choices), schedule)
    key = (default.program.structure() if ways else known.structure, choices, pins, setting.request)
    with _lock:
        _solutions[key] = known
        _solutions.move_to_end(key)
        if len(_solutions) > _REMEMBERED:
            _solutions.popitem(last=False)
    return built, known
