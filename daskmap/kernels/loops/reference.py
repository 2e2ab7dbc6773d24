"""Evaluates a formula by calls of NumPy, block by block, so that its temporaries stay small and in the cache."""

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
"""The most elements in a block."""

_Steps = Sequence[tuple[Expr, list[Expr]]]
"""The nodes of a formula in order, each with the nodes that it is the last to read."""


def evaluate(expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: Sequence[Any], out: Array | None) -> Array:
    """Evaluate a formula on arrays that broadcast to `shape`.

    A reduction at the root keeps its axes, with extent 1. `out` may be one of the arrays.
    """
    nodes = topological_order([expr])
    steps = list(zip(nodes, last_uses([node.args for node in nodes]), strict=True))
    # A single operation has no temporaries, so blocks would gain it nothing unless it must write to `out`.
    if math.prod(shape) <= _BLOCK or (out is None and not any(each.args for each in expr.args)):
        return np.asarray(_evaluate_block(steps, arrays, scalars))

    reduced_axes = expr.value if expr.op in REDUCTIONS else ()
    if out is None:
        out = empty_like(arrays, collapse_axes(shape, reduced_axes), expr.dtype)
    for block in _blocks(shape, memory_order(geometry_of(arrays))):
        result = _evaluate_block(steps, [_slice(each, block) for each in arrays], scalars)
        target = _slice(out, block)
        has_earlier_terms = any(block[axis].start for axis in reduced_axes)
        if has_earlier_terms:
            getattr(np, REDUCTIONS[expr.op])(target, result, out=target)
        else:
            target[...] = result
    return out


def _blocks(shape: Shape, order: Sequence[int]) -> Iterator[Slices]:
    """Cut a shape into blocks, and yield them as they lie in memory, whose axes have that order."""
    stored_shape = tuple(shape[axis] for axis in order)
    block_shape = grow_block((1,) * len(shape), stored_shape, _BLOCK)
    inverse_order = [order.index(axis) for axis in range(len(shape))]
    for block in map(slices_of, blocks(whole(stored_shape), block_shape)):
        yield tuple(block[axis] for axis in inverse_order)


def _slice(array: Array, block: Slices) -> Array:
    """Return an array's part of a block, with all of each axis along which it is broadcast."""
    key = (part if extent > 1 else slice(None) for part, extent in zip(block, array.shape, strict=True))
    return array[tuple(key)]


def _evaluate_block(steps: _Steps, arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """Run the steps on whole arrays, dropping each temporary after its last use, and return the last value."""
    values: dict[Expr, Any] = {}
    for node, dead in steps:
        arguments = [values[each] for each in node.args]
        for each in dead:
            del values[each]
        if not node.args:
            inputs = arrays if node.op == "operand" else scalars
            values[node] = inputs[node.value]
        elif node.op == "cast":
            with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
                values[node] = arguments[0].astype(node.dtype)
        elif node.op in REDUCTIONS:
            options = {"dtype": node.dtype} if node.op in ("sum", "prod") else {}
            values[node] = getattr(arguments[0], node.op)(axis=node.value, keepdims=True, **options)
        else:
            values[node] = getattr(np, node.op)(*arguments)
    return values[node]
