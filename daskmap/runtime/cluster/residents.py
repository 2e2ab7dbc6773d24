"""Finds where a resident tensor's tiles are now. Dask may have moved some since they were made."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, Future, futures_of

from daskmap.errors import WorkerLost
from daskmap.io.dask_arrays import DaskSource
from daskmap.io.tiles import Persisted, TileHandles
from daskmap.lowering.graph import Resident, TaskGraph, TaskId
from daskmap.program.layout import Layout
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.cluster.rpc import call_plugin
from daskmap.runtime.cluster.waiting import HealthMonitor, Interrupted, wait_for_futures, wait_with_checks
from daskmap.runtime.cluster.workers.devices import Devices
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class HeldResult:
    """The result of a task, on a device."""

    future: Future[Any]
    device: Device
    nbytes: int


@dataclass(frozen=True, slots=True)
class LocatedTensor:
    layout: Layout
    tiles: tuple[dict[Device, HeldResult], ...]


def chunk_futures(source: DaskSource) -> list[Future[Any]] | None:
    """None unless all of its chunks are on a cluster."""
    futures: dict[Any, Future[Any]] = {future.key: future for future in futures_of(source.array)}
    return [futures[key] for key in source.keys] if futures and all(key in futures for key in source.keys) else None


def tiling_of(source: Source) -> TileHandles:
    """Of a resident source, once its tiles are there."""
    if isinstance(source, Persisted):
        return source.tiling()
    assert isinstance(source, DaskSource)
    futures = chunk_futures(source) or []
    if any(future.status != "finished" for future in futures):
        client = futures[0].client
        try:  # Dask itself recomputes those that it can.
            wait_with_checks(client, partial(wait_for_futures, futures), HealthMonitor(client, {}).check_workers)
        except Interrupted:
            raise WorkerLost(f"chunks of {source}, a dask.array, were cancelled, or lost with a worker") from None
    return TileHandles(source.layout, tuple((future,) for future in futures))


def find(client: Client, devices: Devices, wanted: Sequence[tuple[Future[Any], Device]]) -> list[HeldResult | None]:
    """Where each future's value is: on the device given with it, if it is among its holders."""
    places = call_plugin(client, "who_has", keys=[future.key for future, _ in wanted]) if wanted else []
    found: list[HeldResult | None] = []
    for (future, expected), (addresses, nbytes) in zip(wanted, places, strict=True):
        # A tile on a worker that is not one of the devices is fetched by the first.
        holders = sorted(devices.at.get(address, 0) for address in addresses)
        found.append(HeldResult(future, expected if expected in holders else holders[0], nbytes) if holders else None)
    return found


def locate(client: Client, devices: Devices, tiling: TileHandles) -> LocatedTensor:
    """Raises `Interrupted` if a tile has just been lost."""
    copies = zip(tiling.handles, tiling.layout.holders, strict=True)
    found = iter(find(client, devices, [pair for each in copies for pair in zip(*each, strict=True)]))
    tiles = tuple({held.device: held for _ in each if (held := next(found))} for each in tiling.handles)
    if not all(tiles):
        raise Interrupted
    return LocatedTensor(replace(tiling.layout, holders=tuple(map(tuple, tiles))), tiles)


def resident_tasks(
    graph: TaskGraph, located: Mapping[TensorId, LocatedTensor], seats: Sequence[Device]
) -> dict[TaskId, HeldResult]:
    """`seats` says which device does the work of each of the graph's."""
    tasks = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(task.work, Resident):
            copies = located[task.work.tensor].tiles[task.work.tile]
            tasks[number] = copies.get(seats[task.device]) or next(iter(copies.values()))
    return tasks


def tiles_of(located: Iterable[LocatedTensor]) -> list[HeldResult]:
    return [held for each in located for copies in each.tiles for held in copies.values()]


def bytes_held(results: Iterable[HeldResult]) -> Counter[Device]:
    totals = Counter[Device]()
    for held in {held.future.key: held for held in results}.values():
        totals[held.device] += held.nbytes
    return totals
