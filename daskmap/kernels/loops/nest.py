"""Finds the loops in which formulas visit strided arrays: as few as can be, with the shortest strides innermost.

A run of the innermost loop is called a row.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from daskmap.kernels.codegen.functions import expand
from daskmap.program.box import Shape
from daskmap.program.expr import (
    FLOAT64,
    REDUCTIONS,
    Expr,
    apply,
    cast,
    constant,
    is_inexact,
    operand,
    scalar,
    topological_order,
)
from daskmap.program.op import Array

ACCESSES = ("operand", "store")
"""The operations that touch an array. The `value` of such a node is the array's number."""


class Geometry(NamedTuple):
    """The shape of an array, and its strides in bytes."""

    shape: Shape
    strides: Shape


class Loop(NamedTuple):
    """One loop over several arrays."""

    extent: int
    strides: Shape
    """Each array's stride along it, in bytes."""
    is_reduced: bool


class Stride(Enum):
    """How an array moves along the innermost loop."""

    ZERO = "zero"
    """It is broadcast, or is not used at all."""
    UNIT = "unit"
    """Its elements are contiguous."""
    ANY = "any"
    """The kernel reads the stride from its slots."""


class RowLength(Enum):
    """Roughly how long the innermost loop is. Each value is the most elements that it stands for."""

    SHORT = 128
    MEDIUM = 4096
    LONG = math.inf


@dataclass(frozen=True, slots=True)
class Nest:
    """Formulas and the outline of their loops: all that a kernel's code depends on.

    The kernel's slots are each array's address; the loops' extents and strides, as each device takes them; and the
    scalars.
    """

    stores: tuple[Expr, ...]
    reduced: tuple[bool, ...]
    """For each loop, outermost first, whether the reductions run along it."""
    inner_strides: tuple[Stride, ...]
    """For each array, how it moves along the innermost loop."""
    row_length: RowLength
    is_fold: bool
    """Whether it stores one reduction, along any loops. Otherwise any reductions run along the innermost loop."""

    @property
    def array_count(self) -> int:
        return len(self.inner_strides)

    def itemsizes(self) -> dict[int, int]:
        """Return the itemsize of each array that is read or written, by the array's number."""
        return _itemsizes(self.stores)

    def has_offsets(self) -> bool:
        """Return whether it gathers or scatters."""
        return any(map(_has_offset, topological_order(self.stores)))

    def row_invariants(self) -> set[Expr]:
        """Return the nodes that stay the same along the innermost loop."""
        invariants: set[Expr] = set()
        for node in topological_order(self.stores):
            moves = node.op in ACCESSES and self.inner_strides[node.value] is not Stride.ZERO
            if node.op in REDUCTIONS or (not moves and invariants.issuperset(node.args)):
                invariants.add(node)
        return invariants

    def passes(self) -> list[list[Expr]]:
        """Return the reductions that each pass along a row can make, given those of the passes before it."""
        depth: dict[Expr, int] = {}
        passes: dict[int, list[Expr]] = {}
        for node in topological_order(self.stores):
            depth[node] = max((depth[each] for each in node.args), default=0)
            if node.op in REDUCTIONS:
                depth[node] += 1
                passes.setdefault(depth[node], []).append(node)
        return [passes[number] for number in sorted(passes)]


def _itemsizes(stores: Sequence[Expr]) -> dict[int, int]:
    accesses = (node for node in topological_order(stores) if node.op in ACCESSES)
    return {node.value: node.dtype.itemsize for node in accesses}


def _has_offset(node: Expr) -> bool:
    if node.op == "store":
        return len(node.args) > 1  # The first argument is the value.
    return node.op == "operand" and len(node.args) > 0


def arguments_of(nodes: Sequence[Expr]) -> list[Expr]:
    """Return the arguments of all the nodes, in order. Those of a store are its value and any offset."""
    return [argument for node in nodes for argument in node.args]


def scalars_of(roots: Sequence[Expr]) -> list[Expr]:
    """Return a scalar for each slot, up to the last that the formulas use. Unused slots get a placeholder."""
    used = {node.value: node for node in topological_order(roots) if node.op == "scalar"}
    count = max(used, default=-1) + 1
    return [used.get(number, scalar(number)) for number in range(count)]


