"""The choices that make a chain, as plain data. A Schedule keeps these, and they say nothing of why they were made."""

from dataclasses import dataclass

from daskmap.program.program import TensorId

MAX_INNER_STEPS = 64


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

    @property
    def is_halved_product(self) -> bool:
        """Whether it is just a mirrored product. That is sliced along its pair alone, and becomes two steps."""
        return self.mirrored is not None and len(self.steps) == 1
