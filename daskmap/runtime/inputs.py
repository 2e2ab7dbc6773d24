"""Gets a run's inputs to the workers: the client's arrays, and what the workers make or read themselves."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import DataNode
from distributed import Client, Future, futures_of

from daskmap.io.sources import DaskSource, chunk_layout
from daskmap.io.tiles import joined
from daskmap.kernels.arrays import moved
from daskmap.lowering.graph import Load, TaskGraph, TaskId, Upload
from daskmap.program.box import Layout, Shape, whole
from daskmap.program.op import Array, DType
from daskmap.program.program import Program
from daskmap.runtime import actions
from daskmap.runtime.watch import watched

_INLINE_BYTES = 1 << 19
"""Up to this much of the client's data rides in the graph, which saves a round trip to each worker."""


def shares_memory(address: str) -> bool:
    """Whether the worker is a thread of this process, so that arrays reach it uncopied."""
    return address.startswith("inproc://")


def chunk_futures(array: Any) -> list[Future[Any]] | None:
    """Of a dask.array's non-empty chunks, in row-major order; None unless all of them are on a cluster."""
    futures = {future.key: future for future in futures_of(array)}
    keys = [
        (array.name, *place)
        for place in np.ndindex(*array.numblocks)
        if all(sizes[i] for sizes, i in zip(array.chunks, place, strict=True))
    ]
    return [futures[key] for key in keys] if all(key in futures for key in keys) else None


def upload(
    client: Client, addresses: Sequence[str], program: Program, graph: TaskGraph
) -> tuple[dict[TaskId, Any], int]:
    """Read the client's tiles now. Gives a future or a literal for each, and their bytes."""
    arrays = {
        number: moved(program.sources[task.work.tensor].read(task.work.box), gpu=False)
        for number, task in enumerate(graph.tasks)
        if isinstance(task.work, Upload)
    }
    if (size := sum(array.nbytes for array in arrays.values())) <= _INLINE_BYTES:
        # Dask pickles the graph at once, but reads the arrays' memory only when it sends it.
        return {number: DataNode(None, array.copy(order="K")) for number, array in arrays.items()}, size
    by_address: dict[str, list[TaskId]] = {}
    for number in arrays:
        by_address.setdefault(addresses[graph.tasks[number].device], []).append(number)
    futures: dict[TaskId, Any] = {}
    for address, numbers in by_address.items():
        tiles = [arrays[n].copy() if shares_memory(address) else arrays[n] for n in numbers]
        # With hashed keys, a value sent again just after its release is lost.
        scatter = partial(client.scatter, tiles, workers=[address], hash=False)
        futures.update(zip(numbers, watched(client, [address], scatter), strict=True))
    return futures, size


def loads(client: Client, program: Program, graph: TaskGraph) -> dict[TaskId, tuple[actions.Action, list[Any]]]:
    """For each Load, its action and arguments."""
    calls: dict[TaskId, tuple[actions.Action, list[Any]]] = {}
    lazy = {}
    for number, task in enumerate(graph.tasks):
        if isinstance(task.work, Load):
            source = program.sources[task.work.tensor]
            if isinstance(source, DaskSource):
                lazy[number] = source.part(task.work.box)
            else:
                calls[number] = partial(actions.read, source, task.work.box), []
    # These tasks are the user's own graph, which Dask places as it would without daskmap.
    for number, part in zip(lazy, client.persist(list(lazy.values())) if lazy else (), strict=True):
        join = partial(_join_chunks, chunk_layout(part), part.shape, np.dtype(part.dtype.type))
        calls[number] = join, chunk_futures(part) or []
    return calls


def _join_chunks(layout: Layout, shape: Shape, dtype: DType, chunks: Sequence[Array], gpu: bool) -> Array:
    return joined(layout, [moved(chunk, gpu) for chunk in chunks], whole(shape), dtype, gpu)
