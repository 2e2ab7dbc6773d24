"""Tensors that live on a cluster, and how their lost tiles are made again."""

import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

from distributed import Client

from daskmap.errors import WorkerLost
from daskmap.io.tiles import Persisted, Tiling
from daskmap.program.layout import Layout
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import Delivery, Work
from daskmap.runtime.contact import check_running
from daskmap.runtime.execution import Execution, Inputs, Slot
from daskmap.runtime.recovery import Seating
from daskmap.runtime.residents import tiling_of
from daskmap.runtime.snapshots import Gone, Snapshot, frozen
from daskmap.topology import Topology

DEPTH = 32
"""Of runs that a tensor remembers, each of which read the one before."""
RETAINED_BYTES = 1 << 30
"""Of the client's data that those runs may keep alive."""


class Result(Slot):
    def __init__(self, lineage: "Lineage", position: int) -> None:
        super().__init__()
        self.join(lineage, position)

    def join(self, lineage: "Lineage", position: int) -> None:
        self.lineage, self.position = lineage, position
        lineage.results[position] = self

    def survivors(self) -> Tiling | None:
        """None unless each tile has a copy."""
        if not (tiling := self.tiling) or all(future.status == "finished" for future in self.futures):
            return tiling
        tiles = (zip(*each, strict=True) for each in zip(tiling.layout.holders, tiling.handles, strict=True))
        copies = [[(device, future) for device, future in tile if future.status == "finished"] for tile in tiles]
        if not all(copies):
            return None
        holders, handles = zip(*(tuple(zip(*each, strict=True)) for each in copies), strict=True)
        return Tiling(replace(tiling.layout, holders=holders), handles)


@dataclass(frozen=True, eq=False, repr=False)
class ClusterTiles(Persisted):
    client: Client
    result: Result

    def tiling(self) -> Tiling:
        try:
            return self.result.lineage.complete(self.result)
        except Gone as reason:
            raise WorkerLost(f"tiles of {self} are lost, and cannot be made again: {reason}") from None

    def placement(self) -> tuple[Layout, Topology] | None:
        tiling = self.result.tiling
        return (tiling.layout, self.result.lineage.work.schedule.topology) if tiling else None

    def abandon(self) -> None:
        self.result.lineage.abandon()

    def recover_by(self, work: Work, delivery: Delivery) -> None:
        self.result.join(Lineage(self.client, work, (), delivery), 0)


@dataclass(frozen=True, slots=True)
class _Parent:
    """A persisted input. Its tiles are the user's to keep or drop."""

    name: str
    result: weakref.ref[Result]
    lineage: "Lineage | None"
    """None where the lineage is cut."""
    position: int

    def alive(self) -> Result | None:
        return self.result() or (self.lineage.results.get(self.position) if self.lineage else None)


class Lineage:
    """One run that left tensors on the workers: the run itself while it lasts, and then the means to repeat it."""

    def __init__(self, client: Client, work: Work, seating: Seating, delivery: Delivery) -> None:
        self.results = weakref.WeakValueDictionary[int, Result]()
        self.depth = 1
        self.retained: dict[Hashable, int] = {}
        self.execution: Execution | None = None
        self.work = replace(work, whole=frozen(work.whole))
        self._client, self._seating = client, seating
        self._delivery = Delivery(scratch=delivery.scratch, progress=delivery.progress, tf32=delivery.tf32)
        self._inputs = {tensor: self._remember(source) for tensor, source in work.whole.sources.items()}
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
        """From now on, the run reads its inputs as they are remembered."""
        inputs = weakref.WeakMethod(self.inputs)  # A cycle would keep a dropped run going.
        execution.inputs = lambda: inputs()()  # type: ignore[misc]
        self.work, self._seating, self.execution = execution.work, execution.seating, None if is_finished else execution

    def complete(self, result: Result) -> Tiling:
        """Waits for the run, and repeats as much of it as the result has lost."""
        with self._lock:
            check_running(self._client)
            while self.execution or not (tiling := result.survivors()):
                if not self.execution:
                    damaged = {position: each for position, each in self.results.items() if not each.survivors()}
                    execution = Execution(self._client, self.work, self._seating, self._delivery, self.inputs, damaged)
                    execution.start()
                    self.adopt(execution, is_finished=False)
                assert self.execution
                try:
                    self.execution.finish(stopped_by=Exception)
                except Exception:
                    self.execution = None
                    raise
                self.adopt(self.execution, is_finished=True)
            return tiling

    def abandon(self) -> None:
        """Cancels the run, unless it could not simply be started again."""
        with self._lock:
            if self.execution and all(map(_is_at_hand, self._inputs.values())):
                self.execution.cancel()
                self.execution = None

    def inputs(self) -> Inputs:
        revived = self._revived()
        inputs: dict[TensorId, Source | Tiling] = {}
        for tensor, each in self._inputs.items():
            if isinstance(each, Snapshot):
                inputs[tensor] = tiling_of(each.source()) if self.work.whole.tensors[tensor].layout else each.source()
            else:
                parent = each.alive()
                assert parent, "it was revived"
                inputs[tensor] = parent.lineage.complete(parent)
        del revived
        return inputs

    def _parents(self) -> Iterator[_Parent]:
        return (each for each in self._inputs.values() if isinstance(each, _Parent))

    def _revived(self) -> list[Result]:
        """Remakes the dropped tensors that the run read, oldest first, and each for no longer than it is needed."""
        reads: dict[Lineage, list[Result]] = {}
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


def _result_of(parent: _Parent) -> Result:
    if result := parent.alive():
        return result
    if parent.lineage is None:
        raise Gone(
            f"it stems from {parent.name}, which was dropped, and lies further back than daskmap remembers: {DEPTH} "
            "runs, or 1 GiB of the client's data. Use persist(checkpoint=path) now and then."
        )
    return Result(parent.lineage, parent.position)


def _is_at_hand(remembered: Snapshot | _Parent) -> bool:
    if isinstance(remembered, _Parent):
        return remembered.alive() is not None
    try:
        return bool(remembered.source())
    except Gone:
        return False
