"""Checks an equation against the tiles that it is dispatched for, and finds the shape of each node."""

from collections.abc import Mapping, Sequence

import numpy as np

from daskmap.kernels.tpp.tiles import REALS, Batch, Tile, shape_of, tile_of
from daskmap.program.box import Shape
from daskmap.program.expr import BOOL, REDUCTIONS, Expr, substitute

MOVES = ("transpose", "vnni_pack", "pad", "gather", "scatter", "replicate", "positions")

_ON_ANY_DTYPE = (*MOVES, "cast", "view", "zero", "uniform", "join")
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")


class Shapes(dict[Expr, Shape]):
    def __init__(self, arguments: Mapping[Expr, Tile | Batch]) -> None:
        super().__init__({x: shape_of(tile_of(each)) for x, each in arguments.items()})
        self._arguments = arguments

    def checked(self, roots: Sequence[Expr]) -> tuple[Expr, ...]:
        """The same formulas, without the nodes that do nothing at these shapes."""
        if any(map(self._is_batch, roots)):
            raise TypeError("a Batch can only be multiplied, by brgemm")
        return substitute(roots, {leaf: leaf for leaf in self._arguments}, self._add)

    def _is_batch(self, node: Expr) -> bool:
        return isinstance(self._arguments.get(node), Batch)

    def _add(self, node: Expr) -> Expr:
        if node.op == "operand":
            raise ValueError("the equation uses a tile from the dispatch of another")
        if (batches := sum(map(self._is_batch, node.args))) and (node.op != "gemm" or batches != 2):
            raise TypeError("a Batch can only be multiplied with another, by brgemm")
        shapes = [self[each] for each in node.args]
        if node.op == "convert":
            return node.args[0]
        _check_dtypes(node)
        if node.op in ("gather", "scatter") and (node.args[1] not in self._arguments or min(shapes[1]) > 1):
            raise ValueError(f"{node.op}: the indices must be a vector that is an argument of the kernel")
        self[node] = _shape(node, *shapes)
        return node.args[0] if node.op in REDUCTIONS and self[node] == shapes[0] else node


def _check_dtypes(node: Expr) -> None:
    args = node.args[1:] if node.op == "where" else () if node.op in _ON_ANY_DTYPE else node.args
    for each in args:
        if node.op in _LOGICAL and each.dtype != BOOL:
            raise TypeError(f"{node.op} takes the results of comparisons, not {each.dtype}")
        if node.op not in _LOGICAL and (each.dtype not in REALS or node.op.endswith("shift")):
            raise TypeError(
                f"no primitive does {node.op} on {each.dtype}; arithmetic needs a convert or dequantize first"
            )


def _shape(node: Expr, *shapes: Shape) -> Shape:
    if not shapes:
        return 1, 1
    (rows, columns), value = shapes[0], node.value
    match node.op:
        case op if op in REDUCTIONS:
            return 1 if 0 in value else rows, 1 if 1 in value else columns
        case "positions":
            return (1, columns) if value else (rows, 1)
        case "transpose":
            return columns, rows
        case "vnni_pack":
            return -(-rows // 2), 2 * columns
        case "pad":
            return rows + sum(value[0]), columns + sum(value[1])
        case "replicate" if all(n in (1, wanted) for n, wanted in zip(shapes[0], value, strict=True)):
            return value
        case "replicate":
            raise ValueError(f"replicate: shape {shapes[0]} does not broadcast to {value}")
        case "gather":
            return (rows, max(shapes[1])) if value else (max(shapes[1]), columns)
        case "scatter":
            if shapes[0] != (wanted := _shape(Expr("gather", node.dtype, (), value), shapes[2], shapes[1])):
                raise ValueError(f"scatter: these indices into {shapes[2]} take shape {wanted}, not {shapes[0]}")
            return shapes[2]
        case "gemm":
            pairs = 2 if value else 1
            if shapes[1][0] != -(-columns // pairs) or shapes[1][1] % pairs:
                raise ValueError(f"gemm: cannot multiply shape {shapes[0]} by {shapes[1]}{' in VNNI order' * value}")
            return rows, shapes[1][1] // pairs
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{node.op}: shapes {' and '.join(map(str, shapes))} do not broadcast") from None
