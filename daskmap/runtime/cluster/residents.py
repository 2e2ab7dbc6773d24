"""Finds where a resident tensor's tiles are now. Dask may have moved some since they were made."""

import itertools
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
from daskmap.program.box import volume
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
    """Where a resident tensor is now: its layout, and the copies of each tile by their device."""

    layout: Layout
    tiles: tuple[dict[Device, HeldResult], ...]


def chunk_futures(source: DaskSource) -> list[Future[Any]] | None:
    """Return the future of each chunk of a dask.array, or None unless all of them are on a cluster."""
    futures: dict[Any, Future[Any]] = {future.key: future for future in futures_of(source.array)}
    if futures and all(key in futures for key in source.keys):
        return [futures[key] for key in source.keys]
    return None


def tiling_of(source: Source) -> TileHandles:
    """Wait until a resident source's tiles are there, and return their handles."""
    if isinstance(source, Persisted):
        return source.wait_for_tiles()
    assert isinstance(source, DaskSource)
    futures = chunk_futures(source) or []
    if any(future.status != "finished" for future in futures):
        client = futures[0].client
        monitor = HealthMonitor(client, workers={})
        try:  # Dask itself recomputes those that it can.
            wait_with_checks(client, partial(wait_for_futures, futures), monitor.check_workers)
        except Interrupted:
            raise WorkerLost(f"chunks of {source}, a dask.array, were cancelled, or lost with a worker") from None
    return TileHandles(source.layout, tuple((future,) for future in futures))


def find_results(
    client: Client, devices: Devices, wanted: Sequence[tuple[Future[Any], Device]]
) -> list[HeldResult | None]:
    """Return where each future's value is, or None if it is lost. Among copies, the device given with it goes first."""
    if not wanted:
        return []
    places = call_plugin(client, "who_has", keys=[future.key for future, _ in wanted])
    found: list[HeldResult | None] = []
    for (future, expected), (addresses, nbytes) in zip(wanted, places, strict=True):
        # A tile on a worker that is not one of the devices is fetched by the first.
        holders = [devices.by_address.get(address, 0) for address in addresses]
        if holders:
            device = expected if expected in holders else min(holders)
            found.append(HeldResult(future, device, nbytes))
        else:
            found.append(None)
    return found


def locate(client: Client, devices: Devices, tiling: TileHandles) -> LocatedTensor:
    """Ask the scheduler which devices hold each tile. Raises `Interrupted` if a tile has just been lost."""
    expected: list[tuple[Future[Any], Device]] = []
    for futures, holders in zip(tiling.handles, tiling.layout.holders, strict=True):
        expected += zip(futures, holders, strict=True)
    found = iter(find_results(client, devices, expected))
    tiles = []
    for futures in tiling.handles:
        copies = {held.device: held for held in itertools.islice(found, len(futures)) if held}
        if not copies:
            raise Interrupted
        tiles.append(copies)
    layout = replace(tiling.layout, holders=tuple(map(tuple, tiles)))
    return LocatedTensor(layout, tuple(tiles))


def as_planned(tiling: TileHandles, itemsize: int) -> LocatedTensor:
    """Take each tile to be where its run left it, without asking. Dask fetches one that it has moved since."""
    tiles = []
    for box, holders, futures in zip(tiling.layout.tiles(), tiling.layout.holders, tiling.handles, strict=True):
        copies = zip(holders, futures, strict=True)
        tiles.append({device: HeldResult(future, device, volume(box) * itemsize) for device, future in copies})
    return LocatedTensor(tiling.layout, tuple(tiles))


def resident_tasks(
    graph: TaskGraph, located: Mapping[TensorId, LocatedTensor], rank_to_device: Sequence[Device]
) -> dict[TaskId, HeldResult]:
    """Return the tile that each `Resident` task stands for: the copy on the device at its rank, or else any other."""
    tasks = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(task.work, Resident):
            copies = located[task.work.tensor].tiles[task.work.tile]
            tasks[number] = copies.get(rank_to_device[task.device]) or next(iter(copies.values()))
    return tasks


def tiles_of(located: Iterable[LocatedTensor]) -> list[HeldResult]:
    """Return every copy of every tile of these tensors."""
    return [held for each in located for copies in each.tiles for held in copies.values()]


def bytes_held(results: Iterable[HeldResult]) -> Counter[Device]:
    """Return the bytes that these results take on each device. A key that appears twice counts once."""
    totals = Counter[Device]()
    for held in {held.future.key: held for held in results}.values():
        totals[held.device] += held.nbytes
    return totals
