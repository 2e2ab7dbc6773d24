"""What a step costs apart from its exchanges: its kernel, its use of storage, and the tensors that it lays out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskmap.mapping.cost.exchange import CostTable
from daskmap.mapping.space.grids import Floats, Grids, Sharding
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.chunks import mean_length_read, most_chunks
from daskmap.program.op import Op, Role
from daskmap.program.program import TensorId
from daskmap.program.values import HOST_SLAB_BYTES, Origin, Storage
from daskmap.topology import Rates

TASKS_PER_KERNEL = 2
"""The kernel's own, and the token that lets the device's next round begin."""


@dataclass(frozen=True, slots=True)
class LaidOutTensor:
    """A tensor that a step lays out."""

    shape: Shape
    itemsize: int
    origin: Origin
    storage: Storage | None
    sharding: Sharding
    goes_to_client: bool
    is_joined: bool
    """Whether the rounds' pieces are copied into one tile on each device."""
    tensor: TensorId = field(compare=False)


@dataclass(frozen=True, slots=True)
class Stream:
    """A stored tensor that a step reads or writes round by round."""

    shape: Shape
    itemsize: int
    storage: Storage
    access: Access
    is_written: bool
    tensor: TensorId = field(compare=False)
    windows: tuple["Stream", ...] = ()
    """The step's streams that have several requests in flight, if this one is charged for their memory."""


def sharing_workspace(streams: Sequence[Stream]) -> tuple[Stream, ...]:
    """A device reads or writes one box at a time, so only the largest workspace and the largest window count."""
    largest = max(streams, key=lambda stream: stream.storage.workspace, default=None)
    windows = tuple(stream for stream in streams if stream.storage.requests > 1)
    return tuple(
        replace(s, windows=windows) if s is largest else replace(s, storage=replace(s.storage, workspace=0))
        for s in streams
    )


def _lengths(grids: Grids, loosely: bool) -> Floats:
    """Of a device's box, in one round of time."""
    lengths = grids.extents / grids.parts if loosely else grids.longest(grids.parts)
    return lengths if grids.op.time is None else np.vstack([lengths[:-1], grids.round_lengths[-1]])


def _points(grids: Grids, lengths: Floats, loosely: bool) -> Floats:
    """That the busiest device computes."""
    op = grids.op
    if op.items:
        return op.points / grids.device_count * op.items.imbalance(grids.parts[0])
    if op.time is None:
        return lengths.prod(axis=0)
    if loosely:
        return op.points / grids.device_count
    # The halo is computed too, and shrinks to nothing over a round.
    halfway = np.vstack([grids.round_lengths[:-1], (grids.round_lengths[-1] - 1) / 2])
    return op.reads[0].largest(halfway, grids.cuts) * grids.rounds[:-1].prod(axis=0) * op.extents[-1]


def flop_rate_of(op: Op, rates: Rates) -> float:
    return rates.flop_rate * (rates.half_precision_speedup if op.is_half_precision else 1)


def kernel_cost(
    grids: Grids, itemsizes: Sequence[int], layout_steps: Sequence[LaidOutTensor], rates: Rates, loosely: bool
) -> CostTable:
    op, lengths, rounds = grids.op, _lengths(grids, loosely), grids.rounds.prod(axis=0)
    summing = grids.rounds[[index.role is Role.REDUCED for index in op.indices]].prod(axis=0)
    written = [[index for index in write.axes if index is not None] for write in op.writes]

    touched = memory = np.zeros(len(grids))
    for access, itemsize in zip(op.reads, itemsizes, strict=True):
        rereads = grids.rounds[grids.spare(access.indices)].prod(axis=0)
        touched = touched + access.largest(lengths, grids.parts) * itemsize * rereads
    sizes = [*map(grids.read_size, op.reads), *map(grids.tile_size, written)]
    for size, workspace in zip(sizes, op.workspace, strict=False):
        memory = memory + workspace * size
    for write, indices, dtype in zip(op.writes, written, op.partial_dtypes, strict=True):
        itemsize = dtype.itemsize
        # Each further round of a sum writes its own result, reads the total so far, and writes that again.
        touched = touched + lengths[indices].prod(axis=0) * itemsize * (3 * summing - 2) * grids.repeats
        shared = bool(op.combine) & (grids.parts[grids.spare(indices)].prod(axis=0) > 1)
        # A partial result is a buffer unless it is itself the finished tile, or a piece of it.
        buffers = (summing > 1) * 1.0 + (shared | (itemsize > write.dtype.itemsize))
        memory = memory + buffers * grids.tile_size(indices) * itemsize
    for home in layout_steps:
        if home.origin is Origin.COMPUTED:
            # A tile made in several rounds is copied together. Dask copies one whose axes are permuted to send it.
            may_be_permuted = home.goes_to_client and len(home.shape) > 2
            is_copied = (home.is_joined & (rounds > summing * grids.repeats)) | may_be_permuted
            memory = memory + _share(home, grids) * is_copied
    compute = op.flops * _points(grids, lengths, loosely) / flop_rate_of(op, rates) + touched / rates.memory_bandwidth
    scheduler = grids.device_count * rounds * (TASKS_PER_KERNEL * bool(op.writes) * rates.task_seconds)
    return CostTable(compute + scheduler, memory, {"compute_seconds": compute, "scheduler_seconds": scheduler})


def _share(home: LaidOutTensor, grids: Grids) -> Floats:
    return _tile_lengths(home, grids).prod(axis=0) * home.itemsize


