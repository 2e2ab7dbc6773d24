"""Maps what is left of a run onto the workers now present.

A plan's device numbers are ranks, each of which some worker fills. The old graph is replayed where it can be, with
another worker at each lost one's rank, since its finished tiles are then of use. If that would not fit, or a new
plan would finish well before it, the run starts anew.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from daskmap.compiler.compile import compile_program
from daskmap.compiler.executable import CompiledPlan
from daskmap.errors import DoesNotFit
from daskmap.io.zarr.targets import Target
from daskmap.lowering import remainder
from daskmap.lowering.graph import Store, TaskGraph, TaskId
from daskmap.program.box import Box, blocks
from daskmap.program.program import TensorId
from daskmap.runtime.cluster.residents import HeldResult, LocatedTensor, bytes_held, resident_tasks, tiles_of
from daskmap.runtime.cluster.status import WorkerStatus
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.topology import Device

RankToWorker = tuple[WorkerStatus, ...]
"""The worker that does the work of each of a plan's devices. It is empty if the plan has never run."""

_REPLAY_ALLOWANCE = 1.25
"""A replay keeps the bits of the fault-free run, so it may take this many times a new plan's time, plus a second."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """A graph that is ready to submit."""

    plan: CompiledPlan
    rank_to_worker: RankToWorker
    devices: Devices
    graph: TaskGraph
    """What is left of the plan's graph, on these devices, and with only the results that are still wanted."""
    wanted: Sequence[int]
    """The positions of those results."""
    given: dict[TaskId, HeldResult]
    """The results of tasks that are on the workers already."""
    run_bytes: Mapping[Device, int]
    """The bytes now on each device that belong to the run, which may use them or drop them."""
    peak_bytes: int

    @property
    def seconds(self) -> float:
        """The predicted time."""
        return remainder.seconds(self.graph, self.plan.schedule)


@dataclass
class Written:
    """What a run has put in storage."""

    tasks: set[TaskId] = field(default_factory=set)
    """The finished stores of the present graph."""
    chunks: set[tuple[int, Box]] = field(default_factory=set)
    """The chunks that any graph has written, each with the position of its result."""

    def add(self, plan: CompiledPlan, tasks: Collection[TaskId], outputs: Sequence[Target]) -> None:
        """Record these finished stores, and the chunks of the results that they wrote."""
        self.tasks.update(tasks)
        for task in set(tasks).intersection(plan.graph.stores):
            self.chunks.update(_chunks_stored_by(plan, task, outputs))

    def redundant_stores(self, plan: CompiledPlan, outputs: Sequence[Target]) -> set[TaskId]:
        """Return the stores of a new plan that have nothing to add."""
        if not self.chunks:
            return set()
        return {task for task in plan.graph.stores if self.chunks.issuperset(_chunks_stored_by(plan, task, outputs))}


def _chunks_stored_by(plan: CompiledPlan, task: TaskId, outputs: Sequence[Target]) -> Iterator[tuple[int, Box]]:
    work = plan.graph.tasks[task].work
    assert isinstance(work, Store)
    position = plan.streamed_program.results.index(work.tensor)
    return ((position, chunk) for chunk in blocks(work.box, outputs[position].chunks))


@dataclass(frozen=True, slots=True)
class ClusterState:
    """The workers now present, and what they and the storage still have of a run."""

    devices: Devices
    residents: Mapping[TensorId, LocatedTensor]
    kept: Mapping[TaskId, HeldResult]
    written: Written
    outputs: Sequence[Target]
    wanted: Sequence[int]
    """The positions of the results that are still wanted."""

    @property
    def run_bytes(self) -> Mapping[Device, int]:
        """The bytes of the run's inputs and surviving results on each device."""
        return bytes_held([*tiles_of(self.residents.values()), *self.kept.values()])


