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
    """The element of an array that lies at a fixed offset from the cell that is updated."""

    array: int
    offset: Shape


def tap(array: int, offset: Iterable[int], dtype: DType = FLOAT64) -> Expr:
    """Return a leaf that reads the array of that number, at that offset."""
    return Expr("operand", dtype, (), Tap(array, tuple(offset)))


def is_cell(node: Expr) -> bool:
    """Return whether the node is a tap of the grid, and not of a coefficient."""
    return node.op == "operand" and node.value.array == GRID


def taps_of(expr: Expr) -> list[Expr]:
    """Return the leaves that read an array, each once."""
    return [node for node in topological_order([expr]) if node.op == "operand"]


def shift(expr: Expr, by: Shape) -> Expr:
    """Return the formula of the cell that is so far away."""
    return map_offsets(expr, lambda offset: map(operator.add, offset, by))


def map_offsets(expr: Expr, function: Callable[[Shape], Iterable[int]]) -> Expr:
    """Return the formula with the function applied to the offset of each tap."""
    new_taps = {node: tap(node.value.array, function(node.value.offset), node.dtype) for node in taps_of(expr)}
    return substitute([expr], new_taps)[0]


def last_offsets(roots: Sequence[Expr]) -> dict[Expr, Shape]:
    """Return, for each node, the greatest offset among the grid's cells that it depends on, or () if there is none."""
    last: dict[Expr, Shape] = {}
    for node in topological_order(roots):
        if is_cell(node):
            last[node] = node.value.offset
        else:
            last[node] = max((last[each] for each in node.args), default=())
    return last


def order_by_loads(roots: Sequence[Expr]) -> list[Expr]:
    """Return the nodes in the order of the cells that they wait for, so that all uses of a cell follow its one load."""
    last = last_offsets(roots)
    waiting = [node for node in last if last[node]]
    return [*sorted(waiting, key=last.__getitem__), *roots]