def identity(reduction: Expr) -> complex:
    """Return what a reduction gives for no terms, and so starts from."""
    dtype = reduction.dtype
    is_max = reduction.op == "max"
    if reduction.op not in ("max", "min"):
        return int(reduction.op in ("prod", "all"))
    if is_inexact(dtype):
        end = -math.inf if is_max else math.inf
        return complex(end, end) if dtype.kind == "c" else end
    if dtype.kind == "b":
        return not is_max
    return np.iinfo(dtype).min if is_max else np.iinfo(dtype).max


class Combiner(NamedTuple):
    """One step of a reduction, as a formula in the devices' own operations."""

    total: Expr
    """The placeholder for the result so far."""
    term: Expr
    """The placeholder for the next term."""
    result: Expr
    """The formula that merges those two."""
    start: Expr
    """The reduction's identity."""

    @classmethod
    def of(cls, reduction: Expr) -> "Combiner":
        dtype = reduction.dtype
        total = operand(0, dtype)
        term = operand(1, dtype)
        merged = cast(apply(REDUCTIONS[reduction.op], total, term), dtype)
        result, start = expand(merged, constant(identity(reduction), dtype))
        return cls(total, term, result, start)


def widen(reduction: Expr, is_long: bool) -> Expr:
    """Return the reduction that accumulates this one's terms. For a long sum of floats, it is in double precision."""
    if is_long and reduction.op == "sum" and is_inexact(reduction.dtype):
        return Expr("sum", np.result_type(reduction.dtype, FLOAT64))
    return reduction


def geometry_of(arrays: Sequence[Array]) -> list[Geometry]:
    """Return the shape and the strides of each array."""
    return [Geometry(each.shape, each.strides) for each in arrays]


def extents_of(views: Sequence[Geometry]) -> Shape:
    """Return the shape to which the arrays broadcast."""
    return tuple(map(max, zip(*(view.shape for view in views), strict=True)))


def memory_order(views: Sequence[Geometry]) -> list[int]:
    """Return the axes, outermost first, as they lie in the largest array. On a tie, that is the last one."""
    shape, strides = max(reversed(views), key=lambda view: math.prod(view.shape))

    def sort_key(axis: int) -> float:
        # An axis along which the array does not move goes outermost.
        return -abs(strides[axis]) if shape[axis] > 1 and strides[axis] else -math.inf

    return sorted(range(len(shape)), key=sort_key)


def loops_over(views: Sequence[Geometry], order: Sequence[int], reduced: Collection[int]) -> list[Loop]:
    """Return the loops over these axes, outermost first. There is always at least one.

    Axes of extent 1 get no loop, and neighbours that walk every array as one loop would are merged.
    """
    loops: list[Loop] = []
    extents = extents_of(views)
    for axis in order:
        if extents[axis] <= 1:
            continue
        strides = tuple(view.strides[axis] if view.shape[axis] > 1 else 0 for view in views)
        loop = Loop(extents[axis], strides, is_reduced=axis in reduced)
        if loops and _can_merge(loops[-1], loop):
            outer = loops.pop()
            loop = loop._replace(extent=outer.extent * loop.extent)
        loops.append(loop)
    return loops or [Loop(1, (0,) * len(views), is_reduced=False)]


def _can_merge(outer: Loop, inner: Loop) -> bool:
    spans = tuple(stride * inner.extent for stride in inner.strides)
    return outer.strides == spans and outer.is_reduced == inner.is_reduced


def nest_of(stores: Sequence[Expr], loops: Sequence[Loop], is_fold: bool) -> Nest:
    """Return the Nest that computes these stores in these loops, with its formulas in the devices' own operations."""
    stores = expand(*stores)
    itemsizes = _itemsizes(stores)
    inner = loops[-1]

    def classify(array: int, stride: int) -> Stride:
        if not stride or array not in itemsizes:
            return Stride.ZERO
        return Stride.UNIT if stride == itemsizes[array] else Stride.ANY

    return Nest(
        stores=stores,
        reduced=tuple(loop.is_reduced for loop in loops),
        inner_strides=tuple(classify(array, stride) for array, stride in enumerate(inner.strides)),
        row_length=next(length for length in RowLength if inner.extent <= length.value),
        is_fold=is_fold,
    )
