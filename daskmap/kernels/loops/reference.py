"""A formula as calls of NumPy, block by block, so that its temporaries stay small and in the cache."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from daskmap.kernels.loops import empty_like
from daskmap.kernels.loops.nest import geometry_of, memory_order
from daskmap.program.box import Shape, Slices, blocks, collapse_axes, grow_block, slices_of, whole
from daskmap.program.expr import REDUCTIONS, Expr, topological_order
from daskmap.program.lifetimes import last_uses
from daskmap.program.op import Array

_BLOCK = 1 << 14
"""Elements."""


def evaluate(expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: Sequence[Any], out: Array | None) -> Array:
    """The arrays broadcast to `shape`. A reduction at the root keeps its axes. `out` may be one of the arrays."""
    nodes = topological_order([expr])
    steps = list(zip(nodes, last_uses([node.args for node in nodes]), strict=True))
    if math.prod(shape) <= _BLOCK or (out is None and not any(each.args for each in expr.args)):
        return np.asarray(_whole(steps, arrays, scalars))

    axes = expr.value if expr.op in REDUCTIONS else ()
    if out is None:
        out = empty_like(arrays, collapse_axes(shape, axes), expr.dtype)
    for block in _blocks(shape, memory_order(geometry_of(arrays)), _BLOCK):
        made, target = _whole(steps, [_part(each, block) for each in arrays], scalars), _part(out, block)
        if any(block[axis].start for axis in axes):
            getattr(np, REDUCTIONS[expr.op])(target, made, out=target)
        else:
            target[...] = made
    return out


def _blocks(shape: Shape, order: Sequence[int], most: int) -> Iterator[Slices]:
    """Of at most so many elements, in the order of memory."""
    stored = tuple(shape[axis] for axis in order)
    back = [order.index(axis) for axis in range(len(shape))]
    for block in map(slices_of, blocks(whole(stored), grow_block((1,) * len(stored), stored, most))):
        yield tuple(block[axis] for axis in back)


def _part(array: Array, block: Slices) -> Array:
    return array[tuple(each if n > 1 else slice(None) for each, n in zip(block, array.shape, strict=True))]


def _whole(steps: Sequence[tuple[Expr, list[Expr]]], arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """Each step is a node, and those that it is the last to read."""
    values: dict[Expr, Any] = {}
    for node, spent in steps:
        arguments = [values[each] for each in node.args]
        for each in spent:
            del values[each]
        if not node.args:
            values[node] = (arrays if node.op == "operand" else scalars)[node.value]
        elif node.op == "cast":
            with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
                values[node] = arguments[0].astype(node.dtype)
        elif node.op in REDUCTIONS:
            options = {"dtype": node.dtype} if node.op in ("sum", "prod") else {}
            values[node] = getattr(arguments[0], node.op)(axis=node.value, keepdims=True, **options)
        else:
            values[node] = getattr(np, node.op)(*arguments)
    return values[node]
