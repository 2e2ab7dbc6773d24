"""Runs task graphs on a Dask cluster, and keeps track of the tiles that they leave there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, Future, futures_of

from daskmap.errors import DaskmapError, WorkerLost
from daskmap.io.sources import DaskSource, chunk_layout
from daskmap.io.tiles import Persisted, joined
from daskmap.lowering.graph import Resident, TaskGraph, TaskId
from daskmap.program.box import Layout, whole
from daskmap.program.op import Array
from daskmap.program.program import Program
from daskmap.program.values import Source
from daskmap.runtime.backend import Delivery, Outcome
from daskmap.runtime.discovery import discover
from daskmap.runtime.inputs import chunk_futures, shares_memory
from daskmap.runtime.ledger import measure
from daskmap.runtime.meter import Meter, read_ledger
from daskmap.runtime.submission import Submission
from daskmap.runtime.watch import wait_for, watched
from daskmap.topology import Device


@dataclass(frozen=True, eq=False, repr=False)
class ClusterTiles(Persisted):
    client: Client
    addresses: frozenset[str]
    """Of the workers that the tiles' making depends on."""
    loose_ends: tuple[Future[Any], ...]

    def wait(self) -> None:
        if self.client.status != "running":
            raise DaskmapError(f"{self.name or 'a tensor'} was persisted by a client that is now {self.client.status}")
        try:
            wait_for(self.client, self.addresses, [future for copies in self.handles for future in copies])
        except WorkerLost as error:
            tensor = f"{self.name or 'a persisted tensor'}, shape {self.shape}"
            raise WorkerLost(f"tiles of {tensor}, are lost, so it must be persisted again: {error}") from None


def likely_client(sources: Sequence[Source]) -> Client | None:
    for source in sources:
        if isinstance(source, ClusterTiles):
            return source.client
        if isinstance(source, DaskSource) and (futures := futures_of(source.array)):
            return futures[0].client
    try:
        current = Client.current()
    except ValueError:
        return None
    return None if current.status == "closed" else current


def _scheduler_of(client: Client) -> str | None:
    return getattr(client.scheduler, "address", None)


class ClusterBackend:
    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"client= takes a dask.distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise ValueError("daskmap blocks while it plans and waits, so it needs a client that is not asynchronous")
        if client.status != "running":
            raise DaskmapError(f"the client is {client.status}, so nothing can run on it, and its tiles are gone")
        self._client, self._devices = client, discover(client)
        self.topology = self._devices.topology
        self._found: dict[Source, tuple[Layout, list[dict[Device, Future[Any]]]]] = {}

    def locate(self, source: Source) -> Layout | None:
        """Waits for the tiles, then asks where they are: Dask may have moved some since they were made."""
        if source in self._found:
            return self._found[source][0]
        handles: Sequence[Sequence[Future[Any]]]
        if isinstance(source, ClusterTiles):
            layout, handles = source.layout, source.handles
        elif isinstance(source, DaskSource) and (chunks := chunk_futures(source.array)):
            layout, handles = chunk_layout(source.array), [[future] for future in chunks]
        else:
            return None
        futures = [future for copies in handles for future in copies]
        if futures and _scheduler_of(futures[0].client) != _scheduler_of(self._client):
            raise ValueError(f"{source.name or 'a tensor'}, shape {source.shape}, is persisted on another cluster")
        if isinstance(source, ClusterTiles):
            source.wait()
        else:
            wait_for(futures[0].client, (), futures)

        devices = {address: device for device, address in enumerate(self._devices.addresses)}
        where = self._client.who_has(futures) if futures else {}
        tiles: list[dict[Device, Future[Any]]] = []
        for copies, before in zip(handles, layout.holders, strict=True):
            tiles.append({})
            for future, planned in zip(copies, before, strict=True):
                if not where[future.key]:
                    raise WorkerLost(f"a tile of {source.name or 'a persisted tensor'}, shape {source.shape}, is lost")
                # A tile on a worker that is not one of the devices is fetched by the first.
                holders = sorted(devices.get(address, 0) for address in where[future.key])
                tiles[-1][planned if planned in holders else holders[0]] = future
        self._found[source] = replace(layout, holders=tuple(map(tuple, tiles))), tiles
        return self._found[source][0]

    def run(self, program: Program, graph: TaskGraph, delivery: Delivery) -> Outcome:
        resident = {
            number: self._found[program.sources[task.work.tensor]][1][task.work.tile][task.device]
            for number, task in enumerate(graph.tasks)
            if isinstance(task.work, Resident)
        }
        submission = Submission(self._client, self._devices, program, graph, resident)
        if not delivery.measured:
            return self._run(program, graph, delivery, submission)
        meter = Meter(submission.run, submission.given_keys)
        self._client.register_plugin(meter)
        try:
            outcome = self._run(program, graph, delivery, submission)
            ledgers = self._client.run(read_ledger, meter.name, workers=list(submission.addresses))
        finally:
            if self._client.status == "running":
                self._client.unregister_worker_plugin(meter.name)
        by_device = {self._devices.addresses.index(address): ledger for address, ledger in ledgers.items()}
        return replace(outcome, measurement=measure(by_device, graph, self.topology))

    def _run(self, program: Program, graph: TaskGraph, delivery: Delivery, submission: Submission) -> Outcome:
        client, addresses = self._client, submission.addresses
        copies = slice(1 if delivery.to_client else None)
        wanted = dict.fromkeys(task for tiles in graph.results for each in tiles.tasks for task in each[copies])
        futures = submission.submit(wanted, graph.loose_ends, to_host=delivery.to_client)
        loose_ends = tuple(futures[task] for task in graph.loose_ends)
        try:
            if delivery.measured:
                wait_for(client, addresses, list(futures.values()))
            if delivery.to_client:
                tiles = watched(client, addresses, partial(client.gather, [futures[task] for task in wanted]))
                arrays = self._joined(program, graph, dict(zip(wanted, tiles, strict=True)), delivery.to_gpu)
                return Outcome(arrays, submission.sent_bytes + sum(tile.nbytes for tile in tiles), None)
        except BaseException:
            # A traceback would keep the futures, and so their tiles, alive.
            for number, future in futures.items():
                if not isinstance(graph.tasks[number].work, Resident):
                    future.release()
            raise
        results: list[Persisted] = []
        for tensor, tiles in zip(program.results, graph.results, strict=True):
            variable = program.tensors[tensor]
            handles = tuple(tuple(futures[task] for task in each) for each in tiles.tasks)
            tiled = variable.shape, variable.dtype, None, tiles.layout, handles, self._devices.gpu
            results.append(ClusterTiles(*tiled, client, addresses, loose_ends))
        return Outcome(results, submission.sent_bytes, None)

    def _joined(self, program: Program, graph: TaskGraph, fetched: dict[TaskId, Array], gpu: bool) -> list[Array]:
        arrays = []
        for position, (tensor, tiles) in enumerate(zip(program.results, graph.results, strict=True)):
            variable = program.tensors[tensor]
            array = joined(
                tiles.layout, [fetched[each[0]] for each in tiles.tasks], whole(variable.shape), variable.dtype, gpu
            )
            shared = tensor in program.results[:position] or shares_memory(self._devices.addresses[0])
            is_view = len(tiles.tasks) == 1 and not gpu
            arrays.append(array.copy() if is_view and (shared or not array.flags.writeable) else array)
        return arrays
