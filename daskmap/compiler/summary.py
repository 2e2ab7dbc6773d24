"""A Schedule with enough of its Program to be read on its own."""

import math
from dataclasses import dataclass

from daskmap.mapping.cost.communication_bound import least_words, product_sizes
from daskmap.mapping.schedule import Schedule, StepMapping
from daskmap.program.program import Program, Step
from daskmap.topology import Topology


@dataclass(frozen=True, slots=True)
class StepSummary:
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    indices: tuple[str, ...]
    extents: tuple[int, ...]
    least_inter_node_bytes: int | None
    """For a matrix product, on the nodes that it uses, from operands without copies."""


@dataclass(frozen=True, slots=True)
class Summary:
    schedule: Schedule
    steps: tuple[StepSummary, ...]
    streamed: tuple[str, ...]
    """The names of the tensors that stay in storage."""


def summarise(program: Program, schedule: Schedule) -> Summary:
    def names(tensors: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(program.tensors[tensor].name for tensor in tensors)

    def least_bytes(step: Step, mapping: StepMapping) -> int | None:
        if (sizes := product_sizes(step.op)) is None:
            return None
        itemsize = min(program.tensors[tensor].dtype.itemsize for tensor in step.tensors)
        return round(itemsize * least_words(sizes, nodes_used(mapping, schedule.topology)))

    steps = (
        StepSummary(
            step.op.label,
            names(step.inputs),
            names(step.outputs),
            tuple(index.name for index in step.op.indices),
            step.op.extents,
            least_bytes(step, mapping),
        )
        for step, mapping in zip(program.steps, schedule.mappings, strict=True)
    )
    return Summary(schedule, tuple(steps), names(tuple(each.tensor for each in schedule.stored)))


def nodes_used(mapping: StepMapping, topology: Topology) -> int:
    groups, size, used = math.prod(mapping.nodes), math.prod(mapping.devices), 0
    for devices in topology.node_sizes:
        if groups > 0 and devices >= size:
            groups, used = groups - (devices // size if mapping.packed else 1), used + 1
    return used
