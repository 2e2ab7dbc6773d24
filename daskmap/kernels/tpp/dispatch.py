"""Traces an equation on stand-ins for its arguments, and makes a Kernel of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.codegen.functions.basics import UINT64
from daskmap.kernels.tpp.equation import Equation
from daskmap.kernels.tpp.kernel import Argument, Kernel
from daskmap.kernels.tpp.primitives import RATE
from daskmap.kernels.tpp.shapes import Shapes
from daskmap.kernels.tpp.tiles import BFLOAT16, REALS, Batch, Tile, shape_of, tile_of
from daskmap.program.expr import BOOL, FLOAT32, FLOAT64, Expr, cast, operand, scalar, topological_order
from daskmap.program.op import DType


def dispatch(function: Callable[..., Any], /, *arguments: Any, out: Any = None, **parameters: Any) -> Kernel:
    """A kernel for a primitive, or for an equation: a function that combines primitives and arithmetic.

    Each argument is a `Tile`, or an array that stands for its own; a `Batch`; `float`, for a number that each call
    gives; or `int`, for a seed. `out` describes the results likewise, if they need another dtype or leading
    dimension. `parameters` go to the function as they are. Code is compiled at the first call on a kind of device.
    """
    kinds = [_kind(each, f"argument {number}") for number, each in enumerate(arguments)]
    leaves = _leaves(kinds)
    returned = function(*leaves, **parameters)
    several = isinstance(returned, tuple | list)
    formulas = list(returned) if several else [returned]
    if not formulas or not all(isinstance(each, Expr) for each in formulas):
        raise TypeError(f"an equation returns what primitives give, or a tuple of that; not {returned!r}")
    check_limit("operations in one equation", len(topological_order(formulas)))
    outs = [None] * len(formulas) if out is None else out if several else [out]
    if not isinstance(outs, tuple | list) or len(outs) != len(formulas):
        raise TypeError(f"the equation has {len(formulas)} results, so out= takes a tuple of as many")

    tiles = {leaf: kind for leaf, kind in zip(leaves, kinds, strict=True) if not isinstance(kind, type)}
    shapes = Shapes(tiles)
    results = [
        _result(shapes[root], _natural_dtype(formula, list(tiles)), wanted)
        for formula, root, wanted in zip(formulas, shapes.checked(formulas), outs, strict=True)
    ]
    roots = shapes.checked([cast(formula, tile.dtype) for formula, tile in zip(formulas, results, strict=True)])
    equation = Equation(roots, shapes, {leaf: leaf.value for leaf in tiles}, [*kinds, *results])
    rates = [leaves.index(node.args[0]) for node in topological_order(formulas) if node.value == RATE]
    return Kernel(equation, kinds, results, several, rates)


def _kind(given: Any, name: str) -> Argument:
    if isinstance(given, Tile | Batch) or given is float or given is int:
        return given
    if isinstance(given, np.ndarray) or on_gpu(given):
        return Tile.of(given)
    raise TypeError(
        f"{name} must be a Tile, an array, a Batch, float or int; not {given!r}. Give constants by keyword."
    )


def _leaves(kinds: Sequence[Argument]) -> list[Expr]:
    leaves: list[Expr] = []
    for number, kind in enumerate(kinds):
        if isinstance(kind, type):
            leaves.append(scalar(sum(not each.varies for each in leaves), FLOAT64 if kind is float else UINT64))
        else:
            leaves.append(operand(number, tile_of(kind).dtype))
    return leaves


def _natural_dtype(formula: Expr, leaves: Sequence[Expr]) -> DType:
    """What comes from bfloat16 alone is bfloat16, though it is computed in float32."""
    if formula.dtype != FLOAT32 or {leaf.dtype for leaf in leaves if leaf.dtype in REALS} != {BFLOAT16}:
        return formula.dtype
    above = topological_order(
        [formula], {node for node in topological_order([formula]) if node.dtype in (BFLOAT16, BOOL)}
    )
    is_widened = any(node.op in ("convert", "join") or node.dtype == np.int8 for node in above)
    return FLOAT32 if is_widened else BFLOAT16


def _result(shape: Sequence[int], dtype: DType, wanted: Any) -> Tile:
    if wanted is None:
        return Tile(shape, dtype)
    tile = wanted if isinstance(wanted, Tile) else Tile.of(wanted)
    if shape_of(tile) != shape:
        raise ValueError(f"out has shape {tile.shape}, and the result has {shape}")
    if tile.dtype != dtype and not (tile.dtype in REALS and dtype in (*REALS, BOOL)):
        raise TypeError(f"out is {tile.dtype}, and cannot take a result of {dtype}")
    return tile
