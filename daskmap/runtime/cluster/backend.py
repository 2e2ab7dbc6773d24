"""A Dask cluster as a place to run."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from distributed import Client, futures_of

from daskmap.compiler.executable import Arguments, CompiledPlan, Executable
from daskmap.errors import DaskmapError, WorkerLost
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.files import FileSource
from daskmap.io.remote.uploads import GRACE_SECONDS, stop_uploads
from daskmap.io.tiles import Persisted, join_tiles
from daskmap.program.box import whole
from daskmap.program.layout import Layout
from daskmap.program.op import Array
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Source
from daskmap.runtime.backend import RunOptions, RunResult
from daskmap.runtime.cluster.discovery import discover
from daskmap.runtime.cluster.execution import Execution, Inputs, ResultSlot
from daskmap.runtime.cluster.lineage import ClusterTiles, Lineage, PersistedResult
from daskmap.runtime.cluster.recovery import Attempt
from daskmap.runtime.cluster.residents import (
    LocatedTensor,
    as_planned,
    bytes_held,
    chunk_futures,
    locate,
    resident_tasks,
    tiles_of,
    tiling_of,
)
from daskmap.runtime.cluster.rpc import check_running, get_status, run_in_loop
from daskmap.runtime.cluster.submission import shares_memory
from daskmap.runtime.cluster.waiting import Interrupted
from daskmap.runtime.cluster.workers.device_task import is_within_a_run
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.topology import Topology

_SYNC_SECONDS = 0.1
"""The time in which the scheduler and a client hear of what the other has done."""
_MAX_LOOKUPS = 50


class ClusterBackend:
    """A client's cluster as a `Backend`."""

    def __init__(self, client: Client, sources: Sequence[Source] = (), reuses_snapshot: bool = False) -> None:
        """Wait for the resident sources first, since the workers may change meanwhile."""
        if not isinstance(client, Client):
            raise TypeError(f"client= takes a dask.distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise ValueError("daskmap blocks while it plans and waits, so it needs a client that is not asynchronous")
        if is_within_a_run():
            raise DaskmapError(
                "a function that daskmap runs on a worker cannot start a run on the cluster, which would wait for it. "
                "Compute its inputs beforehand."
            )
        check_running(client)
        self._client = client
        self._reuses_snapshot = reuses_snapshot
        self._located: dict[Source, LocatedTensor] = {}
        for source in sources:
            if holder := client_of(source):
                check_running(holder)
                if holder.scheduler.address != client.scheduler.address:  # type: ignore[union-attr]
                    raise ValueError(f"{source} is persisted on another cluster")
            if _is_resident(source):
                tiling_of(source)

    @cached_property
    def _devices(self) -> Devices:
        return discover(self._client, self._reuses_snapshot)

    @property
    def topology(self) -> Topology:
        return self._devices.topology

    @property
    def gpu(self) -> bool:
        return self._devices.gpu

    def locate(self, sources: Sequence[Source]) -> dict[Source, Layout]:
        by_identity: dict[Any, LocatedTensor] = {}
        for source in filter(_is_resident, sources):
            if source.identity not in by_identity:
                by_identity[source.identity] = self._locate(source)
            self._located[source] = by_identity[source.identity]
        return {source: located.layout for source, located in self._located.items()}

    def free_memory(self, executable: Executable, arguments: Arguments, refresh: bool = False) -> int:
        if refresh:
            gc.collect()
            time.sleep(_SYNC_SECONDS)
            self._devices = self._devices.with_status(get_status(self._client))
        residents = self._residents(executable.plan, arguments)
        return self._devices.free_memory(bytes_held(tiles_of(residents.values())))

    def run(self, executable: Executable, arguments: Arguments, options: RunOptions) -> RunResult:
        """Submit the plan's graph to the workers, and wait for it unless its results can just stay there."""
        plan = executable.plan
        residents = self._residents(plan, arguments)
        others = {tensor: source for tensor, source in arguments.inputs.items() if tensor not in residents}
        attempt = self._first_attempt(plan, residents, options)
        rank_to_worker = attempt.rank_to_worker

        def find_inputs() -> Inputs:
            return others | {tensor: tiling_of(arguments.inputs[tensor]) for tensor in residents}

        if plan.request.to_client or options.make_targets:
            slots = {position: ResultSlot() for position in attempt.wanted}
            execution = Execution(self._client, executable, arguments, options, rank_to_worker, slots)
            execution.start(find_inputs, attempt, others)
            tiles = execution.finish(find_inputs)
            arrays = self._join(plan.program, slots, tiles, options.to_gpu)
            fetched_bytes = sum(tile.nbytes for tile in tiles.values())
            return RunResult(arrays, execution.sent_bytes + fetched_bytes, execution.measurement)

        # The results stay on the workers, so they remember how to be made again.
        lineage = Lineage(self._client, executable, arguments, options, rank_to_worker)
        results = {position: PersistedResult(lineage, position) for position in attempt.wanted}
        execution = Execution(self._client, executable, lineage.arguments, options, rank_to_worker, results)
        execution.start(find_inputs, attempt, others)
        # Only this process can clear up after intermediate files.
        waits = options.measured or plan.uses_scratch or any(map(_must_outlast_run, others.values()))
        if waits:
            execution.finish(find_inputs)
        lineage.adopt(execution, is_finished=waits)
        persisted = []
        for position, tensor in enumerate(plan.program.results):
            shape = plan.program.tensors[tensor].shape
            dtype = plan.program.tensors[tensor].dtype
            persisted.append(ClusterTiles(shape, dtype, None, self.gpu, self._client, results[position]))
        return RunResult(persisted, execution.sent_bytes, execution.measurement)

    def set_recovery(self, tiles: Persisted, executable: Executable, arguments: Arguments, options: RunOptions) -> None:
        if isinstance(tiles, ClusterTiles):
            lineage = Lineage(tiles.client, executable, arguments, options, rank_to_worker=())
            tiles.result.attach_to(lineage, position=0)

    def _locate(self, source: Source) -> LocatedTensor:
        if self._reuses_snapshot and isinstance(source, ClusterTiles):
            tiling = tiling_of(source)
            if tuple(worker.id for worker in source.result.lineage.rank_to_worker) == self._devices.ids:
                return as_planned(tiling, source.dtype.itemsize)
        for _ in range(_MAX_LOOKUPS):
            try:
                return locate(self._client, self._devices, tiling_of(source))
            except Interrupted:
                time.sleep(_SYNC_SECONDS)
        raise WorkerLost(f"the scheduler no longer has the tiles of {source}")

    def _residents(self, plan: CompiledPlan, arguments: Arguments) -> dict[TensorId, LocatedTensor]:
        """Return where the inputs are that the plan takes to be resident."""
        inputs = arguments.inputs.items()
        return {tensor: self._located[source] for tensor, source in inputs if plan.program.tensors[tensor].layout}

    def _first_attempt(
        self, plan: CompiledPlan, residents: Mapping[TensorId, LocatedTensor], options: RunOptions
    ) -> Attempt:
        return Attempt(
            plan=plan,
            rank_to_worker=self._devices.workers,
            devices=self._devices,
            graph=plan.graph,
            wanted=range(len(plan.graph.results)),
            given=resident_tasks(plan.graph, residents, range(len(self._devices.workers))),
            run_bytes=bytes_held(tiles_of(residents.values())),
            peak_bytes=plan.schedule.peak_bytes,
        )

    def _join(
        self, program: Program, slots: dict[int, ResultSlot], fetched: dict[Any, Array], gpu: bool
    ) -> list[Array]:
        """Join each result from its fetched tiles, into an array that shares its memory with no other."""
        is_in_process = shares_memory(self._devices.addresses[0])
        arrays = []
        for position, slot in slots.items():
            assert slot.tiling
            tensor = program.results[position]
            variable = program.tensors[tensor]
            tiles = [fetched[future.key] for (future,) in slot.tiling.handles]
            array = join_tiles(slot.tiling.layout, tiles, whole(variable.shape), variable.dtype, gpu)
            is_view = len(tiles) == 1 and not gpu
            is_shared = is_in_process or tensor in program.results[:position]
            if is_view and (is_shared or not array.flags.behaved):
                array = array.copy(order="K")
            arrays.append(array)
        return arrays


def likely_client(sources: Sequence[Source]) -> Client | None:
    """Return the client that holds these sources' tiles; or else the current one, if it is open."""
    if holder := next(filter(None, map(client_of, sources)), None):
        return holder
    try:
        current = Client.current()
    except ValueError:
        return None
    return None if current.status == "closed" else current


def stop_uploads_on_workers(client: Client, draft_id: str) -> None:
    """Stop a draft's uploads on every worker, and wait a limited time for those in flight."""

    async def ask_workers() -> None:
        async with asyncio.timeout(2 * GRACE_SECONDS):
            await client.run(stop_uploads, draft_id, on_error="ignore")

    # The run's own error already says what has become of a cluster that does not answer.
    with contextlib.suppress(OSError, DaskmapError):
        run_in_loop(client, ask_workers)


def client_of(source: Source) -> Client | None:
    """Return the client that holds the source's tiles or chunks, if any does."""
    if isinstance(source, ClusterTiles):
        return source.client
    futures = futures_of(source.array) if isinstance(source, DaskSource) else None
    return futures[0].client if futures else None


def _is_resident(source: Source) -> bool:
    if isinstance(source, DaskSource):
        return bool(chunk_futures(source))
    return isinstance(source, ClusterTiles)


def _must_outlast_run(source: Source) -> bool:
    """Return whether the call waits for the run: files could change, and a dask.array's shared work must be freed."""
    if isinstance(source, DaskSource):
        return bool(source.files or source.outside)
    return isinstance(source, FileSource)
