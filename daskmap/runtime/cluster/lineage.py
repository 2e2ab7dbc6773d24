"""Tensors that live on a cluster, and how their lost tiles are made again."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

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

DEPTH = 32
"""Of runs that a tensor remembers, each of which read the one before."""
RETAINED_BYTES = 1 << 30
"""Of the client's data that those runs may keep alive."""


class PersistedResult(ResultSlot):
    def __init__(self, lineage: "Lineage", position: int) -> None:
        super().__init__()
        self.join(lineage, position)

    def join(self, lineage: "Lineage", position: int) -> None:
        self.lineage, self.position = lineage, position
        lineage.results[position] = self

    def survivors(self) -> TileHandles | None:
        """None unless each tile has a copy."""
        if not (tiling := self.tiling) or all(future.status == "finished" for future in self.futures):
            return tiling
        tiles = (zip(*each, strict=True) for each in zip(tiling.layout.holders, tiling.handles, strict=True))
        copies = [[(device, future) for device, future in tile if future.status == "finished"] for tile in tiles]
        if not all(copies):
            return None
        holders, handles = zip(*(tuple(zip(*each, strict=True)) for each in copies), strict=True)
        return TileHandles(replace(tiling.layout, holders=holders), handles)


@dataclass(frozen=True, eq=False, repr=False)
class ClusterTiles(Persisted):
    client: Client
    result: PersistedResult

    def tiling(self) -> TileHandles:
        try:
            return self.result.lineage.complete(self.result)
        except Gone as reason:
            raise WorkerLost(f"tiles of {self} are lost, and cannot be made again: {reason}") from None

    def placement(self) -> tuple[Layout, Topology] | None:
        tiling = self.result.tiling
        return (tiling.layout, self.result.lineage.executable.plan.schedule.topology) if tiling else None

    def abandon(self) -> None:
        self.result.lineage.abandon()


@dataclass(frozen=True, slots=True)
class _Parent:
    """A persisted input. Its tiles are the user's to keep or drop."""

    name: str
    result: weakref.ref[PersistedResult]
    lineage: "Lineage | None"
    """None where the lineage is cut."""
    position: int

    def alive(self) -> PersistedResult | None:
        return self.result() or (self.lineage.results.get(self.position) if self.lineage else None)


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
        self.execution: Execution | None = None
        self.executable = executable
        self.arguments = replace(arguments, inputs={}, functions=snapshot_functions(arguments.functions))
        self._client = client
        self._options = replace(options, measured=False)
        self._rank_to_worker = rank_to_worker
        self._inputs = {tensor: self._remember(source) for tensor, source in arguments.inputs.items()}
        self._lock = threading.RLock()

    def _remember(self, source: Source) -> Snapshot | _Parent:
        room = RETAINED_BYTES - sum(self.retained.values())
        if not isinstance(source, ClusterTiles):
            snapshot = Snapshot.of(source, room)
            self.retained |= snapshot.retained
            return snapshot
        result, theirs = source.result, source.result.lineage
        more = sum(size for owner, size in theirs.retained.items() if owner not in self.retained)
        if theirs.depth >= DEPTH or more > room:
            return _Parent(str(source), weakref.ref(result), None, result.position)
        self.depth, self.retained = max(self.depth, theirs.depth + 1), self.retained | theirs.retained
        return _Parent(str(source), weakref.ref(result), theirs, result.position)

    def adopt(self, execution: Execution, is_finished: bool) -> None:
        """Take over the plan and the workers that a run has come to use, and the run itself if it goes on."""
        self.executable = execution.executable
        self._rank_to_worker = execution.rank_to_worker
        self.execution = None if is_finished else execution

    def complete(self, result: PersistedResult) -> TileHandles:
        """Wait for the run, repeat as much of it as the result has lost, and return the result's tiles."""
        with self._lock:
            check_running(self._client)
            while self.execution or not (tiling := result.survivors()):
                execution = self.execution or self._restart()
                try:
                    execution.finish(self.inputs, cancelled_by=Exception)
                except Exception:
                    self.execution = None
                    raise
                self.adopt(execution, is_finished=True)
            return tiling

    def _restart(self) -> Execution:
        """Start to make again the results that have lost tiles."""
        damaged = {position: each for position, each in self.results.items() if not each.survivors()}
        execution = Execution(
            self._client, self.executable, self.arguments, self._options, self._rank_to_worker, damaged
        )
        execution.start(self.inputs)
        self.adopt(execution, is_finished=False)
        return execution

    def abandon(self) -> None:
        """Cancels the run, unless it could not simply be started again."""
        with self._lock:
            if self.execution and all(map(_is_at_hand, self._inputs.values())):
                self.execution.cancel()
                self.execution = None

    def inputs(self) -> Inputs:
        revived = self._revived()
        inputs: dict[TensorId, Source | TileHandles] = {}
        for tensor, each in self._inputs.items():
            if isinstance(each, Snapshot):
                inputs[tensor] = (
                    tiling_of(each.source()) if self.executable.plan.program.tensors[tensor].layout else each.source()
                )
            else:
                parent = each.alive()
                assert parent, "it was revived"
                inputs[tensor] = parent.lineage.complete(parent)
        del revived
        return inputs

    def _parents(self) -> Iterator[_Parent]:
        return (each for each in self._inputs.values() if isinstance(each, _Parent))

    def _revived(self) -> list[PersistedResult]:
        """Remakes the dropped tensors that the run read, oldest first, and each for no longer than it is needed."""
        reads: dict[Lineage, list[PersistedResult]] = {}
        stack = [self]
        while stack:
            if (lineage := stack.pop()) not in reads:
                reads[lineage] = list(map(_result_of, lineage._parents()))
                stack += [each.lineage for each in reads[lineage] if not (each.survivors() or each.lineage.execution)]
                for snapshot in (each for each in lineage._inputs.values() if isinstance(each, Snapshot)):
                    snapshot.source()  # Fail before any work.
        order = TopologicalSorter({lineage: {each.lineage for each in read} for lineage, read in reads.items()})
        for lineage in order.static_order():
            if lineage in reads and lineage is not self:
                for result in list(lineage.results.values()):
                    lineage.complete(result)
                del reads[lineage]
        return reads[self]


def _result_of(parent: _Parent) -> PersistedResult:
    if result := parent.alive():
        return result
    if parent.lineage is None:
        raise Gone(
            f"it stems from {parent.name}, which was dropped, and lies further back than daskmap remembers: {DEPTH} "
            "runs, or 1 GiB of the client's data. Use persist(checkpoint=path) now and then."
        )
    return PersistedResult(parent.lineage, parent.position)


def _is_at_hand(remembered: Snapshot | _Parent) -> bool:
    if isinstance(remembered, _Parent):
        return remembered.alive() is not None
    try:
        return bool(remembered.source())
    except Gone:
        return False
