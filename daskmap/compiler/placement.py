"""Lays out tensors that are persisted for the sake of a later expression, as `persist(used_in=...)` asks."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from daskmap.compiler.compile import Computation
from daskmap.compiler.executable import Compiled
from daskmap.errors import DoesNotFit
from daskmap.mapping.layouts import mapping_for_copy, sharding_of
from daskmap.program.op import copy_op
from daskmap.program.program import TensorId
from daskmap.program.values import Origin, Value, result


def compile_for_later_use(
    computation: Computation, later: Sequence[Value], compile_one: Callable[[Computation], Compiled]
) -> Compiled:
    """Compile the values so that they end up where the best plan for `later` first reads them.

    They get every copy that saves `later` a transfer. If either plan does not fit, the largest lose theirs first.
    """
    by_size = sorted(computation.values, key=lambda value: -value.nbytes)

    def attempt(without_copies: int) -> Compiled:
        assumed = [(value, Origin.SYMBOL) for value in by_size[:without_copies]]
        assumed += [(value, Origin.COPIES) for value in by_size[without_copies:]]
        reader = compile_one(replace(computation, values=later, assumed=assumed))
        return compile_one(_copy_into_place(computation, reader))

    for without_copies in range(len(by_size)):
        with contextlib.suppress(DoesNotFit):
            return attempt(without_copies)
    return attempt(len(by_size))


def _copy_into_place(computation: Computation, reader: Compiled) -> Computation:
    """Return a computation that copies each value, by a step that is pinned to the layout that the reader gives it."""
    plan = reader.executable.plan
    program = plan.streamed_program
    copies: dict[TensorId, Value] = {}
    pins = []
    for position, value in enumerate(computation.values):
        if value not in reader.tensors:
            raise ValueError(f"used_in does not use tensor {position}, shape {value.shape}, so it cannot lay it out")
        tensor = reader.tensors[value]
        if tensor not in copies:
            step, axes = program.layout_steps[tensor]
            op = program.steps[step].op
            sharding = sharding_of(program, tensor, plan.request.topology)
            copies[tensor] = result(copy_op(op.extents, axes, value.dtype, op.items), value).value
            mapping = mapping_for_copy(op, plan.schedule.mappings[step], sharding)
            pins.append((copies[tensor], mapping))
    values = [copies[reader.tensors[value]] for value in computation.values]
    return replace(computation, values=values, pins=pins)
