"""Tensors that live on a cluster, and how their lost tiles are made again."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import NoReturn

from distributed import Client

from daskmap.compiler.executable import Arguments, Executable
from daskmap.errors import WorkerLost
from daskmap.io.tiles import Persisted, TileHandles
from daskmap.program.layout import Layout
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import RunOptions
from daskmap.runtime.cluster.execution import Execution, Inputs, ResultSlot
from daskmap.runtime.cluster.recovery import RankToWorker
from daskmap.runtime.cluster.residents import tiling_of
from daskmap.runtime.cluster.rpc import check_running
from daskmap.runtime.cluster.snapshots import Gone, Snapshot, snapshot_functions
from daskmap.topology import Topology

MAX_DEPTH = 32
"""The longest chain of runs that a tensor remembers, in which each run read a result of the one before."""
RETAINED_BYTES = 1 << 30
"""The most bytes of the client's data that those runs may keep alive."""


class PersistedResult(ResultSlot):
    """A result that stays on the workers, with the Lineage that can make it again."""

    def __init__(self, lineage: "Lineage", position: int) -> None:
        super().__init__()
        self.attach_to(lineage, position)

    def attach_to(self, lineage: "Lineage", position: int) -> None:
        """Have lost tiles made again by this lineage's run, whose result at `position` equals this one."""
        self.lineage = lineage
        self.position = position
        lineage.results[position] = self

    def survivors(self) -> TileHandles | None:
        """Return the copies of the tiles that are on the workers, or None if some tile has no copy there."""
        tiling = self.tiling
        if not tiling or all(future.status == "finished" for future in self.futures):
            return tiling
        holders = []
        handles = []
        for devices, futures in zip(tiling.layout.holders, tiling.handles, strict=True):
            copies = zip(devices, futures, strict=True)
            finished = [(device, future) for device, future in copies if future.status == "finished"]
            if not finished:
                return None
            holders.append(tuple(device for device, _ in finished))
            handles.append(tuple(future for _, future in finished))
        return TileHandles(replace(tiling.layout, holders=tuple(holders)), tuple(handles))


@dataclass(frozen=True, eq=False, repr=False)
class ClusterTiles(Persisted):
    """A persisted tensor whose tiles are on a cluster's workers."""

    client: Client
    result: PersistedResult

    def wait_for_tiles(self) -> TileHandles:
        try:
            return self.result.lineage.complete(self.result)
        except Gone as reason:
            raise WorkerLost(f"tiles of {self} are lost, and cannot be made again: {reason}") from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Tensor that is persisted on a cluster, or built on one that is, cannot be pickled or given to a task. "
            "Call to_dask() and use the chunks of that dask.array, as by map_blocks or to_delayed(); or compute() it."
        )

    def placement(self) -> tuple[Layout, Topology] | None:
        tiling = self.result.tiling
        if not tiling:
            return None
        return tiling.layout, self.result.lineage.executable.plan.schedule.topology

    def abandon(self) -> None:
        self.result.lineage.abandon()


@dataclass(frozen=True, slots=True)
class _Parent:
    """A persisted input. Its tiles are the user's to keep or drop."""

    name: str
    result: weakref.ref[PersistedResult]
    lineage: "Lineage | None"
    """It is None if the input lies further back than is remembered."""
    position: int

    def find(self) -> PersistedResult | None:
        """Return the input if the user still holds it, or if it has been made again."""
        if result := self.result():
            return result
        return self.lineage.results.get(self.position) if self.lineage else None


