"""Maps what is left of a run onto the workers now present.

The old graph is played on where it can be, with another worker in each lost one's seat, since its surviving
results are then of use. If that would not fit, or a new plan would finish well before it, the run starts anew.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from daskmap.errors import DoesNotFit
from daskmap.io.stores import Target
from daskmap.lowering import remainder
from daskmap.lowering.graph import Store, TaskGraph, TaskId
from daskmap.lowering.lower import lower
from daskmap.mapping.mapper import best_schedule
from daskmap.program.box import Box, blocks
from daskmap.program.program import TensorId
from daskmap.program.streaming import streamed
from daskmap.runtime.backend import Work
from daskmap.runtime.devices import Devices
from daskmap.runtime.residents import Held, Located, bytes_held, resident_tasks, tiles_of
from daskmap.runtime.survey import WorkerReport
from daskmap.topology import Device

Seating = tuple[WorkerReport, ...]
"""The worker that does the work of each of a plan's devices. Empty if the plan has never run."""


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A graph that is ready to submit."""

    work: Work
    seating: Seating
    devices: Devices
    graph: TaskGraph
    """Over these devices, and with only the results that are still wanted."""
    wanted: Sequence[int]
    """The positions of those results."""
    given: dict[TaskId, Held]
    own: Mapping[Device, int]
    """Bytes now held that are the run's, to use or to drop."""
    peak_bytes: int
    bundles: bool = False
    """Whether it runs as one task. Measuring and recovery both go task by task."""


@dataclass
class Written:
    """What a run has put in storage."""

    tasks: set[TaskId] = field(default_factory=set)
    """Of the present graph."""
    chunks: set[Box] = field(default_factory=set)
    """Of the result, by any graph."""

    def add(self, graph: TaskGraph, tasks: Collection[TaskId], output: Target | None) -> None:
        self.tasks.update(task for task in tasks if isinstance(graph.tasks[task].work, Store))
        for task in set(tasks).intersection(graph.stores):
            self.chunks.update(_chunks(graph, task, output))

    def among(self, graph: TaskGraph, output: Target | None) -> set[TaskId]:
        """The stores of a new graph that have nothing to add."""
        return {task for task in graph.stores if self.chunks and self.chunks.issuperset(_chunks(graph, task, output))}


def _chunks(graph: TaskGraph, task: TaskId, output: Target | None) -> Iterator[Box]:
    work = graph.tasks[task].work
    assert output and isinstance(work, Store)
    return blocks(work.box, output.chunks)


@dataclass(frozen=True, slots=True)
class Situation:
    devices: Devices
    located: Mapping[TensorId, Located]
    kept: Mapping[TaskId, Held]
    written: Written
    output: Target | None
    wanted: Sequence[int]
    """The positions of the results that are still wanted."""

    @property
    def own(self) -> Mapping[Device, int]:
        return bytes_held([*tiles_of(self.located.values()), *self.kept.values()])


def rearranged(work: Work, seating: Seating, now: Situation) -> Arrangement:
    budget = work.request.memory if work.is_budget_given else now.devices.room(now.own)
    if not seating:
        return _planned_anew(work, budget, now)
    seats = _seats(work.graph, seating, now.devices)
    replay = next((each for each in _replays(work, seats, now) if each.peak_bytes <= budget), None)
    busy = {task.device for task in work.graph.tasks}
    if replay and len({seats[device] for device in busy}) == len(busy):
        return replay
    try:
        fresh = _planned_anew(work, budget, now)
    except DoesNotFit:
        if replay:
            return replay
        raise
    # A replay keeps the bits of the fault-free run, which is worth a little time.
    return replay if replay and _seconds(replay) <= 1.25 * _seconds(fresh) + 1 else fresh


def _seconds(arrangement: Arrangement) -> float:
    return remainder.seconds(arrangement.graph, arrangement.work.schedule)


def _seats(graph: TaskGraph, seating: Seating, devices: Devices) -> list[Device]:
    """A lost worker's seat goes to the worker with the fewest, and then to the nearest, such as its own restart."""
    present, busy = {id: device for device, id in enumerate(devices.ids)}, {task.device for task in graph.tasks}
    seats = {seat: present[worker.id] for seat, worker in enumerate(seating) if worker.id in present}
    load = Counter(device for seat, device in seats.items() if seat in busy)
    for seat in sorted(set(range(len(seating))) - seats.keys()):
        seats[seat] = min(present.values(), key=lambda device: (load[device], abs(device - seat)))
        load[seats[seat]] += seat in busy
    return [seats[seat] for seat in range(len(seating))]


def _replays(work: Work, seats: Sequence[Device], now: Situation) -> Iterator[Arrangement]:
    """Keeping all that survives, then only tiles of the results, then nothing."""
    layouts = ((work.whole.tensors[tensor].layout, located.layout) for tensor, located in now.located.items())
    if all(before and before.cuts == after.cuts for before, after in layouts):
        results = work.graph.result_tasks
        for kept in (now.kept, {task: held for task, held in now.kept.items() if task in results}, {}):
            yield _seated(work, seats, kept, now.written.tasks, now)


def _planned_anew(work: Work, budget: int, now: Situation) -> Arrangement:
    tensors = list(work.whole.tensors)
    for tensor, located in now.located.items():
        tensors[tensor] = replace(tensors[tensor], layout=located.layout)
    whole = replace(work.whole, tensors=tuple(tensors))
    topology = replace(work.request.topology, node_sizes=now.devices.topology.node_sizes)
    chunks = now.output.chunks if now.output else None
    request = replace(work.request, topology=topology, memory=budget, pins=(), chunks=chunks)
    schedule = best_schedule(whole, request)
    graph = lower(streamed(whole, schedule.stored), schedule)
    fresh = replace(work, whole=whole, request=request, schedule=schedule, graph=graph)
    return _seated(fresh, range(topology.devices), {}, now.written.among(graph, now.output), now)


def _seated(
    work: Work, seats: Sequence[Device], kept: Mapping[TaskId, Held], written: Collection[TaskId], now: Situation
) -> Arrangement:
    graph = replace(work.graph, results=tuple(work.graph.results[position] for position in now.wanted))
    given = {**kept, **resident_tasks(graph, now.located, seats)}
    places = {task: held.device for task, held in given.items()}
    rest = remainder.remainder(graph, places, written, seats, work.schedule.leeway)
    peak = remainder.peak_bytes(graph, rest, work.schedule, {task: held.nbytes for task, held in given.items()})
    in_use = {task: given[task] for task in remainder.kept_in_use(rest, given)}
    seating = tuple(now.devices.workers[seat] for seat in seats)
    return Arrangement(work, seating, now.devices, rest, now.wanted, in_use, now.own, peak)