def _tile_lengths(home: LaidOutTensor, grids: Grids) -> Floats:
    counts = grids.tile_counts(home.sharding)
    lengths = np.ceil(np.array(home.shape, float)[:, None] / counts)
    for axis in range(len(home.shape)):
        if items := home.sharding.items_of(axis):
            lengths[axis] = items.longest(counts[axis])
    return lengths


def waiting_seconds(is_first: bool, rates: Rates) -> float:
    """The scheduler hands out a step's kernels only when it has heard that their inputs are done.

    That is half of an exchange's latency. The first step also pays for the client's asking where the inputs
    are, for sending the graph, and for hearing of its end.
    """
    return (1 + 3 * is_first) * rates.latency / 2


def holding_cost(home: LaidOutTensor, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    """Holding a tensor, and getting it from and to the client."""
    trips = (home.origin is Origin.CLIENT) + home.goes_to_client
    tasks = 0 if loosely else trips + (home.origin is Origin.WORKERS)
    client = trips * home.itemsize * np.array(home.shape, float)[:, None].prod(axis=0)
    transfer = client / rates.client_bandwidth
    scheduler = grids.tile_counts(home.sharding).prod(axis=0) * (tasks * rates.task_seconds)
    totals = {"client_bytes": client, "transfer_seconds": transfer, "scheduler_seconds": scheduler}
    share = _share(home, grids)
    return CostTable(transfer + scheduler, share, totals, host=share * min(trips, 1))


def loading_cost(home: LaidOutTensor, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    """Reading or making an input's tiles, once."""
    assert home.storage
    counts, shape = grids.tile_counts(home.sharding), np.array(home.shape, np.int64)[:, None]
    chunks = np.array(home.storage.chunks, np.int64)[:, None]
    tile = mean_length_read(shape, counts, 1, chunks).prod(axis=0) * home.itemsize
    # Loose bounds cannot tell how many tiles there are.
    seconds = tile * (not loosely) / loading_bandwidth(home.storage, home.itemsize, rates)
    workspace = home.storage.workspace + np.zeros(len(grids))
    if home.storage.requests > 1:
        touched = most_chunks(_tile_lengths(home, grids), shape, chunks)
        workspace = workspace + _window_bytes(home.storage, touched.prod(axis=0))
    share = _share(home, grids)
    totals = {"storage_bytes": tile * counts.prod(axis=0), _kind_of_time(home.storage): seconds}
    host = workspace + _slab_bytes(home.storage, share)
    return CostTable(seconds, workspace + home.storage.copies * share, totals, host)


def loading_bandwidth(storage: Storage, itemsize: int, rates: Rates) -> float:
    """Bytes a second. What a user's code costs is unknown, so it counts only as the copy into the device."""
    if storage.flops is not None:
        return 1 / (1 / rates.memory_bandwidth + storage.flops / itemsize / rates.flop_rate)
    return rates.storage_bandwidth if storage.is_file else rates.host_bandwidth


def _kind_of_time(storage: Storage) -> str:
    return "transfer_seconds" if storage.flops is None else "compute_seconds"


def _slab_bytes(storage: Storage, box_bytes: Floats) -> Floats:
    """On a GPU's host, for a box that a user's function makes: one slab, and its temporary."""
    return 2 * storage.copies * np.minimum(box_bytes, HOST_SLAB_BYTES)


def streaming_cost(stream: Stream, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    access, storage = stream.access, stream.storage
    indices = list(access.indices)
    passes = 1 if stream.is_written else grids.passes(access)
    boxes = grids.rounds[sorted(set(indices))].prod(axis=0) * passes
    elements = access.largest(_lengths(grids, loosely), grids.parts) * passes
    if access.has_halo and not loosely:
        elements = grids.read_size(access) * boxes
    if not loosely:
        for span, axes in zip(access.spans, access.axes, strict=True):
            first = axes.start
            elements = elements * span.read_amplification(storage.chunks[first], stream.shape[first], grids.round_cuts)
    size = elements * stream.itemsize
    # A user's code may be slow, so running it again counts as much as reading a file again.
    bandwidth = rates.storage_bandwidth if storage.flops is None else loading_bandwidth(storage, stream.itemsize, rates)
    seconds, scheduler = size / bandwidth, grids.device_count * boxes * rates.task_seconds
    is_joined = not access.is_contiguous
    box_bytes, workspace = grids.read_size(access) * stream.itemsize, storage.workspace + np.zeros(len(grids))
    if stream.windows:
        sizes = [_window_bytes(each.storage, _chunks_in_box(each, grids)) for each in stream.windows]
        workspace = workspace + np.max(sizes, axis=0)
    memory = workspace + box_bytes * (1 + storage.copies + is_joined)
    totals = {
        "storage_bytes": size * grids.device_count,
        _kind_of_time(storage): seconds,
        "scheduler_seconds": scheduler,
    }
    return CostTable(seconds + scheduler, memory, totals, host=workspace + _slab_bytes(storage, box_bytes))


def _window_bytes(storage: Storage, chunks_in_box: Floats) -> Floats:
    """Return the memory of a box's requests in flight beyond the first, which the workspace covers."""
    return (np.clip(chunks_in_box, 1, storage.requests) - 1) * storage.workspace


def _chunks_in_box(stream: Stream, grids: Grids) -> Floats:
    """Return the most chunks that one round's box can touch."""
    count = np.ones(len(grids))
    for span, axes in zip(stream.access.spans, stream.access.axes, strict=True):
        own = slice(axes.start, axes.stop)
        count = count * span.chunks_touched(stream.storage.chunks[own], stream.shape[own], grids.round_cuts)
    return count