class Lineage:
    """One run that left tensors on the workers: the run itself while it lasts, and then the means to repeat it."""

    def __init__(
        self,
        client: Client,
        executable: Executable,
        arguments: Arguments,
        options: RunOptions,
        rank_to_worker: RankToWorker,
    ) -> None:
        self.results = weakref.WeakValueDictionary[int, PersistedResult]()
        self.depth = 1
        self.retained: dict[Hashable, int] = {}
        """The bytes of the client's data that this run and those before it keep alive, by the data's identity."""
        self.execution: Execution | None = None
        self.executable = executable
        functions = snapshot_functions(arguments.functions)
        self.arguments = replace(arguments, inputs={}, functions=functions)
        self._client = client
        self._options = replace(options, measured=False)
        self.rank_to_worker = rank_to_worker
        self._inputs = {tensor: self._remember(source) for tensor, source in arguments.inputs.items()}
        self._lock = threading.RLock()

    def _remember(self, source: Source) -> Snapshot | _Parent:
        """Return the means to find an input again, within the limits on depth and on retained bytes."""
        spare_bytes = RETAINED_BYTES - sum(self.retained.values())
        if not isinstance(source, ClusterTiles):
            snapshot = Snapshot.of(source, spare_bytes)
            self.retained |= snapshot.retained
            return snapshot
        result = source.result
        parent = result.lineage
        added_bytes = sum(size for key, size in parent.retained.items() if key not in self.retained)
        if parent.depth >= MAX_DEPTH or added_bytes > spare_bytes:
            return _Parent(str(source), weakref.ref(result), None, result.position)
        self.depth = max(self.depth, parent.depth + 1)
        self.retained = self.retained | parent.retained
        return _Parent(str(source), weakref.ref(result), parent, result.position)

    def adopt(self, execution: Execution, is_finished: bool) -> None:
        """Take over the plan and the workers that a run has come to use, and the run itself if it goes on."""
        self.executable = execution.executable
        self.rank_to_worker = execution.rank_to_worker
        self.execution = None if is_finished else execution

    def complete(self, result: PersistedResult) -> TileHandles:
        """Wait for the run, repeat as much of it as the result has lost, and return the result's tiles."""
        with self._lock:
            check_running(self._client)
            while True:
                tiling = None if self.execution else result.survivors()
                if tiling:
                    return tiling
                execution = self.execution or self._restart()
                try:
                    execution.finish(self.inputs, cancelled_by=Exception)
                except Exception:
                    self.execution = None
                    raise
                except KeyboardInterrupt:
                    if self._may_never_end:
                        self.abandon()
                    raise
                self.adopt(execution, is_finished=True)

    def _restart(self) -> Execution:
        """Start to make again the results that have lost tiles."""
        damaged = {position: each for position, each in self.results.items() if not each.survivors()}
        execution = Execution(
            self._client, self.executable, self.arguments, self._options, self.rank_to_worker, damaged
        )
        execution.start(self.inputs)
        self.adopt(execution, is_finished=False)
        return execution

    def abandon(self) -> None:
        """Cancel the run, if all its inputs are still there to start it again from, or if it may never end."""
        with self._lock:
            if self.execution and (self._may_never_end or all(map(_is_available, self._inputs.values()))):
                self.execution.cancel()
                self.execution = None

    @property
    def _may_never_end(self) -> bool:
        return bool(self.executable.plan.graph.loops)

    def inputs(self) -> Inputs:
        """Return the inputs for another attempt at the run. Persisted ones that are lost or dropped are made again."""
        revived = self._revive_inputs()  # This reference keeps them alive until their handles are taken.
        inputs: dict[TensorId, Source | TileHandles] = {}
        for tensor, each in self._inputs.items():
            if isinstance(each, Snapshot):
                is_resident = self.executable.plan.program.tensors[tensor].layout is not None
                inputs[tensor] = tiling_of(each.source()) if is_resident else each.source()
            else:
                parent = each.find()
                assert parent, "it was revived"
                inputs[tensor] = parent.lineage.complete(parent)
        del revived
        return inputs

    def _parents(self) -> Iterator[_Parent]:
        return (each for each in self._inputs.values() if isinstance(each, _Parent))

    def _revive_inputs(self) -> list[PersistedResult]:
        """Return the persisted tensors that the run read, after making again those that were dropped.

        Their ancestors are made oldest first, and each is kept no longer than it is needed.
        """
        reads = self._reads_to_repeat()
        parents = {lineage: {each.lineage for each in read} for lineage, read in reads.items()}
        for lineage in TopologicalSorter(parents).static_order():
            if lineage in reads and lineage is not self:
                for result in list(lineage.results.values()):
                    lineage.complete(result)
                del reads[lineage]
        return reads[self]

    def _reads_to_repeat(self) -> dict["Lineage", list[PersistedResult]]:
        """Return the persisted inputs of this run, and of each earlier run that has to be repeated for it."""
        reads: dict[Lineage, list[PersistedResult]] = {}
        stack = [self]
        while stack:
            lineage = stack.pop()
            if lineage in reads:
                continue
            reads[lineage] = list(map(_result_of, lineage._parents()))
            for result in reads[lineage]:
                if not result.survivors() and not result.lineage.execution:
                    stack.append(result.lineage)
            for remembered in lineage._inputs.values():
                if isinstance(remembered, Snapshot):
                    remembered.source()  # If an input is gone, this raises before any work is done.
        return reads


def _result_of(parent: _Parent) -> PersistedResult:
    """Return a persisted input, or an empty result in its place if it was dropped and can be made again."""
    if result := parent.find():
        return result
    if parent.lineage is None:
        raise Gone(
            f"it stems from {parent.name}, which was dropped, and lies further back than daskmap remembers: "
            f"{MAX_DEPTH} runs, or 1 GiB of the client's data. Use persist(checkpoint=path) now and then."
        )
    return PersistedResult(parent.lineage, parent.position)


def _is_available(remembered: Snapshot | _Parent) -> bool:
    if isinstance(remembered, _Parent):
        return remembered.find() is not None
    try:
        return bool(remembered.source())
    except Gone:
        return False
