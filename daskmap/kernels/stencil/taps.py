"""The leaves of a stencil's formula: cells of the grid and of its coefficients, at fixed offsets."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, substitute, topological_order
from daskmap.program.op import DType

GRID = 0
"""The number of the array that changes. The coefficients follow it."""


class Tap(NamedTuple):
    array: int
    offset: Shape


def tap(array: int, offset: Iterable[int], dtype: DType = FLOAT64) -> Expr:
    return Expr("operand", dtype, (), Tap(array, tuple(offset)))


def is_cell(node: Expr) -> bool:
    """Of the grid."""
    return node.op == "operand" and node.value.array == GRID


def taps_of(expr: Expr) -> list[Expr]:
    return [node for node in topological_order([expr]) if node.op == "operand"]


def shifted(expr: Expr, by: Shape) -> Expr:
    """The formula of the cell that is so far away."""
    return moved(expr, lambda offset: map(operator.add, offset, by))


def moved(expr: Expr, move: Callable[[Shape], Iterable[int]]) -> Expr:
    given = {node: tap(node.value.array, move(node.value.offset), node.dtype) for node in taps_of(expr)}
    return substitute([expr], given)[0]


def last_cells(roots: Sequence[Expr]) -> dict[Expr, Shape]:
    """For each node, the greatest offset among the cells that it depends on; () if there is none."""
    last: dict[Expr, Shape] = {}
    for node in topological_order(roots):
        last[node] = node.value.offset if is_cell(node) else max((last[each] for each in node.args), default=())
    return last


def as_read(roots: Sequence[Expr]) -> list[Expr]:
    """The nodes in the order of the cells that they wait for, so that all uses of a cell follow its one load."""
    last = last_cells(roots)
    return [*sorted((node for node in last if last[node]), key=last.__getitem__), *roots]
