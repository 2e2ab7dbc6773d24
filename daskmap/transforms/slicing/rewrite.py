"""Replaces the inner steps of each chain by one step, and checks the chains of a saved plan."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from daskmap.program.op import Primitive, load_op
from daskmap.program.program import Program, Step
from daskmap.transforms.slicing.chain import MAX_INNER_STEPS, Chain
from daskmap.transforms.slicing.dataflow import Dataflow
from daskmap.transforms.slicing.halves import can_halve, halved_steps
from daskmap.transforms.slicing.step import chain_step

_LOOP_MARKERS = (Primitive.STATE, Primitive.LOOP, Primitive.CARRY, Primitive.REPEAT)


def slice_steps(program: Program, chains: Sequence[Chain]) -> Program:
    """Return the program with these chains in place of their inner steps. Tensors keep their numbers."""
    if not chains:
        return program
    inner = {each.step for chain in chains for each in chain.steps}
    placed = [(number, step) for number, step in enumerate(program.steps) if number not in inner]
    tensors = list(program.tensors)
    for chain in chains:
        place = max(each.step for each in chain.steps)
        if chain.is_halved_product:
            placed += [(place, step) for step in halved_steps(program, chain, half=len(tensors))]
            whole = tensors[chain.results[0]]
            tensors.append(replace(whole, name=f"{whole.name}'"))
        else:
            placed.append((place, chain_step(program, chain)))
    placed.sort(key=lambda each: each[0])
    steps = _in_running_order([step for _, step in placed])
    sliced = replace(program, tensors=tuple(tensors))
    return replace(sliced, steps=_with_loads(sliced, steps))


def sections_of(program: Program) -> list[int]:
    """Return a number for each step. It is equal for steps with no part of a loop's bookkeeping between them."""
    sections = []
    section = 0
    for step in program.steps:
        is_marker = step.op.primitive in _LOOP_MARKERS
        sections.append(section + is_marker)
        section += 2 * is_marker
    return sections


def _in_running_order(steps: Sequence[Step]) -> list[Step]:
    """Return the steps as near to this order as their inputs allow. Steps that wait for each other are left out."""
    makers = {tensor: position for position, step in enumerate(steps) for tensor in step.outputs}
    sorter = TopologicalSorter(
        {n: [makers[each] for each in step.inputs if each in makers] for n, step in enumerate(steps)}
    )
    with contextlib.suppress(CycleError):
        sorter.prepare()
    ready: list[int] = []
    ordered = []
    while ready := sorted([*ready, *sorter.get_ready()], reverse=True):
        position = ready.pop()
        ordered.append(steps[position])
        sorter.done(position)
    return ordered


def _with_loads(program: Program, steps: Sequence[Step]) -> tuple[Step, ...]:
    """Add a load step for each input whose first reader is now one that cannot lay it out."""
    known = {tensor for tensor, variable in enumerate(program.tensors) if variable.layout}
    before_loops: list[Step] = []
    complete: list[Step] = []
    for step in steps:
        for tensor, access in zip(step.inputs, step.op.reads, strict=True):
            shape = program.tensors[tensor].shape
            if tensor not in known and access.plain_axes(step.op.extents, shape) is None:
                load = Step(load_op(shape, access.items), (tensor,), ())
                (before_loops if program.loops else complete).append(load)
            known.add(tensor)
        known.update(step.outputs)
        complete.append(step)
    return (*before_loops, *complete)


def can_slice(program: Program, chains: Sequence[Chain]) -> bool:
    """Return whether the program's steps can run as these chains, and still give its results."""
    sections = sections_of(program)
    if not all(_is_well_formed(program, chain, sections) for chain in chains):
        return False
    sliced = slice_steps(program, chains)
    inner = {each.step for chain in chains for each in chain.steps}
    if sum(bool(step.inner) for step in sliced.steps) != len(chains):
        return False
    made = Counter(tensor for step in sliced.steps for tensor in step.outputs)
    needed = {*program.results, *(tensor for step in sliced.steps for tensor in step.inputs)}
    return all(made[tensor] == 1 for number in inner for tensor in program.steps[number].outputs if tensor in needed)


def _is_well_formed(program: Program, chain: Chain, sections: Sequence[int]) -> bool:
    numbers = [each.step for each in chain.steps]
    if not 0 < len(numbers) <= MAX_INNER_STEPS or not all(0 <= number < len(program.steps) for number in numbers):
        return False
    if not all(map(program.is_plain, numbers)):
        return False
    steps = [program.steps[number] for number in numbers]
    for position, (each, step) in enumerate(zip(chain.steps, steps, strict=True)):
        if len(each.makers) != len(step.inputs):
            return False
        for tensor, maker in zip(step.inputs, each.makers, strict=True):
            if maker is not None and not (0 <= maker < position and tensor in steps[maker].outputs):
                return False
    made = Counter(tensor for step in steps for tensor in step.outputs)
    if not chain.results or any(made[tensor] != 1 for tensor in chain.results):
        return False
    # An earlier step may be made again anywhere, but one that gives a result must stay on its side of any loop's edge.
    giving = (number for number, step in zip(numbers, steps, strict=True) if set(step.outputs) & set(chain.results))
    if any(sections[number] != sections[max(numbers)] for number in giving):
        return False

    flow = Dataflow(program, chain.steps, chain.results)
    places = {(position, own): index for position, of in enumerate(flow.indices) for own, index in enumerate(of)}
    sliced = [places.get((each.position, each.index)) for each in chain.sliced]
    indices = [index for index in dict.fromkeys(sliced) if index is not None and index in flow.shares]
    if len(indices) != len(sliced) or any(each.length < 1 for each in chain.sliced):
        return False
    block = {index: each.length for index, each in zip(indices, chain.sliced, strict=True)}
    if chain.mirrored is None:
        return True
    pair = flow.mirrored_pair(chain.mirrored, block) if 0 <= chain.mirrored < len(steps) else None
    if chain.is_halved_product and not (len(block) == 2 and can_halve(flow)):
        return False
    return pair is not None and block[pair[0]] == block[pair[1]]
