"""A stencil's formula: the new value of a cell, from the old values around it."""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from daskmap.errors import check_limit
from daskmap.kernels.codegen.functions import expanded
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, apply, constant, ordered, rewritten
from daskmap.program.op import DType

GRID = 0
"""The number of the array that changes. The coefficients follow it."""


class Tap(NamedTuple):
    array: int
    offset: Shape


def tap(array: int, offset: Iterable[int], dtype: DType = FLOAT64) -> Expr:
    return Expr("operand", dtype, (), Tap(array, tuple(offset)))


def taps_of(expr: Expr) -> list[Expr]:
    return [node for node in ordered([expr]) if node.op == "operand"]


def shifted(expr: Expr, by: Shape) -> Expr:
    """The formula of the cell that is so far away."""
    return _moved(expr, lambda offset: map(operator.add, offset, by))


def _moved(expr: Expr, move: Callable[[Shape], Iterable[int]]) -> Expr:
    given = {node: tap(node.value.array, move(node.value.offset), node.dtype) for node in taps_of(expr)}
    return rewritten([expr], given)[0]


def as_read(roots: Sequence[Expr]) -> list[Expr]:
    """The nodes in the order of the cells that they wait for, so that all uses of a cell follow its one load."""
    last: dict[Expr, Shape] = {}
    for node in ordered(roots):
        is_cell = node.op == "operand" and node.value.array == GRID
        last[node] = node.value.offset if is_cell else max((last[each] for each in node.args), default=())
    return [*sorted((node for node in last if last[node]), key=last.__getitem__), *roots]


def number_of(node: Expr) -> Any:
    return np.frombuffer(node.value, node.dtype)[0]


@dataclass(frozen=True)
class Update:
    expr: Expr
    """Its operands are Taps."""
    rank: int

    @classmethod
    def checked(cls, expr: Expr, rank: int) -> "Update":
        check_limit("operations in one stencil", len(ordered([expr])))
        update = cls(expr, rank)
        check_limit("cells in a stencil's radius", max(update.radius))
        return update

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves first, so that pickle does not recurse down a sum of a thousand terms.
        return _from_nodes, (ordered([self.expr]), self.rank)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @cached_property
    def taps(self) -> list[Tap]:
        return [node.value for node in taps_of(self.expr)]

    @cached_property
    def radius(self) -> Shape:
        """Along each axis."""
        return tuple(max((abs(each.offset[axis]) for each in self.taps), default=0) for axis in range(self.rank))

    @cached_property
    def primitive(self) -> Expr:
        """In the operations that the back ends have."""
        return expanded(_fused(self.expr))[0]

    @cached_property
    def operations(self) -> int:
        """About how many instructions of arithmetic a cell takes."""
        return sum(8 if node.op in ("divide", "sqrt") else bool(node.args) for node in ordered([self.primitive]))

    @property
    def work(self) -> float:
        """The operations, with what the loads add on a CPU."""
        return self.operations + len(self.taps) / 2

    @lru_cache(maxsize=256)  # noqa: B019
    def along(self, axes: tuple[int | None, ...]) -> "Update":
        """For the same arrays with these axes, None being a new one."""
        return Update(_moved(self.expr, lambda offset: (0 if a is None else offset[a] for a in axes)), len(axes))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether it is evidently the same formula with the first axis reversed, up to the order of terms."""
        mirrored = _moved(self.expr, lambda offset: (-offset[0], *offset[1:]))
        forms: dict[Hashable, int] = {}
        return _form(self.expr, forms) == _form(mirrored, forms)


def _from_nodes(nodes: Sequence[Expr], rank: int) -> Update:
    return Update(nodes[-1], rank)


def specialised(generic: Update, dtype: DType, coefficients: Mapping[int, float | int]) -> Update:
    """A float64 update in `dtype`. Each coefficient becomes that float, or the array of that number."""

    def retyped(node: Expr) -> Expr:
        if node.op == "operand":
            given = coefficients.get(node.value.array, GRID)
            return constant(given, dtype) if isinstance(given, float) else tap(given, node.value.offset, dtype)
        if node.dtype != FLOAT64:
            return node
        if node.op == "constant":
            return constant(number_of(node), dtype)
        return Expr(node.op, dtype, node.args)

    return Update(_by_planes(rewritten([generic.expr], {}, retyped)[0]), generic.rank)


def _terms(total: Expr, readers: Mapping[Expr, int]) -> list[tuple[str, Expr]]:
    """A chain such as a + b - c, with the operation that takes in each term. It ends at a sum that is used twice."""
    terms: list[tuple[str, Expr]] = []
    while total.op in ("add", "subtract") and (not terms or readers[total] == 1):
        terms.append((total.op, total.args[1]))
        total = total.args[0]
    return [("add", total), *reversed(terms)]


def _chains(expr: Expr) -> Iterable[tuple[Expr, list[tuple[str, Expr]]]]:
    """Each node after its arguments, with its terms if it is a sum. The inner links of a chain are left out."""
    nodes = ordered([expr])
    readers = Counter(each for node in nodes for each in node.args)
    sums = {node for node in nodes if node.op in ("add", "subtract")}
    links = {node.args[0] for node in sums if node.args[0] in sums and readers[node.args[0]] == 1}
    return ((node, _terms(node, readers) if node in sums else []) for node in nodes if node not in links)


def _by_planes(expr: Expr) -> Expr:
    """Each sum with its terms in the order of the cells that they read, so that a partial sum can follow a stream."""
    new: dict[Expr, Expr] = {}
    last: dict[Expr, Shape] = {}
    for node, terms in _chains(expr):
        parts = [term for _, term in terms] or node.args
        is_cell = node.op == "operand" and node.value.array == GRID
        last[node] = node.value.offset if is_cell else max((last[each] for each in parts), default=())
        if not terms:
            new[node] = node.on(*(new[each] for each in parts))
            continue
        (op, first), *others = sorted(terms, key=lambda each: last[each[1]])
        new[node] = new[first] if op == "add" else -new[first]
        for op, term in others:
            new[node] = Expr(op, node.dtype, (new[node], new[term]))
    return new[expr]


def _fused(expr: Expr) -> Expr:
    """Products join the sums that they are terms of, and a constant divisor becomes a factor."""

    def fuse(node: Expr) -> Expr:
        if node.op == "divide" and node.args[1].op == "constant":
            with np.errstate(all="ignore"):
                factor = 1 / number_of(node.args[1])
            if np.finfo(node.dtype).smallest_normal <= abs(factor) < np.inf:
                return node.args[0] * constant(factor, node.dtype)
        if node.op in ("add", "subtract"):
            a, b = node.args
            if b.op == "multiply":
                return apply("multiply_add", b.args[0] if node.op == "add" else -b.args[0], b.args[1], a)
            if a.op == "multiply":
                return apply("multiply_add", *a.args, b if node.op == "add" else -b)
        return node

    return rewritten([expr], {}, fuse)[0]


def _form(expr: Expr, forms: dict[Hashable, int]) -> int:
    """A number that is the same for formulas that differ only in the order of commuting arguments."""
    numbers: dict[Expr, int] = {}
    for node, terms in _chains(expr):
        if terms:
            key: Hashable = tuple(sorted((op, numbers[term]) for op, term in terms))
        else:
            parts = [numbers[each] for each in node.args]
            commutes = node.op in ("multiply", "maximum", "minimum", "bitwise_and", "bitwise_or")
            key = node.op, node.dtype, node.value, tuple(sorted(parts) if commutes else parts)
        numbers[node] = forms.setdefault(key, len(forms))
    return numbers[expr]
