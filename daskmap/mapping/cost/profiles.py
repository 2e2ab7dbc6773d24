"""What a step's costs depend on: the tensors that it lays out, those that it streams, and its exchanges."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from daskmap.mapping.cost.local import LaidOutTensor, Stream, sharing_workspace
from daskmap.mapping.cost.traffic import Exchange, Turn
from daskmap.mapping.layouts import sharding_of
from daskmap.mapping.space.grids import Sharding
from daskmap.program.access import Access
from daskmap.program.op import Op
from daskmap.program.program import Program, Step, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class StepExchange:
    exchange: Exchange
    read: int | None
    """None for an exchange among the step's own results: merging them, or handing them to the next round of time."""
    is_own: bool
    """Whether this very step lays the tensor out."""
    has_copies: bool = False
    tensor: TensorId = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Profile:
    """All of a step that its costs depend on. Steps with equal profiles share their tables."""

    op: Op
    itemsizes: tuple[int, ...]
    links: tuple[StepExchange, ...]
    layout_steps: tuple[LaidOutTensor, ...]
    streams: tuple[Stream, ...]
    is_first: bool


def _is_tiled(link: StepExchange) -> bool:
    return not isinstance(link.exchange.held, Sharding) and len(link.exchange.held.holders) > 1


def profile_of(
    program: Program, number: int, laid_out: Sequence[TensorId], topology: Topology, leaving: Container[TensorId]
) -> Profile:
    """The step lays out the `laid_out` tensors. Those that are `leaving` go to the client."""
    step = program.steps[number]
    layout_steps = tuple(_home(program, tensor, topology, tensor in leaving) for tensor in laid_out)
    streams = tuple(
        Stream(variable.shape, variable.dtype.itemsize, variable.storage, access, tensor in step.outputs, tensor)
        for tensor, access in zip(step.tensors, step.op.accesses, strict=True)
        if (variable := program.tensors[tensor]).origin is Origin.STORED and variable.storage
    )
    links = [*_gathers(program, step, laid_out, topology), *_among_results(step.op, layout_steps, bool(streams))]
    moving = (link for link in links if all(link.exchange.shape) and (topology.devices > 1 or _is_tiled(link)))
    itemsizes = tuple(program.tensors[tensor].dtype.itemsize for tensor in step.inputs)
    return Profile(step.op, itemsizes, tuple(moving), layout_steps, sharing_workspace(streams), not number)


def _home(program: Program, tensor: TensorId, topology: Topology, leaves: bool) -> LaidOutTensor:
    variable, sharding = program.tensors[tensor], sharding_of(program, tensor, topology)
    laid = variable.origin, variable.storage, sharding, leaves, bool(program.uses[tensor]), tensor
    return LaidOutTensor(variable.shape, variable.dtype.itemsize, *laid)


def _gathers(program: Program, step: Step, laid_out: Sequence[TensorId], topology: Topology) -> Iterator[StepExchange]:
    for read, (tensor, access) in enumerate(zip(step.inputs, step.op.reads, strict=True)):
        if (variable := program.tensors[tensor]).origin is Origin.STORED:
            continue
        held = variable.layout or sharding_of(program, tensor, topology)
        copies = not held.scattered if isinstance(held, Sharding) else held.has_copies
        turn = Turn.FIRST if step.op.time is not None and not read else None
        exchange = Exchange(variable.shape, variable.dtype.itemsize, access, held, merges=False, turn=turn)
        yield StepExchange(exchange, read, tensor in laid_out, copies, tensor)


def _among_results(op: Op, layout_steps: Sequence[LaidOutTensor], streams: bool) -> Iterator[StepExchange]:
    if op.combine and not op.stores:
        results = layout_steps[-len(op.writes) :]
        for made, write, dtype in zip(results, op.writes, op.partial_dtypes, strict=True):
            exchange = Exchange(made.shape, dtype.itemsize, Access.along(write.axes), made.sharding, merges=True)
            yield StepExchange(exchange, None, True, tensor=made.tensor)
    if op.time is not None and not streams:
        made = layout_steps[-1]
        exchange = Exchange(made.shape, made.itemsize, op.reads[0], made.sharding, merges=False, turn=Turn.LATER)
        yield StepExchange(exchange, None, True, tensor=made.tensor)
