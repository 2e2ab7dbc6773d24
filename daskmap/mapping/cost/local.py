"""What a step costs apart from its exchanges: its kernel, its use of storage, and the tensors that it lays out.

With `loosely`, a function returns a lower bound on the seconds that holds too for mappings that trade factors among
indices of one role. Its memory may then be left at 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from daskmap.mapping.cost.chains import PASSES_PER_FIRST_TOUCH, chain_cost, chain_cost_of_box
from daskmap.mapping.cost.tables import Background, CostTable
from daskmap.mapping.space.grids import Floats, Grids, Sharding
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.chunks import mean_length_read, most_chunks
from daskmap.program.items import Ints
from daskmap.program.op import Op, Role, Write
from daskmap.program.program import TensorId
from daskmap.program.values import HOST_SLAB_BYTES, Origin, Storage
from daskmap.topology import Rates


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


def share_workspace(streams: Sequence[Stream]) -> tuple[Stream, ...]:
    """Charge one stream for the largest workspace and the largest window of requests, and the others for none.

    A device reads or writes one box at a time, so its streams never need theirs at once.
    """
    largest = max(streams, key=lambda stream: stream.storage.workspace, default=None)
    windows = tuple(stream for stream in streams if stream.storage.requests > 1)

    def charge(stream: Stream) -> Stream:
        if stream is largest:
            return replace(stream, windows=windows)
        return replace(stream, storage=replace(stream.storage, workspace=0))

    return tuple(map(charge, streams))


def flop_rate_of(op: Op, rates: Rates) -> float:
    """Return the flops a second at which one device runs the Op."""
    flop_rate = rates.flop_rate * (rates.half_precision_speedup if op.is_half_precision else 1)
    return flop_rate / (1 + op.bytes_per_flop * flop_rate / rates.memory_bandwidth)


def serial_seconds(op: Op, rates: Rates) -> float:
    """Return the time of all the Op's arithmetic on one device. A chain's is that of all its blocks."""
    if not op.slicing:
        return op.total_flops / flop_rate_of(op, rates)
    return chain_cost_of_box(op.slicing, op.extents, op.extents, rates).seconds.item()


def kernel_cost(
    grids: Grids, itemsizes: Sequence[int], laid_out: Sequence[LaidOutTensor], rates: Rates, loosely: bool
) -> CostTable:
    """Return the cost of running the kernels. `itemsizes` has an entry for each read."""
    op = grids.op
    lengths = _box_lengths(grids, loosely)
    rounds = grids.rounds.prod(axis=0)
    sum_rounds = grids.rounds[[index.role is Role.REDUCED for index in op.indices]].prod(axis=0)

    overhead_seconds = rounds * (rates.task_seconds if op.writes else 0.0)
    buffer_bytes = np.zeros(len(grids)) if loosely else _kernel_buffer_bytes(grids, laid_out, rounds, sum_rounds)
    touched_bytes = _merged_bytes(grids, lengths, sum_rounds)
    if op.has_costly_calls:
        touched_bytes = touched_bytes + PASSES_PER_FIRST_TOUCH * _result_bytes(grids, lengths)
    if op.slicing and not loosely:
        chain = chain_cost(op.slicing, op.extents, lengths, grids.round_lengths, grids.rounds, rates)
        kernel_seconds = chain.compute_seconds
        overhead_seconds = overhead_seconds + chain.overhead_seconds
        buffer_bytes = buffer_bytes + chain.workspace_bytes
    else:
        kernel_seconds = op.flops * _busiest_points(grids, lengths, loosely) / flop_rate_of(op, rates)
        if not op.slicing:
            touched_bytes = touched_bytes + _touched_bytes(grids, lengths, itemsizes)

    is_made_in_pieces = rounds > sum_rounds * grids.time_rounds
    if not loosely and is_made_in_pieces.any():
        joined = (tensor for tensor in laid_out if tensor.origin is Origin.COMPUTED and tensor.is_joined)
        joined_bytes = sum(_tile_bytes(tensor, grids) for tensor in joined)
        touched_bytes = touched_bytes + 2 * joined_bytes * is_made_in_pieces
    compute_seconds = kernel_seconds + touched_bytes / rates.memory_bandwidth
    totals = {"compute_seconds": compute_seconds, "overhead_seconds": overhead_seconds}
    return CostTable(compute_seconds + overhead_seconds, buffer_bytes, totals)


def _box_lengths(grids: Grids, loosely: bool) -> Floats:
    """Return the length along each index of the largest device's box, in one round of time."""
    lengths = grids.extents / grids.parts if loosely else grids.longest_parts(grids.parts)
    return lengths if grids.op.time is None else np.vstack([lengths[:-1], grids.round_lengths[-1]])


