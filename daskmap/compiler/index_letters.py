"""Chooses the letters that a plan's table shows for each step's indices.

Most Ops call their indices i, j, k, ..., so that equal steps share their cost tables. A table shows instead the letters
that the same axes have in the einsums around the step.
"""

from collections import defaultdict
from collections.abc import Iterator

from daskmap.program.access import Access
from daskmap.program.op import Op, Primitive, index_names
from daskmap.program.program import Program, TensorId

_Letters = dict[int, str]
"""The letters that are known so far, by index of a step or by axis of a tensor."""


def choose_letters(program: Program) -> list[tuple[str, ...]]:
    """Return a name for each index of each step. No step has a name twice.

    An index takes its letter from the einsum that made an operand, or else from one that reads an operand or a result.
    """
    by_step = [_own_letters(step.op) for step in program.steps]
    by_tensor: defaultdict[TensorId, _Letters] = defaultdict(dict)
    steps = list(zip(program.steps, by_step, strict=True))

    def pass_forward() -> None:
        for step, letters in steps:
            # The operand with most axes goes first, so that a broadcast one does not take its letters away.
            reads = sorted(zip(step.inputs, step.op.reads, strict=True), key=lambda read: -len(read[1].indices))
            for tensor, access in reads:
                _take_letters(letters, by_tensor[tensor], access)
            for tensor, write in zip(step.outputs, step.op.writes, strict=True):
                by_tensor[tensor] |= _letters_of_axes(letters, Access.along(write.axes))

    def pass_backward() -> None:
        for step, letters in reversed(steps):
            for tensor, write in zip(step.outputs, step.op.writes, strict=True):
                _take_letters(letters, by_tensor[tensor], Access.along(write.axes))
            for tensor, access in zip(step.inputs, step.op.reads, strict=True):
                by_tensor[tensor] |= _letters_of_axes(letters, access)

    pass_forward()
    pass_backward()
    pass_forward()
    return [_fill_in(letters, step.op) for step, letters in steps]


def _own_letters(op: Op) -> _Letters:
    """Return the names that mean something: an einsum's letters, and such names as that of a stencil's time."""
    if op.slicing:
        return {n: index.name for n, index in enumerate(op.indices[: len(op.slicing.block)])}
    is_einsum = op.primitive is Primitive.CONTRACTION
    defaults = index_names(len(op.indices))
    return {n: index.name for n, index in enumerate(op.indices) if is_einsum or index.name != defaults[n]}


def _axes_along_indices(access: Access) -> Iterator[tuple[int, int]]:
    """Yield each axis along which just one index runs, with that index. Axes that a reshape merges have none."""
    for span, axes in zip(access.spans, access.axes, strict=True):
        if len(span.indices) == len(axes) == 1:
            yield axes.start, span.indices[0]


def _take_letters(of_step: _Letters, of_tensor: _Letters, access: Access) -> None:
    """Give each index that has no letter that of its axis, unless the step uses that letter already."""
    for axis, index in _axes_along_indices(access):
        letter = of_tensor.get(axis)
        if letter and index not in of_step and letter not in of_step.values():
            of_step[index] = letter


def _letters_of_axes(of_step: _Letters, access: Access) -> _Letters:
    return {axis: of_step[index] for axis, index in _axes_along_indices(access) if index in of_step}


def _fill_in(letters: _Letters, op: Op) -> tuple[str, ...]:
    """Return a name for every index. One without a letter keeps its own name if that is free, or takes a spare one."""
    taken = set(letters.values())
    names = {n: index.name for n, index in enumerate(op.indices) if index.name not in taken} | letters
    spare = (name for name in index_names(len(op.indices)) if name not in names.values())
    return tuple(names.get(n) or next(spare) for n in range(len(op.indices)))
