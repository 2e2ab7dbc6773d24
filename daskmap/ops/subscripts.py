"""Reads NumPy's einsum syntax, and checks it against the operands' shapes."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import EllipsisType
from typing import Any

from daskmap.ops.broadcasting import agreed_extents
from daskmap.program.box import Shape

Subscripts = tuple[str | EllipsisType, ...]


@dataclass(frozen=True, slots=True)
class Network:
    """A contraction over named indices. An axis that is broadcast from extent 1 has None for its index."""

    operands: tuple[tuple[str | None, ...], ...]
    output: tuple[str, ...]
    extents: tuple[tuple[str, int], ...]


@lru_cache(maxsize=1024)
def parse(subscripts: str, shapes: tuple[Shape, ...]) -> Network:
    """Return the contraction that einsum's subscripts, such as "ij,jk->ik", mean for operands of these shapes."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [_parse_term(text, subscripts) for text in inputs.split(",")]
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum: {subscripts!r} has subscripts for {len(terms)} operands, but {len(shapes)} were given"
        )
    return resolve(terms, _parse_term(output, subscripts) if arrow else None, shapes)


def parse_lists(lists: Sequence[Any], output: Any | None, shapes: Sequence[Shape]) -> Network:
    """Return the contraction for einsum's interleaved form, where each operand is followed by a list of integers."""

    def term(labels: Any) -> Subscripts:
        try:
            numbers = [label if label is ... else operator.index(label) for label in labels]
        except TypeError:
            raise TypeError(f"einsum: subscripts must be lists of integers and Ellipsis, not {labels!r}") from None
        if any(number is not ... and number < 0 for number in numbers) or numbers.count(...) > 1:
            raise ValueError(f"einsum: {labels!r} may hold only non-negative integers, and one Ellipsis")
        return tuple(... if number is ... else str(number) for number in numbers)

    terms = [term(labels) for labels in lists]
    return resolve(terms, None if output is None else term(output), shapes)


def _parse_term(text: str, subscripts: str) -> Subscripts:
    before, ellipsis, after = text.partition("...")
    for letter in before + after:
        # opt_einsum goes on past Z with any character above ASCII, so those are all indices here.
        if letter.isascii() and not letter.isalpha():
            why = "only one '...' may stand in a term" if letter == "." else "indices must be letters"
            raise ValueError(f"einsum: unexpected {letter!r} in {subscripts!r}; {why}")
    return (*before, *([...] if ellipsis else []), *after)


def _expand_ellipsis(term: Subscripts, count: int) -> tuple[str, ...]:
    """Return the term with `count` indices for its Ellipsis. They are numbered from the right, as axes broadcast."""
    dots = [f"…{n}" for n in reversed(range(count))]
    return tuple(name for label in term for name in (dots if label is ... else [label]))


def _format_term(term: Subscripts) -> str:
    return join(["..." if label is ... else label for label in term])


def join(names: Sequence[str]) -> str:
    """Return the indices as one term for a label or a message. Spaces part them unless each is a single letter."""
    are_letters = all(len(name) == 1 and not name.isdigit() for name in names if name != "...")
    separator = "" if are_letters else " "
    return separator.join(names)


def resolve(
    terms: Sequence[Subscripts], output: Subscripts | None, shapes: Sequence[Shape], caller: str = "einsum"
) -> Network:
    """Check the terms against the operands' shapes, and return their Network. An error names the `caller`."""
    operands = []
    dots = 0  # The most axes that an Ellipsis stands for.
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        spare = len(shape) - len(term) + (... in term)
        if spare < 0 or (spare and ... not in term):
            raise ValueError(
                f"{caller}: operand {position} has {len(shape)} axes, shape {shape}, "
                f"but its subscripts {_format_term(term)!r} name {len(shape) - spare}"
            )
        operands.append(_expand_ellipsis(term, spare))
        _check_diagonals(operands[-1], shape, f"{caller}: operand {position}")
        dots = max(dots, spare)

    extents = agreed_extents(operands, shapes, lambda name: f"{caller}: {_describe_index(name)}")
    if output is None:
        output = _implicit_output(terms)
    elif dots and ... not in output:
        raise ValueError(f"{caller}: the operands have {dots} axes under '...', so the output needs '...' too")
    names = _expand_ellipsis(output, dots)
    for name in names:
        if name not in extents:
            raise ValueError(f"{caller}: the output has index {name!r}, which no operand has")
        if names.count(name) > 1:
            raise ValueError(f"{caller}: the output has index {name!r} more than once")
    indexed = []
    for operand, shape in zip(operands, shapes, strict=True):
        axes = zip(operand, shape, strict=True)
        indexed.append(tuple(name if extent == extents[name] else None for name, extent in axes))
    return Network(tuple(indexed), names, tuple(extents.items()))


def _implicit_output(terms: Sequence[Subscripts]) -> Subscripts:
    """Return the output of subscripts that have no arrow: the indices that appear once, in sorted order."""
    counts = Counter(label for term in terms for label in term if label is not ...)
    unrepeated = [name for name in counts if counts[name] == 1]
    return ..., *sorted(unrepeated, key=lambda name: (len(name), name))


def _describe_index(name: str) -> str:
    if name[0] == "…" and name[1:]:
        return f"broadcast axis {-1 - int(name[1:])}"
    return f"index {name!r}"


def _check_diagonals(names: Sequence[str], shape: Shape, operand: str) -> None:
    extents: dict[str, int] = {}
    for name, extent in zip(names, shape, strict=True):
        if extents.setdefault(name, extent) != extent:
            sizes = f"its sizes are {extents[name]} and {extent}"
            raise ValueError(f"{operand}, shape {shape}, has no diagonal along {_describe_index(name)}: {sizes}")