def _busiest_points(grids: Grids, lengths: Floats, loosely: bool) -> Floats:
    """Return the points of the index space that the busiest device computes."""
    op = grids.op
    if op.items:
        return op.points / grids.device_count * op.items.imbalance(grids.parts[0])
    if op.time is None:
        return lengths.prod(axis=0)
    if loosely:
        return op.points / grids.device_count
    # The halo is computed too. It shrinks to nothing over a round, so on average it has half its depth.
    halfway = np.vstack([grids.round_lengths[:-1], (grids.round_lengths[-1] - 1) / 2])
    points_per_box = op.reads[0].largest(halfway, grids.cuts)
    boxes = grids.rounds[:-1].prod(axis=0)
    time_steps = op.extents[-1]
    return points_per_box * boxes * time_steps


def _indices_of(write: Write) -> list[int]:
    return [index for index in write.axes if index is not None]


def _touched_bytes(grids: Grids, lengths: Floats, itemsizes: Sequence[int]) -> Floats:
    """Return the bytes that the kernels of the busiest device read and write in its memory."""
    op = grids.op
    touched_bytes = np.zeros(len(grids))
    for access, itemsize in zip(op.reads, itemsizes, strict=True):
        operand_bytes = access.largest(lengths, grids.parts) * itemsize
        times_read = grids.rounds[grids.other_indices(access.indices)].prod(axis=0)
        touched_bytes = touched_bytes + operand_bytes * times_read
    return touched_bytes + _result_bytes(grids, lengths)


def _merged_bytes(grids: Grids, lengths: Floats, sum_rounds: Ints) -> Floats:
    """Return the bytes of further rounds of a sum. Each writes its result, reads the total so far, and writes that."""
    return 3 * (sum_rounds - 1) * _result_bytes(grids, lengths)


def _result_bytes(grids: Grids, lengths: Floats) -> Floats:
    writes = zip(grids.op.writes, grids.op.partial_dtypes, strict=True)
    tile_bytes = (lengths[_indices_of(write)].prod(axis=0) * dtype.itemsize for write, dtype in writes)
    return sum(tile_bytes, start=np.zeros(len(grids))) * grids.time_rounds


def _kernel_buffer_bytes(grids: Grids, laid_out: Sequence[LaidOutTensor], rounds: Ints, sum_rounds: Ints) -> Floats:
    """Return the bytes of the kernel's workspace, of its partial results, and of the copies of its finished tiles."""
    op = grids.op
    written = [_indices_of(write) for write in op.writes]
    buffer_bytes = np.zeros(len(grids))

    tile_sizes = [*map(grids.read_size, op.reads), *map(grids.tile_size, written)]
    for elements, workspace_per_element in zip(tile_sizes, op.workspace, strict=False):
        buffer_bytes = buffer_bytes + workspace_per_element * elements

    for write, indices, dtype in zip(op.writes, written, op.partial_dtypes, strict=True):
        is_merged = bool(op.combine) & (grids.parts[grids.other_indices(indices)].prod(axis=0) > 1)
        is_narrowed = dtype.itemsize > write.dtype.itemsize
        # A partial result is a buffer unless it is itself the finished tile, or a piece of it.
        partial_results = (sum_rounds > 1) * 1.0 + (is_merged | is_narrowed)
        buffer_bytes = buffer_bytes + partial_results * grids.tile_size(indices) * dtype.itemsize

    for tensor in laid_out:
        if tensor.origin is Origin.COMPUTED:
            # A tile made in several rounds is copied together. Dask copies one whose axes are permuted to send it.
            is_made_in_pieces = rounds > sum_rounds * grids.time_rounds
            may_be_permuted = tensor.goes_to_client and len(tensor.shape) > 2
            is_copied = (tensor.is_joined & is_made_in_pieces) | may_be_permuted
            buffer_bytes = buffer_bytes + _tile_bytes(tensor, grids) * is_copied
    return buffer_bytes