def replan(plan: CompiledPlan, rank_to_worker: RankToWorker, state: ClusterState, is_budget_given: bool) -> Attempt:
    """Return the next attempt at a run: the rest of its graph, or a new plan."""
    budget = plan.request.memory if is_budget_given else state.devices.free_memory(state.run_bytes)
    if not rank_to_worker:
        return _plan_anew(plan, budget, state)
    rank_to_device = _fill_ranks(plan.graph, rank_to_worker, state.devices)
    replays = _replays(plan, rank_to_device, state)
    replay = next((each for each in replays if each.peak_bytes <= budget), None)
    busy = {task.device for task in plan.graph.tasks}
    has_a_device_for_each_rank = len({rank_to_device[rank] for rank in busy}) == len(busy)
    if replay and has_a_device_for_each_rank:
        return replay
    try:
        fresh = _plan_anew(plan, budget, state)
    except DoesNotFit:
        if replay:
            return replay
        raise
    return replay if replay and replay.seconds <= _REPLAY_ALLOWANCE * fresh.seconds + 1 else fresh


def _fill_ranks(graph: TaskGraph, rank_to_worker: RankToWorker, devices: Devices) -> list[Device]:
    """Return the device for each rank. A worker that is still there keeps its rank.

    A lost worker's rank goes to the device with the fewest ranks, and among those to the nearest, such as its restart.
    """
    present = {worker_id: device for device, worker_id in enumerate(devices.ids)}
    busy = {task.device for task in graph.tasks}
    filled = {}
    for rank, worker in enumerate(rank_to_worker):
        if worker.id in present:
            filled[rank] = present[worker.id]
    load = Counter(device for rank, device in filled.items() if rank in busy)
    ranks = range(len(rank_to_worker))
    for rank in ranks:
        if rank not in filled:
            filled[rank] = min(present.values(), key=lambda device: (load[device], abs(device - rank)))
            if rank in busy:
                load[filled[rank]] += 1
    return [filled[rank] for rank in ranks]


def _replays(plan: CompiledPlan, rank_to_device: Sequence[Device], state: ClusterState) -> Iterator[Attempt]:
    """Yield replays that keep the surviving tiles of the results, and then that keep nothing."""
    for tensor, located in state.residents.items():
        planned = plan.program.tensors[tensor].layout
        if not planned or planned.cuts != located.layout.cuts:
            return
    for kept in (state.kept, {}):
        yield _make_attempt(plan, rank_to_device, kept, state.written.tasks, state)


def _plan_anew(plan: CompiledPlan, budget: int, state: ClusterState) -> Attempt:
    """Compile the same steps for the present workers. Only the chunks already written are kept."""
    tensors = list(plan.program.tensors)
    for tensor, located in state.residents.items():
        tensors[tensor] = replace(tensors[tensor], layout=located.layout)
    topology = replace(plan.request.topology, node_sizes=state.devices.topology.node_sizes)
    chunks = tuple(output.chunks for output in state.outputs)
    request = replace(plan.request, topology=topology, memory=budget, pins=(), chunks=chunks)
    fresh = compile_program(replace(plan.program, tensors=tuple(tensors)), request)
    written = state.written.redundant_stores(fresh, state.outputs)
    return _make_attempt(fresh, range(topology.devices), kept={}, written=written, state=state)


def _make_attempt(
    plan: CompiledPlan,
    rank_to_device: Sequence[Device],
    kept: Mapping[TaskId, HeldResult],
    written: Collection[TaskId],
    state: ClusterState,
) -> Attempt:
    """Return the attempt that runs what is left of the plan's graph, given the `kept` results and `written` stores."""
    wanted_results = tuple(plan.graph.results[position] for position in state.wanted)
    graph = replace(plan.graph, results=wanted_results)
    given = {**kept, **resident_tasks(graph, state.residents, rank_to_device)}
    places = {task: held.device for task, held in given.items()}
    sizes = {task: held.nbytes for task, held in given.items()}
    rest = remainder.remainder(graph, places, written, rank_to_device)
    return Attempt(
        plan=plan,
        rank_to_worker=tuple(state.devices.workers[device] for device in rank_to_device),
        devices=state.devices,
        graph=rest,
        wanted=state.wanted,
        given={task: given[task] for task in remainder.kept_in_use(rest, given)},
        run_bytes=state.run_bytes,
        peak_bytes=remainder.peak_bytes(graph, rest, plan.schedule, sizes),
    )
