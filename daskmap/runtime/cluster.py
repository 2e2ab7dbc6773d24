"""A Dask cluster as a place to run."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from distributed import Client, futures_of

from daskmap.errors import WorkerLost
from daskmap.io.files import FileSource
from daskmap.io.lazy import DaskSource
from daskmap.io.tiles import Tiling, joined
from daskmap.program.box import whole
from daskmap.program.layout import Layout
from daskmap.program.op import Array
from daskmap.program.program import Program, Variable
from daskmap.program.values import Source
from daskmap.runtime.backend import Delivery, Outcome, Work
from daskmap.runtime.bundle import can_bundle
from daskmap.runtime.contact import check_running, survey
from daskmap.runtime.devices import Devices
from daskmap.runtime.discovery import discover
from daskmap.runtime.execution import Execution, Inputs, Slot
from daskmap.runtime.lineage import ClusterTiles, Lineage, Result
from daskmap.runtime.recovery import Arrangement
from daskmap.runtime.residents import Located, bytes_held, chunk_futures, locate, resident_tasks, tiles_of, tiling_of
from daskmap.runtime.storage import spills
from daskmap.runtime.submission import shares_memory
from daskmap.runtime.waiting import Interrupted
from daskmap.topology import Topology

_NEWS_SECONDS = 0.1
"""In which the scheduler and a client hear of what the other has done."""


def _client_of(source: Source) -> Client | None:
    if isinstance(source, ClusterTiles):
        return source.client
    return futures[0].client if isinstance(source, DaskSource) and (futures := futures_of(source.array)) else None


def likely_client(sources: Sequence[Source]) -> Client | None:
    if holder := next(filter(None, map(_client_of, sources)), None):
        return holder
    try:
        current = Client.current()
    except ValueError:
        return None
    return None if current.status == "closed" else current


def _is_resident(source: Source) -> bool:
    return isinstance(source, ClusterTiles) or (isinstance(source, DaskSource) and bool(chunk_futures(source)))


def _reads_files(source: Source) -> bool:
    return isinstance(source, FileSource) or (isinstance(source, DaskSource) and bool(source.files))


class ClusterBackend:
    def __init__(self, client: Client, sources: Sequence[Source] = ()) -> None:
        """Waits for the resident sources first, since the workers may change meanwhile."""
        if not isinstance(client, Client):
            raise TypeError(f"client= takes a dask.distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise ValueError("daskmap blocks while it plans and waits, so it needs a client that is not asynchronous")
        check_running(client)
        self._client = client
        self._found: dict[Source, Located] = {}
        for source in sources:
            if holder := _client_of(source):
                check_running(holder)
                if holder.scheduler.address != client.scheduler.address:  # type: ignore[union-attr]
                    raise ValueError(f"{source} is persisted on another cluster")
            if _is_resident(source):
                tiling_of(source)

    @cached_property
    def _devices(self) -> Devices:
        return discover(self._client)

    @property
    def topology(self) -> Topology:
        return self._devices.topology

    @property
    def gpu(self) -> bool:
        return self._devices.gpu

    def locate(self, source: Source) -> Layout | None:
        if source not in self._found and _is_resident(source):
            for _ in range(50):
                try:
                    self._found[source] = locate(self._client, self._devices, tiling_of(source))
                    break
                except Interrupted:
                    time.sleep(_NEWS_SECONDS)
            else:
                raise WorkerLost(f"the scheduler no longer has the tiles of {source}")
        return self._found[source].layout if source in self._found else None

    def room(self, program: Program, afresh: bool = False) -> int:
        if afresh:
            gc.collect()
            time.sleep(_NEWS_SECONDS)
            self._devices = self._devices.updated(survey(self._client))
        return self._devices.room(bytes_held(tiles_of(self._located(program).values())))

    def _located(self, program: Program) -> dict[int, Located]:
        return {t: self._found[source] for t, source in program.sources.items() if program.tensors[t].layout}

    def run(self, work: Work, delivery: Delivery) -> Outcome:
        devices, program, located = self._devices, work.whole, self._located(work.whole)
        positions = range(len(work.graph.results))
        given = resident_tasks(work.graph, located, range(len(devices.workers)))
        own, peak = bytes_held(tiles_of(located.values())), work.schedule.peak_bytes
        bundles = not delivery.measured and can_bundle(work)
        planned = Arrangement(work, devices.workers, devices, work.graph, positions, given, own, peak, bundles)
        sources = {tensor: source for tensor, source in program.sources.items() if tensor not in located}

        def inputs() -> Inputs:
            return sources | {tensor: tiling_of(program.sources[tensor]) for tensor in located}

        if delivery.to_client or delivery.target:
            slots = {position: Slot() for position in positions}
            execution = Execution(self._client, work, devices.workers, delivery, inputs, slots)
            execution.start(planned, sources)
            tiles = execution.finish()
            arrays = self._joined(program, slots, tiles, delivery.to_gpu)
            return Outcome(arrays, execution.sent_bytes + sum(t.nbytes for t in tiles.values()), execution.measurement)

        lineage = Lineage(self._client, work, devices.workers, delivery)
        results = {position: Result(lineage, position) for position in positions}
        # Files must be read before they can change, and only this process can clear up after intermediate ones.
        waits = delivery.measured or spills(work.program) or any(map(_reads_files, sources.values()))
        execution = Execution(self._client, lineage.work, devices.workers, delivery, inputs, results)
        execution.start(replace(planned, work=lineage.work), sources)
        if waits:
            execution.finish()
        lineage.adopt(execution, is_finished=waits)
        variables = (program.tensors[tensor] for tensor in program.results)
        tensors = [
            ClusterTiles(v.shape, v.dtype, None, devices.gpu, self._client, results[p]) for p, v in enumerate(variables)
        ]
        return Outcome(tensors, execution.sent_bytes, execution.measurement)

    def _joined(self, program: Program, slots: dict[int, Slot], fetched: dict[Any, Array], gpu: bool) -> list[Array]:
        def join(variable: Variable, tiling: Tiling | None, is_shared: bool) -> Array:
            assert tiling
            tiles = [fetched[future.key] for (future,) in tiling.handles]
            array = joined(tiling.layout, tiles, whole(variable.shape), variable.dtype, gpu)
            is_view = len(tiles) == 1 and not gpu
            return array.copy(order="K") if is_view and (is_shared or not array.flags.behaved) else array

        in_process = shares_memory(self._devices.addresses[0])
        return [
            join(program.tensors[tensor], slots[position].tiling, in_process or tensor in program.results[:position])
            for position, tensor in zip(slots, program.results, strict=False)
        ]
