"""The loops in which formulas visit strided arrays: as few as can be, with the shortest strides innermost."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from daskmap.kernels.codegen.functions import expanded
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


class View(NamedTuple):
    shape: Shape
    strides: Shape
    """In bytes."""


class Loop(NamedTuple):
    extent: int
    strides: Shape
    """Of each array."""
    is_reduced: bool


class Step(Enum):
    """How an array moves along the innermost loop."""

    NONE = "none"
    UNIT = "unit"
    ANY = "any"


class Length(Enum):
    """Of the innermost loop. Each is the most elements that it stands for."""

    SHORT = 128
    MEDIUM = 4096
    LONG = math.inf


@dataclass(frozen=True, slots=True)
class Nest:
    """All that a kernel's code depends on.

    Its slots are each array's address; the loops' extents and strides, as each device takes them; and the scalars.
    """

    stores: tuple[Expr, ...]
    reduced: tuple[bool, ...]
    """For each loop, outermost first, whether the reductions run along it."""
    steps: tuple[Step, ...]
    length: Length
    is_fold: bool
    """Whether it stores one reduction, along any loops. Otherwise formulas use reductions along the innermost."""

    def itemsizes(self) -> dict[int, int]:
        """Of each array that is read or written, by its number."""
        return _itemsizes(self.stores)

    def has_offsets(self) -> bool:
        """Whether it gathers or scatters."""
        nodes = (node for node in topological_order(self.stores) if node.op in ("operand", "store"))
        return any(len(node.args) > (node.op == "store") for node in nodes)

    def per_row(self) -> set[Expr]:
        """The nodes that stay the same along the innermost loop."""
        found: set[Expr] = set()
        for node in topological_order(self.stores):
            moves = node.op in ("operand", "store") and self.steps[node.value] is not Step.NONE
            if node.op in REDUCTIONS or (not moves and found.issuperset(node.args)):
                found.add(node)
        return found

    def passes(self) -> list[list[Expr]]:
        """The reductions that each pass along a row can make, given those of the passes before it."""
        depth: dict[Expr, int] = {}
        passes: dict[int, list[Expr]] = {}
        for node in topological_order(self.stores):
            depth[node] = max((depth[each] for each in node.args), default=0) + (node.op in REDUCTIONS)
            if node.op in REDUCTIONS:
                passes.setdefault(depth[node], []).append(node)
        return [passes[number] for number in sorted(passes)]


def _itemsizes(stores: Sequence[Expr]) -> dict[int, int]:
    return {node.value: node.dtype.itemsize for node in topological_order(stores) if node.op in ("operand", "store")}


def scalars_of(roots: Sequence[Expr]) -> list[Expr]:
    """One for each slot, up to the last that is used."""
    used = {node.value: node for node in topological_order(roots) if node.op == "scalar"}
    return [used.get(number, scalar(number)) for number in range(max(used, default=-1) + 1)]


def identity(reduction: Expr) -> complex:
    """What it gives for no terms, and so starts from."""
    dtype, is_max = reduction.dtype, reduction.op == "max"
    if reduction.op not in ("max", "min"):
        return int(reduction.op in ("prod", "all"))
    if is_inexact(dtype):
        end = -math.inf if is_max else math.inf
        return complex(end, end) if dtype.kind == "c" else end
    if dtype.kind == "b":
        return not is_max
    return np.iinfo(dtype).min if is_max else np.iinfo(dtype).max


class Combiner(NamedTuple):
    """One step of a reduction."""

    total: Expr
    term: Expr
    result: Expr
    start: Expr

    @classmethod
    def of(cls, reduction: Expr) -> "Combiner":
        total, term = operand(0, reduction.dtype), operand(1, reduction.dtype)
        result = cast(apply(REDUCTIONS[reduction.op], total, term), reduction.dtype)
        return cls(total, term, *expanded(result, constant(identity(reduction), reduction.dtype)))


def widened(reduction: Expr, is_long: bool) -> Expr:
    """The reduction in which its terms are gathered. A long sum of floats is in double precision."""
    if is_long and reduction.op == "sum" and is_inexact(reduction.dtype):
        return Expr("sum", np.result_type(reduction.dtype, FLOAT64))
    return reduction


def geometry_of(arrays: Sequence[Array]) -> list[View]:
    return [View(each.shape, each.strides) for each in arrays]


def extents_of(views: Sequence[View]) -> Shape:
    return tuple(map(max, zip(*(view.shape for view in views), strict=True)))


def memory_order(views: Sequence[View]) -> list[int]:
    """The axes, outermost first, as they lie in the last of the largest arrays."""
    shape, strides = max(reversed(views), key=lambda view: math.prod(view.shape))
    return sorted(range(len(shape)), key=lambda a: -abs(strides[a]) if shape[a] > 1 and strides[a] else -math.inf)


def loops_over(views: Sequence[View], order: Sequence[int], reduced: Collection[int]) -> list[Loop]:
    """Neighbours that walk every array as one loop would are one loop."""
    loops: list[Loop] = []
    extents = extents_of(views)
    for axis in (axis for axis in order if extents[axis] > 1):
        loop = Loop(extents[axis], tuple(v.strides[axis] * (v.shape[axis] > 1) for v in views), axis in reduced)
        if loops and loops[-1][1:] == (tuple(stride * loop.extent for stride in loop.strides), loop.is_reduced):
            loop = loop._replace(extent=loops.pop().extent * loop.extent)
        loops.append(loop)
    return loops or [Loop(1, (0,) * len(views), False)]


def nest_of(stores: Sequence[Expr], loops: Sequence[Loop], is_fold: bool) -> Nest:
    stores = expanded(*stores)
    sizes, inner = _itemsizes(stores), loops[-1]

    def step(array: int, stride: int) -> Step:
        if not stride or array not in sizes:
            return Step.NONE
        return Step.UNIT if stride == sizes[array] else Step.ANY

    steps = itertools.starmap(step, enumerate(inner.strides))
    length = next(each for each in Length if inner.extent <= each.value)
    return Nest(stores, tuple(loop.is_reduced for loop in loops), tuple(steps), length, is_fold)
