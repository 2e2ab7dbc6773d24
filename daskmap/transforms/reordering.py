"""Rewrites a Program so that its steps, and the terms of its sums, come in another order.

A long sum is a chain of steps, its *links*, each of which adds terms to what the one before it made. All the links but
the last may change places. That changes the rounding, so it is only for sums that the plan's cuts would round anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from daskmap.program.program import Program, TensorId, Use

_MIN_LINKS = 3


@dataclass(frozen=True, slots=True)
class Sum:
    """A sum whose terms may be added in any order."""

    start: TensorId
    """What the first link adds to."""
    links: tuple[Use, ...]
    """The read through which each link takes the total so far."""


def find_sums(program: Program) -> list[Sum]:
    """Return the program's sums. No step is a link of two."""
    chains: dict[TensorId, list[Use]] = {}  # By the total so far, of sums that no step has continued.
    depends_on_a_merge: set[TensorId] = set()
    for number, step in enumerate(program.steps):
        if step.op.combine or not depends_on_a_merge.isdisjoint(step.inputs):
            depends_on_a_merge.update(step.outputs)
        totals = {read: step.inputs[read] for read in step.op.addends if program.plain_axes(Use(number, read))}
        if not totals:
            continue
        lengths = {read: len(chains.get(tensor, ())) * _has_one_use(program, tensor) for read, tensor in totals.items()}
        read = max(lengths, key=lengths.__getitem__)
        earlier = chains.pop(totals[read]) if lengths[read] else []
        chains[step.outputs[0]] = [*earlier, Use(number, read)]
    return [
        Sum(program.steps[links[0].step].inputs[links[0].read], tuple(links))
        for total, links in chains.items()
        if len(links) >= _MIN_LINKS and total in depends_on_a_merge
    ]


def _has_one_use(program: Program, tensor: TensorId) -> bool:
    return len(program.uses[tensor]) == 1 and tensor not in program.results


def predecessors(program: Program, sums: Sequence[Sum]) -> list[list[int]]:
    """Return, for each step, the steps that must run before it. The program has no loops."""
    inputs = [list(step.inputs) for step in program.steps]
    for each in sums:
        *others, last = each.links
        for link in others:
            inputs[link.step][link.read] = each.start
        inputs[last.step] += [program.steps[link.step].outputs[0] for link in others]

    makers = {tensor: number for number, step in enumerate(program.steps) for tensor in step.outputs}
    for tensor, (number, _) in program.layout_steps.items():
        # Any step that reads an input as it lies can lay it out.
        is_always_plain = all(program.plain_axes(use) is not None for use in program.uses[tensor])
        if tensor not in makers and not (is_always_plain and program.steps[number].outputs):
            makers[tensor] = number
    before = [{makers[tensor] for tensor in tensors if tensor in makers} for tensors in inputs]
    return [sorted(steps - {number}) for number, steps in enumerate(before)]


def can_reorder(program: Program, order: Sequence[int]) -> bool:
    """Return whether the program's steps may run in this order."""
    if program.loops or sorted(order) != list(range(len(program.steps))):
        return False
    positions = {step: position for position, step in enumerate(order)}
    before = predecessors(program, find_sums(program))
    return all(positions[earlier] < positions[step] for step in order for earlier in before[step])


def reorder(program: Program, order: Sequence[int]) -> Program:
    """Return the program with its steps in this order, or as it is if that is empty. Tensors keep their numbers."""
    if not order:
        return program
    positions = {step: position for position, step in enumerate(order)}
    steps = list(program.steps)
    for each in find_sums(program):
        total = each.start
        for link in sorted(each.links, key=lambda link: positions[link.step]):
            step = steps[link.step]
            steps[link.step] = replace(step, inputs=(*step.inputs[: link.read], total, *step.inputs[link.read + 1 :]))
            (total,) = step.outputs
    return replace(program, steps=tuple(steps[number] for number in order))
