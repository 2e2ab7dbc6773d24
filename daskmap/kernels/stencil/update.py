"""A stencil's formula: the new value of a cell, from the old values around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from daskmap.errors import check_limit
from daskmap.kernels.codegen.functions import expanded
from daskmap.kernels.stencil.algebra import are_alike, by_planes, fused
from daskmap.kernels.stencil.taps import GRID, Tap, moved, tap, taps_of
from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, Expr, constant, number_of, substitute, topological_order
from daskmap.program.op import DType


@dataclass(frozen=True)
class Update:
    expr: Expr
    """Its operands are Taps."""
    rank: int

    @classmethod
    def checked(cls, expr: Expr, rank: int) -> "Update":
        check_limit("operations in one stencil", len(topological_order([expr])))
        update = cls(expr, rank)
        check_limit("cells in a stencil's radius", max(update.radius))
        return update

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves first, so that pickle does not recurse down a sum of a thousand terms.
        return _from_nodes, (topological_order([self.expr]), self.rank)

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
        return expanded(fused(self.expr))[0]

    @cached_property
    def operations(self) -> int:
        """About how many instructions of arithmetic a cell takes."""
        return sum(
            8 if node.op in ("divide", "sqrt") else bool(node.args) for node in topological_order([self.primitive])
        )

    @property
    def work(self) -> float:
        """The operations, with what the loads add on a CPU."""
        return self.operations + len(self.taps) / 2

    def widened(self, plane: Shape, steps: int) -> Shape:
        """Extents along all axes but the first, with the reach of so many steps on both sides. Negative ones narrow."""
        return tuple(n + 2 * steps * radius for n, radius in zip(plane, self.radius[1:], strict=True))

    @lru_cache(maxsize=256)  # noqa: B019
    def along(self, axes: tuple[int | None, ...]) -> "Update":
        """For the same arrays with these axes, None being a new one."""
        return Update(moved(self.expr, lambda offset: (0 if a is None else offset[a] for a in axes)), len(axes))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether it is evidently the same formula with the first axis reversed, up to the order of terms."""
        return are_alike(self.expr, moved(self.expr, lambda offset: (-offset[0], *offset[1:])))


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

    return Update(by_planes(substitute([generic.expr], {}, retyped)[0]), generic.rank)
