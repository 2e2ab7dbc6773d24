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
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = [_term(text, subscripts) for text in inputs.split(",")]
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum: {subscripts!r} has subscripts for {len(terms)} operands, but {len(shapes)} were given"
        )
    return resolve(terms, _term(output, subscripts) if arrow else None, shapes)


def parse_lists(lists: Sequence[Any], output: Any | None, shapes: Sequence[Shape]) -> Network:
    """The interleaved form, where each operand is followed by a list of integers."""

    def term(labels: Any) -> Subscripts:
        try:
            numbers = [label if label is ... else operator.index(label) for label in labels]
        except TypeError:
            raise TypeError(f"einsum: subscripts must be lists of integers and Ellipsis, not {labels!r}") from None
        if any(number is not ... and number < 0 for number in numbers) or numbers.count(...) > 1:
            raise ValueError(f"einsum: {labels!r} may hold only non-negative integers, and one Ellipsis")
        return tuple(... if number is ... else str(number) for number in numbers)

    return resolve([term(labels) for labels in lists], None if output is None else term(output), shapes)


def _term(text: str, subscripts: str) -> Subscripts:
    before, ellipsis, after = text.partition("...")
    for letter in before + after:
        # opt_einsum goes on past Z with any character above ASCII, so those are all indices here.
        if letter.isascii() and not letter.isalpha():
            why = "only one '...' may stand in a term" if letter == "." else "indices must be letters"
            raise ValueError(f"einsum: unexpected {letter!r} in {subscripts!r}; {why}")
    return (*before, *([...] if ellipsis else []), *after)


def _expanded(term: Subscripts, count: int) -> tuple[str, ...]:
    dots = [f"…{n}" for n in reversed(range(count))]
    return tuple(name for label in term for name in (dots if label is ... else [label]))


def _spelt(term: Subscripts) -> str:
    return join(["..." if label is ... else label for label in term])


def join(names: Sequence[str]) -> str:
    return ("" if all(len(name) == 1 and not name.isdigit() for name in names if name != "...") else " ").join(names)


def resolve(
    terms: Sequence[Subscripts], output: Subscripts | None, shapes: Sequence[Shape], caller: str = "einsum"
) -> Network:
    operands, dots = [], 0
    for position, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        spare = len(shape) - len(term) + (... in term)
        if spare < 0 or (spare and ... not in term):
            raise ValueError(
                f"{caller}: operand {position} has {len(shape)} axes, shape {shape}, "
                f"but its subscripts {_spelt(term)!r} name {len(shape) - spare}"
            )
        operands.append(_expanded(term, spare))
        _check_diagonals(operands[-1], shape, f"{caller}: operand {position}")
        dots = max(dots, spare)

    extents = agreed_extents(operands, shapes, lambda name: f"{caller}: {_described(name)}")
    if output is None:
        counts = Counter(label for term in terms for label in term if label is not ...)
        output = (..., *sorted((name for name in counts if counts[name] == 1), key=lambda name: (len(name), name)))
    elif dots and ... not in output:
        raise ValueError(f"{caller}: the operands have {dots} axes under '...', so the output needs '...' too")
    names = _expanded(output, dots)
    for name in names:
        if name not in extents:
            raise ValueError(f"{caller}: the output has index {name!r}, which no operand has")
        if names.count(name) > 1:
            raise ValueError(f"{caller}: the output has index {name!r} more than once")
    indexed = tuple(
        tuple(name if extent == extents[name] else None for name, extent in zip(operand, shape, strict=True))
        for operand, shape in zip(operands, shapes, strict=True)
    )
    return Network(indexed, names, tuple(extents.items()))


def _described(name: str) -> str:
    return f"broadcast axis {-1 - int(name[1:])}" if name[0] == "…" and name[1:] else f"index {name!r}"


def _check_diagonals(names: Sequence[str], shape: Shape, operand: str) -> None:
    own: dict[str, int] = {}
    for name, extent in zip(names, shape, strict=True):
        if own.setdefault(name, extent) != extent:
            sizes = f"its sizes are {own[name]} and {extent}"
            raise ValueError(f"{operand}, shape {shape}, has no diagonal along {_described(name)}: {sizes}")
