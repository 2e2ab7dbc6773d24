"""What a step's costs depend on: the tensors that it lays out, those that it streams, and its exchanges."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from daskmap.mapping.cost.local import LaidOutTensor, Stream, share_workspace
from daskmap.mapping.cost.traffic import Exchange, TimeRounds
from daskmap.mapping.layouts import sharding_of
from daskmap.mapping.space.grids import Sharding
from daskmap.program.access import Access
from daskmap.program.op import Op
from daskmap.program.program import Program, Step, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class StepExchange:
    """An exchange, and its place in the step that makes it."""

    exchange: Exchange
    read: int | None
    """The read that it gathers. None if it merges the step's own results, or hands them to the next round of time."""
    is_laid_out_here: bool
    """Whether this very step lays the tensor out."""
    has_copies: bool = False
    """Whether several devices may hold the same tile."""
    tensor: TensorId = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class StepProfile:
    """All of a step that its costs depend on. Steps with equal profiles share their tables."""

    op: Op
    itemsizes: tuple[int, ...]
    """The itemsize of each operand."""
    exchanges: tuple[StepExchange, ...]
    laid_out: tuple[LaidOutTensor, ...]
    streams: tuple[Stream, ...]
    launch_share: float
    """The fraction of the run's launch that the step pays."""
    can_overlap: bool
    """False if code makes some of its boxes in the workspace that a file in the background would need too."""
    following_step: int | None = None
    """The step's number, if it follows tiles. Its `exchanges` and `laid_out` then lack the settled tensors."""

    def tensor_at(self, position: int) -> TensorId:
        """Return a tensor by its position among those that the step lays out and then those that it streams."""
        if position < len(self.laid_out):
            return self.laid_out[position].tensor
        return self.streams[position - len(self.laid_out)].tensor


def profile_of(
    program: Program,
    number: int,
    tensors: Sequence[TensorId],
    topology: Topology,
    to_client: Container[TensorId],
    launch_share: float,
) -> StepProfile:
    """Return the profile of a step that lays out these `tensors`, of which those in `to_client` go to the client."""
    step = program.steps[number]
    tensors = [tensor for tensor in tensors if not program.tensors[tensor].layout]
    laid_out = tuple(_describe_laid_out(program, tensor, topology, tensor in to_client) for tensor in tensors)
    streams = tuple(_streams(program, step))
    gathers = _gathers(program, step, tensors, topology)
    among_results = _exchanges_among_results(step.op, laid_out, has_streams=bool(streams))
    exchanges = tuple(gathers) if step.boxes else (*gathers, *among_results)
    return StepProfile(
        step.op,
        itemsizes=tuple(program.tensors[tensor].dtype.itemsize for tensor in step.inputs),
        exchanges=tuple(each for each in exchanges if _can_cost(each.exchange, topology)),
        laid_out=laid_out,
        streams=share_workspace(streams),
        launch_share=launch_share,
        can_overlap=len({stream.storage.is_file for stream in streams if stream.storage.workspace}) < 2,
        following_step=number if step.boxes else None,
    )


def _can_cost(exchange: Exchange, topology: Topology) -> bool:
    """Return whether an exchange can cost anything. On one device, only joining a resident tensor's tiles does."""
    has_several_tiles = not isinstance(exchange.held, Sharding) and len(exchange.held.holders) > 1
    return all(exchange.shape) and (topology.devices > 1 or has_several_tiles)


def _describe_laid_out(program: Program, tensor: TensorId, topology: Topology, goes_to_client: bool) -> LaidOutTensor:
    variable = program.tensors[tensor]
    return LaidOutTensor(
        shape=variable.shape,
        itemsize=variable.dtype.itemsize,
        origin=variable.origin,
        storage=variable.storage,
        sharding=sharding_of(program, tensor, topology),
        goes_to_client=goes_to_client,
        is_joined=bool(program.uses[tensor]),
        tensor=tensor,
    )


def _streams(program: Program, step: Step) -> Iterator[Stream]:
    for tensor, access in zip(step.tensors, step.op.accesses, strict=True):
        variable = program.tensors[tensor]
        if variable.origin is Origin.STORED and variable.storage:
            is_written = tensor in step.outputs
            yield Stream(variable.shape, variable.dtype.itemsize, variable.storage, access, is_written, tensor)


def _gathers(program: Program, step: Step, laid_out: Sequence[TensorId], topology: Topology) -> Iterator[StepExchange]:
    """Yield an exchange for each operand that the devices hold."""
    for read, (tensor, access) in enumerate(zip(step.inputs, step.op.reads, strict=True)):
        variable = program.tensors[tensor]
        if variable.origin is Origin.STORED or (step.boxes and variable.layout):
            continue
        held = variable.layout or sharding_of(program, tensor, topology)
        has_copies = not held.is_scattered if isinstance(held, Sharding) else held.has_copies
        feeds = TimeRounds.FIRST if step.op.time is not None and read == 0 else None
        itemsize = variable.dtype.itemsize
        exchange = Exchange(variable.shape, itemsize, access, held, is_merge=False, feeds=feeds, boxes=step.boxes)
        yield StepExchange(exchange, read, is_laid_out_here=tensor in laid_out, has_copies=has_copies, tensor=tensor)


def _exchanges_among_results(op: Op, laid_out: Sequence[LaidOutTensor], has_streams: bool) -> Iterator[StepExchange]:
    """Yield the merge of each write's partial results, and the exchange of halos between rounds of time."""
    if op.combine and not op.stores:
        results = laid_out[-len(op.writes) :]
        for result, write, dtype in zip(results, op.writes, op.partial_dtypes, strict=True):
            access = Access.along(write.axes)
            merge = Exchange(result.shape, dtype.itemsize, access, result.sharding, is_merge=True)
            yield StepExchange(merge, read=None, is_laid_out_here=True, tensor=result.tensor)
    if op.time is not None and not has_streams:
        result = laid_out[-1]
        access = op.reads[0]
        halos = Exchange(result.shape, result.itemsize, access, result.sharding, is_merge=False, feeds=TimeRounds.LATER)
        yield StepExchange(halos, read=None, is_laid_out_here=True, tensor=result.tensor)
