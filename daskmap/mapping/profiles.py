"""What a step's costs depend on: the tensors that it lays out, those that it streams, and its exchanges."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from daskmap.mapping.grids import Holding
from daskmap.mapping.layouts import holding_of
from daskmap.mapping.local_cost import Home, Stream, sharing_workspace
from daskmap.mapping.traffic import Exchange, Turn
from daskmap.program.op import Op
from daskmap.program.program import Program, Step, TensorId
from daskmap.program.values import Origin
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class Link:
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
    links: tuple[Link, ...]
    homes: tuple[Home, ...]
    streams: tuple[Stream, ...]
    is_first: bool


def _is_tiled(link: Link) -> bool:
    return not isinstance(link.exchange.held, Holding) and len(link.exchange.held.holders) > 1


def profile_of(
    program: Program, number: int, homed: Sequence[TensorId], topology: Topology, leaving: Container[TensorId]
) -> Profile:
    """The step lays out the `homed` tensors. Those that are `leaving` go to the client."""
    step = program.steps[number]
    homes = tuple(_home(program, tensor, topology, tensor in leaving) for tensor in homed)
    streams = tuple(
        Stream(variable.shape, variable.dtype.itemsize, variable.storage, access, tensor in step.outputs, tensor)
        for tensor, access in zip(step.tensors, step.op.accesses, strict=True)
        if (variable := program.tensors[tensor]).origin is Origin.STORED and variable.storage
    )
    links = [*_gathers(program, step, homed, topology), *_among_results(step.op, homes, bool(streams))]
    moving = (link for link in links if all(link.exchange.shape) and (topology.devices > 1 or _is_tiled(link)))
    itemsizes = tuple(program.tensors[tensor].dtype.itemsize for tensor in step.inputs)
    return Profile(step.op, itemsizes, tuple(moving), homes, sharing_workspace(streams), not number)


def _home(program: Program, tensor: TensorId, topology: Topology, leaves: bool) -> Home:
    variable, holding = program.tensors[tensor], holding_of(program, tensor, topology)
    laid = variable.origin, variable.storage, holding, leaves, bool(program.uses[tensor]), tensor
    return Home(variable.shape, variable.dtype.itemsize, *laid)


def _gathers(program: Program, step: Step, homed: Sequence[TensorId], topology: Topology) -> Iterator[Link]:
    for read, (tensor, access) in enumerate(zip(step.inputs, step.op.reads, strict=True)):
        if (variable := program.tensors[tensor]).origin is Origin.STORED:
            continue
        held = variable.layout or holding_of(program, tensor, topology)
        copies = not held.scattered if isinstance(held, Holding) else held.has_copies
        turn = Turn.FIRST if step.op.time is not None and not read else None
        exchange = Exchange(variable.shape, variable.dtype.itemsize, access, held, merges=False, turn=turn)
        yield Link(exchange, read, tensor in homed, copies, tensor)


def _among_results(op: Op, homes: Sequence[Home], streams: bool) -> Iterator[Link]:
    if op.combine and not op.stores:
        made = homes[-1]
        exchange = Exchange(made.shape, op.combine.dtype.itemsize, op.accesses[-1], made.holding, merges=True)
        yield Link(exchange, None, True, tensor=made.tensor)
    if op.time is not None and not streams:
        made = homes[-1]
        exchange = Exchange(made.shape, made.itemsize, op.reads[0], made.holding, merges=False, turn=Turn.LATER)
        yield Link(exchange, None, True, tensor=made.tensor)
