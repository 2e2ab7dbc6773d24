"""Evaluates a formula by calls of NumPy, block by block, so that its temporaries stay small and in the cache."""

import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from daskmap.kernels.loops import empty_like
from daskmap.kernels.loops.nest import geometry_of, memory_order
from daskmap.program.box import Shape, Slices, blocks, collapse_axes, grow_block, slices_of, whole
from daskmap.program.expr import REDUCTIONS, Expr, topological_order
from daskmap.program.lifetimes import last_uses
from daskmap.program.op import Array, DType

BLOCK = 1 << 14
"""The most elements in a block."""
_CROSSING_SIDE = 128
"""The side of a block along an axis in which another array than the largest is contiguous."""
_MAX_UNBLOCKED_BYTES = 1 << 19
"""An array of this size stays in the cache with its temporaries, and cutting it into blocks would only take time."""


class _Step(NamedTuple):
    """One node of a formula. It refers to earlier steps by their positions."""

    node: Expr
    function: Callable[..., Any] | None
    """It is None for an operand or a scalar."""
    arguments: tuple[int, ...]
    dead: tuple[int, ...]
    """The steps whose values it is the last to read."""


def evaluate(expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: Sequence[Any], out: Array | None) -> Array:
    """Evaluate a formula on arrays that broadcast to `shape`.

    A reduction at the root keeps its axes, with extent 1. `out` may be one of the arrays.
    """
    size = math.prod(shape)
    is_small = size <= BLOCK or size * _widest_itemsize(expr) <= _MAX_UNBLOCKED_BYTES
    # A single operation has no temporaries, so blocks would gain it nothing unless it must write to `out`.
    if is_small or (out is None and not any(each.args for each in expr.args)):
        return evaluate_at_once(expr, arrays, scalars)

    reduced_axes = expr.value if expr.op in REDUCTIONS else ()
    if out is None:
        out = empty_like(arrays, collapse_axes(shape, reduced_axes), expr.dtype)
    steps = _steps_of(expr)
    *earlier, root = steps
    for block in _blocks(shape, arrays):
        operands = [_slice(each, block) for each in arrays]
        target = _slice(out, block)
        if isinstance(root.function, np.ufunc):  # It can write straight into the target, which saves a copy.
            last = root._replace(function=partial(root.function, out=target))
            _evaluate_block([*earlier, last], operands, scalars)
            continue
        result = _evaluate_block(steps, operands, scalars)
        has_earlier_terms = any(block[axis].start for axis in reduced_axes)
        if has_earlier_terms:
            getattr(np, REDUCTIONS[expr.op])(target, result, out=target)
        else:
            target[...] = result
    return out


def evaluate_at_once(expr: Expr, arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """Evaluate a formula without cutting its arrays into blocks."""
    return np.asarray(_evaluate_block(_steps_of(expr), arrays, scalars))


def _blocks(shape: Shape, arrays: Sequence[Array]) -> Iterator[Slices]:
    """Cut a shape into blocks, and yield them as they lie in the memory of the largest array."""
    order = memory_order(geometry_of(arrays))
    stored_shape = tuple(shape[axis] for axis in order)
    # An array of the full size may be contiguous along another axis. NumPy is slow on it unless that side is long too.
    innermost = (memory_order(geometry_of([each]))[-1] for each in arrays if each.shape == shape)
    crossing = next((axis for axis in innermost if axis != order[-1]), None)
    least = tuple(min(shape[axis], _CROSSING_SIDE) if axis == crossing else 1 for axis in order)
    block_shape = grow_block(least, stored_shape, BLOCK)
    inverse_order = [order.index(axis) for axis in range(len(shape))]
    for block in map(slices_of, blocks(whole(stored_shape), block_shape)):
        yield tuple(block[axis] for axis in inverse_order)


def _slice(array: Array, block: Slices) -> Array:
    """Return an array's part of a block, with all of each axis along which it is broadcast."""
    key = (part if extent > 1 else slice(None) for part, extent in zip(block, array.shape, strict=True))
    return array[tuple(key)]


@lru_cache(maxsize=1024)
def _steps_of(expr: Expr) -> list[_Step]:
    """Return a step for each node of a formula, in the order in which they run."""
    nodes = topological_order([expr])
    position = {node: number for number, node in enumerate(nodes)}
    steps = []
    for node, dead in zip(nodes, last_uses([node.args for node in nodes]), strict=True):
        arguments = tuple(position[each] for each in node.args)
        function = _function_of(node) if arguments else None
        steps.append(_Step(node, function, arguments, tuple(position[each] for each in dead)))
    return steps


@lru_cache(maxsize=1024)
def _widest_itemsize(expr: Expr) -> int:
    return max(step.node.dtype.itemsize for step in _steps_of(expr))


def _function_of(node: Expr) -> Callable[..., Any]:
    """Return the function that computes a node from the values of its arguments."""
    if node.op == "cast":
        return partial(_cast, dtype=node.dtype)
    if node.op in REDUCTIONS:
        options = {"dtype": node.dtype} if node.op in ("sum", "prod") else {}
        return operator.methodcaller(node.op, axis=node.value, keepdims=True, **options)
    return getattr(np, node.op)


def _cast(array: Array, dtype: DType) -> Array:
    if array.dtype.kind != "c":
        return array.astype(dtype)
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        return array.astype(dtype)


def _evaluate_block(steps: Sequence[_Step], arrays: Sequence[Array], scalars: Sequence[Any]) -> Array:
    """Run the steps on whole arrays, dropping each temporary after its last use, and return the last value."""
    values: list[Any] = []
    for node, function, arguments, dead in steps:
        if function is None:
            inputs = arrays if node.op == "operand" else scalars
            values.append(inputs[node.value])
            continue
        values.append(function(*map(values.__getitem__, arguments)))
        for position in dead:
            values[position] = None
    return values[-1]
