"""Traces an equation on stand-ins for its arguments, and makes a Kernel of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from daskmap.errors import check_limit
from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.codegen.functions.basics import UINT64
from daskmap.kernels.tpp.equation import Equation
from daskmap.kernels.tpp.kernel import ArgumentKind, Kernel
from daskmap.kernels.tpp.primitives import RATE
from daskmap.kernels.tpp.shapes import NodeShapes
from daskmap.kernels.tpp.tiles import BFLOAT16, REAL_DTYPES, Batch, Tile, shape_of, tile_of
from daskmap.program.expr import BOOL, FLOAT32, FLOAT64, Expr, cast, operand, scalar, topological_order
from daskmap.program.op import DType


def dispatch(function: Callable[..., Any], /, *arguments: Any, out: Any = None, **parameters: Any) -> Kernel:
    """Make a kernel for a primitive, or for an equation: a function that combines primitives and arithmetic.

    The function is called once, on stand-ins for its arguments. Code is compiled at the kernel's first call on a
    kind of device.

    A `float` argument does not widen an array's dtype. If all operands are `ml_dtypes.bfloat16`, so is the result,
    unless `convert`, `join` or `dequantize` widens it. A tile has at most 2**40 elements.

    Parameters
    ----------
    function : callable
        The primitive or the equation. It returns one tile, or a tuple of them.
    *arguments : Tile, array, Batch, float or int
        What each call of the kernel will pass. An array stands for its own `Tile`. The type `float` stands for a
        number, and the type `int` for a seed.
    out : Tile, array or tuple of them, optional
        Describes the results likewise, if they need another floating dtype, a leading dimension or a single axis.
        In a tuple, None leaves a result as it is.
    **parameters
        Constants, such as ``axis=1``, which go to the function as they are.

    Returns
    -------
    Kernel
        A callable that takes arrays and numbers such as `arguments` describes.

    Examples
    --------
    >>> def softmax(x, temperature):
    ...     powers = tpp.exp((x - tpp.reduce_max(x, axis=1)) / temperature)
    ...     return powers / tpp.reduce_sum(powers, axis=1)
    >>> kernel = tpp.dispatch(softmax, tpp.Tile((1, 4), "float64"), float)
    >>> kernel(np.ones((1, 4)), 0.7)
    array([[0.25, 0.25, 0.25, 0.25]])
    """
    kinds = [_kind_of(each, f"argument {number}") for number, each in enumerate(arguments)]
    leaves = _make_leaves(kinds)
    returned = function(*leaves, **parameters)
    returns_tuple = isinstance(returned, tuple | list)
    formulas = list(returned) if returns_tuple else [returned]
    if not formulas or not all(isinstance(each, Expr) for each in formulas):
        raise TypeError(f"an equation returns what primitives give, or a tuple of that; not {returned!r}")
    nodes = topological_order(formulas)
    check_limit("operations in one equation", len(nodes))
    outs = _list_outs(out, len(formulas), returns_tuple)

    tiles = {leaf: kind for leaf, kind in zip(leaves, kinds, strict=True) if not isinstance(kind, type)}
    shapes = NodeShapes(tiles)
    results = []
    for formula, root, wanted in zip(formulas, shapes.infer(formulas), outs, strict=True):
        results.append(_result_tile(shapes[root], _natural_dtype(formula, list(tiles)), wanted))
    converted = [cast(formula, tile.dtype) for formula, tile in zip(formulas, results, strict=True)]
    buffer_of = {leaf: leaf.value for leaf in tiles}
    equation = Equation(shapes.infer(converted), shapes, buffer_of, [*kinds, *results])
    rates = [leaves.index(node.args[0]) for node in nodes if node.value == RATE]
    return Kernel(equation, kinds, results, returns_tuple, rates)


def _kind_of(given: Any, name: str) -> ArgumentKind:
    if isinstance(given, Tile | Batch) or given is float or given is int:
        return given
    if isinstance(given, np.ndarray) or on_gpu(given):
        return Tile.of(given)
    raise TypeError(
        f"{name} must be a Tile, an array, a Batch, float or int; not {given!r}. Give constants by keyword."
    )


def _make_leaves(kinds: Sequence[ArgumentKind]) -> list[Expr]:
    """Return a stand-in for each argument. An operand has its argument's number, and scalars are counted apart."""
    leaves = []
    scalars = 0
    for number, kind in enumerate(kinds):
        if isinstance(kind, type):
            leaves.append(scalar(scalars, FLOAT64 if kind is float else UINT64))
            scalars += 1
        else:
            leaves.append(operand(number, tile_of(kind).dtype))
    return leaves


def _list_outs(out: Any, count: int, returns_tuple: bool) -> Sequence[Any]:
    """Return what `out=` asks of each of the results, which may be None."""
    if out is None:
        return [None] * count
    outs = out if returns_tuple else [out]
    if not isinstance(outs, tuple | list) or len(outs) != count:
        raise TypeError(f"the equation has {count} results, so out= takes a tuple of as many")
    return outs


def _natural_dtype(formula: Expr, leaves: Sequence[Expr]) -> DType:
    """Return a result's dtype where `out=` gives none.

    What comes from bfloat16 alone is bfloat16, though it is computed in float32. But it stays float32 if `convert`,
    `join` or `dequantize` has widened it since it was last bfloat16 or a mask.
    """
    real_inputs = {leaf.dtype for leaf in leaves if leaf.dtype in REAL_DTYPES}
    if formula.dtype != FLOAT32 or real_inputs != {BFLOAT16}:
        return formula.dtype
    narrow = {node for node in topological_order([formula]) if node.dtype in (BFLOAT16, BOOL)}
    later = topological_order([formula], narrow)
    is_widened = any(node.op in ("convert", "join") or node.dtype == np.int8 for node in later)
    return FLOAT32 if is_widened else BFLOAT16


def _result_tile(shape: Sequence[int], dtype: DType, wanted: Any) -> Tile:
    """Return the Tile of a result. Raises if `wanted`, from `out=`, cannot hold that shape and dtype."""
    if wanted is None:
        return Tile(shape, dtype)
    tile = wanted if isinstance(wanted, Tile) else Tile.of(wanted)
    if shape_of(tile) != shape:
        raise ValueError(f"out has shape {tile.shape}, and the result has {shape}")
    can_convert = tile.dtype in REAL_DTYPES and dtype in (*REAL_DTYPES, BOOL)
    if tile.dtype != dtype and not can_convert:
        raise TypeError(f"out is {tile.dtype}, and cannot take a result of {dtype}")
    return tile
