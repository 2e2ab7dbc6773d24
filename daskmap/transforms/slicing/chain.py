"""The choices that make a chain, as plain data. A Schedule keeps these, and they say nothing of why they were made."""

from dataclasses import dataclass

from daskmap.program.op import Primitive, Role
from daskmap.program.program import Program, TensorId, Use

MAX_INNER_STEPS = 64
_PRIMITIVES = (Primitive.CONTRACTION, Primitive.ELEMENTWISE, Primitive.REDUCTION, Primitive.TRANSPOSE, Primitive.OTHER)
_ROLES = (Role.PARALLEL, Role.REDUCED, Role.WHOLE)


@dataclass(frozen=True, slots=True)
class InnerStep:
    """A step of the program, as part of a chain. One that is in several chains, or twice in one, is recomputed."""

    step: int
    makers: tuple[int | None, ...]
    """For each read, the position of the earlier inner step that makes it, or None if it comes from outside."""


@dataclass(frozen=True, slots=True)
class SlicedIndex:
    """An index that a chain is sliced along. It is known by an inner step that has it, and its number there."""

    position: int
    index: int
    length: int
    """The most that one block takes of it."""


@dataclass(frozen=True, slots=True)
class Chain:
    """Steps that run as one. Of all that they make, only the `results` are ever held whole."""

    steps: tuple[InnerStep, ...]
    results: tuple[TensorId, ...]
    sliced: tuple[SlicedIndex, ...] = ()
    mirrored: int | None = None
    """The position of a symmetric product of which only half the blocks are computed. Each serves as its mirror too."""


def can_be_inner(program: Program, number: int) -> bool:
    """Return whether the step may be part of a chain. It must read whole tensors, just as they lie."""
    op = program.steps[number].op
    if op.primitive not in _PRIMITIVES or not (op.writes and op.points) or op.items:
        return False
    has_plain_indices = all(index.role in _ROLES and index.grain == 1 for index in op.indices)
    has_plain_reads = all(program.plain_axes(Use(number, read)) is not None for read in range(len(op.reads)))
    return has_plain_indices and has_plain_reads
