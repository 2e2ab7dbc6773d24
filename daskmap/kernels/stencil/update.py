"""A stencil's formula: the new value of a cell, from the old values around it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from daskmap.errors import check_limit
from daskmap.kernels.codegen.functions import expand
from daskmap.kernels.stencil.algebra import fuse_products, is_same_formula, sort_terms
from daskmap.kernels.stencil.taps import GRID, Tap, map_offsets, tap, taps_of
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, constant, constant_value, substitute, topological_order
from daskmap.program.op import DType

_SLOW_OPERATION_COST = 8
"""The instructions that a division or a square root counts as."""


@dataclass(frozen=True)
class Update:
    """The formula that gives a cell's new value, on a grid with `rank` axes."""

    expr: Expr
    """Its operands are Taps."""
    rank: int

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves first, so that pickle does not recurse down a sum of a thousand terms.
        return _from_nodes, (topological_order([self.expr]), self.rank)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @cached_property
    def taps(self) -> list[Tap]:
        """All that it reads of the grid and the coefficients."""
        return [node.value for node in taps_of(self.expr)]

    @cached_property
    def radius(self) -> Shape:
        """How far it reads along each axis, in either direction."""
        offsets = [each.offset for each in self.taps]
        return tuple(max((abs(at[axis]) for at in offsets), default=0) for axis in range(self.rank))

    @cached_property
    def primitive(self) -> Expr:
        """The formula with its products fused, in the operations that the back ends have."""
        return expand(fuse_products(self.expr))[0]

    @cached_property
    def operations(self) -> int:
        """About how many instructions of arithmetic a cell takes."""
        ops = [node.op for node in topological_order([self.primitive]) if node.args]
        return sum(_SLOW_OPERATION_COST if op in ("divide", "sqrt") else 1 for op in ops)

    @property
    def work(self) -> float:
        """The operations, plus what the loads add on a CPU."""
        return self.operations + len(self.taps) / 2

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether it is evidently the same formula with the first axis reversed, up to the order of terms."""
        mirrored = map_offsets(self.expr, lambda offset: (-offset[0], *offset[1:]))
        return is_same_formula(self.expr, mirrored)

    def widen(self, plane: Shape, steps: int) -> Shape:
        """Add the reach of so many steps to both sides of a plane, which has all axes but the first.

        Negative steps narrow it.
        """
        return tuple(n + 2 * steps * radius for n, radius in zip(plane, self.radius[1:], strict=True))

    @lru_cache(maxsize=256)  # noqa: B019
    def transpose(self, order: tuple[int | None, ...]) -> "Update":
        """Return the update of the same arrays with their axes in this order, in which None is a new axis."""

        def reorder(offset: Shape) -> Iterable[int]:
            return (0 if axis is None else offset[axis] for axis in order)

        return Update(map_offsets(self.expr, reorder), len(order))


def _from_nodes(nodes: Sequence[Expr], rank: int) -> Update:
    return Update(nodes[-1], rank)


def make_update(expr: Expr, rank: int) -> Update:
    """Return the Update of a user's formula. Raises `LimitExceeded` if that is too long or reads too far."""
    check_limit("operations in one stencil", len(topological_order([expr])))
    update = Update(expr, rank)
    check_limit("cells in a stencil's radius", max(update.radius))
    return update


def specialise(generic: Update, dtype: DType, coefficients: Mapping[int, float | int]) -> Update:
    """Convert a float64 update to `dtype`, and sort the terms of its sums.

    `coefficients` maps the number of each coefficient to a float, which becomes a constant, or to its new number.
    """

    def convert(node: Expr) -> Expr:
        if node.op == "operand":
            replacement = coefficients.get(node.value.array, GRID)
            if isinstance(replacement, float):
                return constant(replacement, dtype)
            return tap(replacement, node.value.offset, dtype)
        if node.dtype != FLOAT64:
            return node
        if node.op == "constant":
            return constant(constant_value(node), dtype)
        return Expr(node.op, dtype, node.args)

    (converted,) = substitute([generic.expr], {}, convert)
    return Update(sort_terms(converted), generic.rank)
