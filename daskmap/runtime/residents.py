"""Finds where a resident tensor's tiles are now. Dask may have moved some since they were made."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client, Future, futures_of

from daskmap.errors import WorkerLost
from daskmap.io.lazy import DaskSource
from daskmap.io.tiles import Persisted, Tiling
from daskmap.lowering.graph import Resident, TaskGraph, TaskId
from daskmap.program.layout import Layout
from daskmap.program.program import TensorId
from daskmap.program.values import Source
from daskmap.runtime.contact import ask
from daskmap.runtime.devices import Devices
from daskmap.runtime.waiting import Interrupted, Vigil, settled, watched
from daskmap.topology import Device


@dataclass(frozen=True, slots=True)
class Held:
    """The result of a task, on a device."""

    future: Future[Any]
    device: Device
    nbytes: int


@dataclass(frozen=True, slots=True)
class Located:
    layout: Layout
    tiles: tuple[dict[Device, Held], ...]


def chunk_futures(source: DaskSource) -> list[Future[Any]] | None:
    """None unless all of its chunks are on a cluster."""
    futures: dict[Any, Future[Any]] = {future.key: future for future in futures_of(source.array)}
    return [futures[key] for key in source.keys] if futures and all(key in futures for key in source.keys) else None


def tiling_of(source: Source) -> Tiling:
    """Of a resident source, once its tiles are there."""
    if isinstance(source, Persisted):
        return source.tiling()
    assert isinstance(source, DaskSource)
    futures = chunk_futures(source) or []
    if any(future.status != "finished" for future in futures):
        client = futures[0].client
        try:  # Dask itself recomputes those that it can.
            watched(client, partial(settled, futures), Vigil(client, {}).workers_are_well)
        except Interrupted:
            raise WorkerLost(f"chunks of {source}, a dask.array, were cancelled, or lost with a worker") from None
    return Tiling(source.layout, tuple((future,) for future in futures))


def find(client: Client, devices: Devices, wanted: Sequence[tuple[Future[Any], Device]]) -> list[Held | None]:
    """Where each future's value is: on the device given with it, if it is among its holders."""
    places = ask(client, "whereabouts", keys=[future.key for future, _ in wanted]) if wanted else []
    found: list[Held | None] = []
    for (future, expected), (addresses, nbytes) in zip(wanted, places, strict=True):
        # A tile on a worker that is not one of the devices is fetched by the first.
        holders = sorted(devices.at.get(address, 0) for address in addresses)
        found.append(Held(future, expected if expected in holders else holders[0], nbytes) if holders else None)
    return found


def locate(client: Client, devices: Devices, tiling: Tiling) -> Located:
    """Raises `Interrupted` if a tile has just been lost."""
    copies = zip(tiling.handles, tiling.layout.holders, strict=True)
    found = iter(find(client, devices, [pair for each in copies for pair in zip(*each, strict=True)]))
    tiles = tuple({held.device: held for _ in each if (held := next(found))} for each in tiling.handles)
    if not all(tiles):
        raise Interrupted
    return Located(replace(tiling.layout, holders=tuple(map(tuple, tiles))), tiles)


def resident_tasks(
    graph: TaskGraph, located: Mapping[TensorId, Located], seats: Sequence[Device]
) -> dict[TaskId, Held]:
    """`seats` says which device does the work of each of the graph's."""
    tasks = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(task.work, Resident):
            copies = located[task.work.tensor].tiles[task.work.tile]
            tasks[number] = copies.get(seats[task.device]) or next(iter(copies.values()))
    return tasks


def tiles_of(located: Iterable[Located]) -> list[Held]:
    return [held for each in located for copies in each.tiles for held in copies.values()]


def bytes_held(results: Iterable[Held]) -> Counter[Device]:
    totals = Counter[Device]()
    for held in {held.future.key: held for held in results}.values():
        totals[held.device] += held.nbytes
    return totals
