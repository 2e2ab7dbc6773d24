"""A Schedule with enough of its Program to be read on its own."""

import math
from dataclasses import dataclass

from daskmap.compiler.index_letters import choose_letters
from daskmap.mapping.cost.communication_bound import least_words_received, product_sizes
from daskmap.mapping.cost.flops import count_blocks, count_flops
from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.program.program import LoopRegion, Program, Step
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class StepSummary:
    """What reports and saved plans show of one step. Its tensors and indices are given by name."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    indices: tuple[str, ...]
    extents: tuple[int, ...]
    least_inter_node_bytes: int | None
    """For a matrix product, the lower bound on traffic among the nodes that it uses, if its operands have no copies."""
    inner: tuple["StepSummary", ...] = ()
    """The steps of a chain."""
    blocks: tuple[int, ...] = ()
    """For each index of a chain that is sliced, into how many blocks it is cut in all."""


@dataclass(frozen=True, slots=True)
class Summary:
    """A Schedule, with a description of each step that it maps."""

    schedule: Schedule
    steps: tuple[StepSummary, ...]
    streamed: tuple[str, ...]
    """The names of the tensors that stay in storage."""
    loops: tuple[LoopRegion, ...] = ()
    flops: float | None = None
    """The plans of release 0.2.0 do not have it."""


def summarise(program: Program, schedule: Schedule) -> Summary:
    """Return the Summary of a schedule for this program."""

    def names(tensors: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(program.tensors[tensor].name for tensor in tensors)

    def least_bytes(step: Step, mapping: StepMapping) -> int | None:
        if step.boxes or step.inner or (sizes := product_sizes(step.op)) is None:
            return None
        itemsize = min(program.tensors[tensor].dtype.itemsize for tensor in step.tensors)
        return round(itemsize * least_words_received(sizes, nodes_used(mapping, schedule.topology)))

    def inner_summary(step: Step) -> StepSummary:
        letters = tuple(index.name for index in step.op.indices)
        return StepSummary(step.op.label, names(step.inputs), names(step.outputs), letters, step.op.extents, None)

    steps = (
        StepSummary(
            label=step.op.label,
            inputs=names(step.inputs),
            outputs=names(step.outputs if step.carries_to is None else (step.carries_to,)),
            indices=letters,
            extents=step.op.extents,
            least_inter_node_bytes=least_bytes(step, mapping),
            inner=tuple(map(inner_summary, step.inner)),
            blocks=count_blocks(step, mapping) if step.op.slicing else (),
        )
        for step, letters, mapping in zip(program.steps, choose_letters(program), schedule.mappings, strict=True)
    )
    streamed = names(tuple(each.tensor for each in schedule.stored))
    return Summary(schedule, tuple(steps), streamed, tuple(program.loops), count_flops(program, schedule))


def nodes_used(mapping: StepMapping, topology: Topology) -> int:
    """Return how many nodes the mapping's groups of devices take up. If it is packed, a node may hold several."""
    groups_left = math.prod(mapping.nodes)
    group_size = math.prod(mapping.devices)
    used = 0
    for devices in topology.node_sizes:
        if groups_left > 0 and devices >= group_size:
            groups_left -= devices // group_size if mapping.packed else 1
            used += 1
    return used
