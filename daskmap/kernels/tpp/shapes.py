"""Checks an equation against the tiles that it is dispatched for, and finds the shape of each node."""

from collections.abc import Mapping, Sequence

import numpy as np

from daskmap.kernels.tpp.tiles import REAL_DTYPES, Batch, Tile, shape_of, tile_of
from daskmap.program.box import Shape
from daskmap.program.expr import BOOL, REDUCTIONS, Expr, substitute

MOVES = ("transpose", "vnni_pack", "pad", "gather", "scatter", "replicate", "positions")
"""The operations that place elements and do no arithmetic. "positions" numbers a tile's rows or its columns."""

_ON_ANY_DTYPE = (*MOVES, "cast", "view", "zero", "uniform", "join")
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")


class NodeShapes(dict[Expr, Shape]):
    """The rows and columns of each argument of an equation, and of each node that `infer` has seen."""

    def __init__(self, arguments: Mapping[Expr, Tile | Batch]) -> None:
        super().__init__({leaf: shape_of(tile_of(kind)) for leaf, kind in arguments.items()})
        self._arguments = arguments

    def infer(self, roots: Sequence[Expr]) -> tuple[Expr, ...]:
        """Check the formulas and record their shapes. Returns them without the nodes that do nothing."""
        if any(map(self._is_batch, roots)):
            raise TypeError("a Batch can only be multiplied, by brgemm")
        return substitute(roots, {leaf: leaf for leaf in self._arguments}, self._infer_node)

    def _is_batch(self, node: Expr) -> bool:
        return isinstance(self._arguments.get(node), Batch)

    def _infer_node(self, node: Expr) -> Expr:
        """Check a node whose arguments have their shapes. Returns it, or its argument if it does nothing."""
        if node.op == "operand":
            raise ValueError("the equation uses a tile from the dispatch of another")
        batches = sum(map(self._is_batch, node.args))
        if batches and (node.op != "gemm" or batches != 2):
            raise TypeError("a Batch can only be multiplied with another, by brgemm")
        shapes = [self[each] for each in node.args]
        if node.op == "convert":  # It only marks the cast below it as the user's own.
            return node.args[0]
        _check_dtypes(node)
        if node.op in ("gather", "scatter"):
            is_vector = min(shapes[1]) == 1
            if node.args[1] not in self._arguments or not is_vector:
                raise ValueError(f"{node.op}: the indices must be a vector that is an argument of the kernel")
        self[node] = _result_shape(node, shapes)
        reduces_nothing = node.op in REDUCTIONS and self[node] == shapes[0]
        return node.args[0] if reduces_nothing else node


def _check_dtypes(node: Expr) -> None:
    if node.op in _ON_ANY_DTYPE:
        return
    for each in node.args[1:] if node.op == "where" else node.args:
        if node.op in _LOGICAL:
            if each.dtype != BOOL:
                raise TypeError(f"{node.op} takes the results of comparisons, not {each.dtype}")
        elif each.dtype not in REAL_DTYPES or node.op.endswith("shift"):
            raise TypeError(
                f"no primitive does {node.op} on {each.dtype}; arithmetic needs a convert or dequantize first"
            )


def _result_shape(node: Expr, shapes: Sequence[Shape]) -> Shape:
    """Return a node's shape, given those of its arguments. Raises if they do not fit together."""
    if not shapes:
        return 1, 1
    rows, columns = shapes[0]
    match node.op:
        case op if op in REDUCTIONS:
            axes = node.value
            return (1 if 0 in axes else rows), (1 if 1 in axes else columns)
        case "positions":
            return (1, columns) if node.value == 1 else (rows, 1)
        case "transpose":
            return columns, rows
        case "vnni_pack":
            return -(-rows // 2), 2 * columns
        case "pad":
            (top, bottom), (left, right) = node.value
            return top + rows + bottom, left + columns + right
        case "replicate":
            if any(extent not in (1, wanted) for extent, wanted in zip(shapes[0], node.value, strict=True)):
                raise ValueError(f"replicate: shape {shapes[0]} does not broadcast to {node.value}")
            return node.value
        case "gather":
            return _gathered_shape(shapes[0], shapes[1], axis=node.value)
        case "scatter":
            values, indices, into = shapes
            wanted = _gathered_shape(into, indices, axis=node.value)
            if values != wanted:
                raise ValueError(f"scatter: these indices into {into} take shape {wanted}, not {values}")
            return into
        case "gemm":
            return _product_shape(shapes[0], shapes[1], is_vnni=node.value)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{node.op}: shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _gathered_shape(tile: Shape, indices: Shape, axis: int) -> Shape:
    rows, columns = tile
    count = max(indices)
    return (rows, count) if axis == 1 else (count, columns)


def _product_shape(a: Shape, b: Shape, is_vnni: bool) -> Shape:
    m, k = a
    b_rows, b_columns = b
    interleaved_rows = 2 if is_vnni else 1
    if b_rows != -(-k // interleaved_rows) or b_columns % interleaved_rows:
        order = " in VNNI order" if is_vnni else ""
        raise ValueError(f"gemm: cannot multiply shape {a} by {b}{order}")
    return m, b_columns // interleaved_rows