def _tile_bytes(tensor: LaidOutTensor, grids: Grids) -> Floats:
    return _tile_lengths(tensor, grids).prod(axis=0) * tensor.itemsize


def _tile_lengths(tensor: LaidOutTensor, grids: Grids) -> Floats:
    """Return the length along each axis of the tensor's largest tile."""
    tile_counts = grids.tile_counts(tensor.sharding)
    lengths = np.ceil(np.array(tensor.shape, float)[:, None] / tile_counts)
    for axis in range(len(tensor.shape)):
        if items := tensor.sharding.items_of(axis):
            lengths[axis] = items.longest(tile_counts[axis])
    return lengths


def holding_cost(tensor: LaidOutTensor, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    """Return the cost of holding a tensor's tiles, and of getting them from and to the client."""
    client_trips = (tensor.origin is Origin.CLIENT) + tensor.goes_to_client
    elements = np.array(tensor.shape, float)[:, None].prod(axis=0)
    client_bytes = client_trips * tensor.itemsize * elements
    transfer_seconds = client_bytes / rates.client_bandwidth

    load_seconds = rates.task_seconds if tensor.origin is Origin.WORKERS else 0.0
    if loosely:
        zeros = np.zeros(len(grids))
        return CostTable(zeros + transfer_seconds + load_seconds, zeros, totals={})

    # Each tile that comes from the client or goes to it is a key, which Dask's scheduler handles as it does a task.
    tiles = grids.tile_counts(tensor.sharding).prod(axis=0)
    overhead_seconds = tiles * (client_trips * rates.dispatch_seconds) + load_seconds

    tile_bytes = _tile_bytes(tensor, grids)
    host_bytes = tile_bytes * (client_trips > 0)
    totals = {"client_bytes": client_bytes, "transfer_seconds": transfer_seconds, "overhead_seconds": overhead_seconds}
    return CostTable(transfer_seconds + overhead_seconds, tile_bytes, totals, host_bytes)


def loading_cost(tensor: LaidOutTensor, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    """Return the cost of reading or making an input's tiles, once."""
    storage = tensor.storage
    assert storage
    tile_counts = grids.tile_counts(tensor.sharding)
    shape = np.array(tensor.shape, np.int64)[:, None]
    chunks = np.array(storage.chunks, np.int64)[:, None]
    read_bytes_per_tile = mean_length_read(shape, tile_counts, 1, chunks).prod(axis=0) * tensor.itemsize
    # Loose bounds cannot tell how many tiles there are.
    seconds = read_bytes_per_tile * (not loosely) / loading_bandwidth(storage, tensor.itemsize, rates)

    workspace_bytes = storage.workspace + np.zeros(len(grids))
    if storage.requests > 1:
        chunks_per_tile = most_chunks(_tile_lengths(tensor, grids), shape, chunks).prod(axis=0)
        workspace_bytes = workspace_bytes + _window_bytes(storage, chunks_per_tile)
    tile_bytes = _tile_bytes(tensor, grids)
    buffer_bytes = workspace_bytes + storage.copies * tile_bytes
    host_bytes = workspace_bytes + _slab_bytes(storage, tile_bytes)
    storage_bytes = read_bytes_per_tile * tile_counts.prod(axis=0)
    totals = {"storage_bytes": storage_bytes, _time_field(storage): seconds}
    return CostTable(seconds, buffer_bytes, totals, host_bytes)


def loading_bandwidth(storage: Storage, itemsize: int, rates: Rates) -> float:
    """Return the bytes a second at which a device reads or makes tiles.

    What a user's code costs is unknown, so it counts only as the copy into the device.
    """
    if storage.flops is not None:
        memory_seconds_per_byte = 1 / rates.memory_bandwidth
        arithmetic_seconds_per_byte = storage.flops / itemsize / rates.flop_rate
        return 1 / (memory_seconds_per_byte + arithmetic_seconds_per_byte)
    return rates.storage_bandwidth if storage.is_file else rates.host_bandwidth


def _time_field(storage: Storage) -> str:
    """Return the field of `StepCost` under which the time of loading counts."""
    return "transfer_seconds" if storage.flops is None else "compute_seconds"


def _slab_bytes(storage: Storage, box_bytes: Floats) -> Floats:
    """Return what a box that a user's function makes takes on a GPU's host: one slab, and its temporary."""
    return 2 * storage.copies * np.minimum(box_bytes, HOST_SLAB_BYTES)


def streaming_cost(stream: Stream, grids: Grids, rates: Rates, loosely: bool) -> CostTable:
    """Return the cost of reading or writing a box of a stored tensor in each round."""
    access = stream.access
    storage = stream.storage
    passes = 1 if stream.is_written else grids.passes(access)
    boxes_per_device = grids.rounds[sorted(set(access.indices))].prod(axis=0) * passes
    if access.has_halo and not loosely:
        elements = grids.read_size(access) * boxes_per_device
    else:
        elements = access.largest(_box_lengths(grids, loosely), grids.parts) * passes
    if not loosely:
        for span, axes in zip(access.spans, access.axes, strict=True):
            chunk = storage.chunks[axes.start]
            extent = stream.shape[axes.start]
            elements = elements * span.read_amplification(chunk, extent, grids.round_cuts)
    bytes_per_device = elements * stream.itemsize

    # A user's code may be slow, so running it again counts as much as reading a file again.
    bandwidth = rates.storage_bandwidth
    if storage.flops is not None:
        bandwidth = loading_bandwidth(storage, stream.itemsize, rates)
    storage_seconds = bytes_per_device / bandwidth
    overhead_seconds = boxes_per_device * rates.task_seconds

    workspace_bytes = storage.workspace + np.zeros(len(grids))
    if stream.windows:
        windows = [_window_bytes(each.storage, _chunks_in_box(each, grids)) for each in stream.windows]
        workspace_bytes = workspace_bytes + np.max(windows, axis=0)
    box_bytes = grids.read_size(access) * stream.itemsize
    is_joined = not access.is_contiguous
    buffer_bytes = workspace_bytes + box_bytes * (1 + storage.copies + is_joined)
    host_bytes = workspace_bytes + _slab_bytes(storage, box_bytes)
    totals = {
        "storage_bytes": bytes_per_device * grids.device_count,
        _time_field(storage): storage_seconds,
        "overhead_seconds": overhead_seconds,
    }
    background = None
    if storage.is_file:
        idle_seconds = bytes_per_device * rates.idle_seconds_per_byte(bandwidth)
        background = Background(idle_seconds, boxes_per_device, box_bytes)
    return CostTable(storage_seconds + overhead_seconds, buffer_bytes, totals, host_bytes, background)


def _window_bytes(storage: Storage, chunks_in_box: Floats) -> Floats:
    """Return the memory of a box's requests in flight beyond the first, which the workspace covers."""
    return (np.clip(chunks_in_box, 1, storage.requests) - 1) * storage.workspace


def _chunks_in_box(stream: Stream, grids: Grids) -> Floats:
    """Return the most chunks that one round's box can touch."""
    count = np.ones(len(grids))
    for span, axes in zip(stream.access.spans, stream.access.axes, strict=True):
        chunks = stream.storage.chunks[axes.start : axes.stop]
        shape = stream.shape[axes.start : axes.stop]
        count = count * span.chunks_touched(chunks, shape, grids.round_cuts)
    return count
