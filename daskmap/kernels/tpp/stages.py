"""What each kind of stage does. Each takes the arrays that it reads, then those that it writes, and the scalars."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from daskmap.kernels import brgemm, loops
from daskmap.kernels.arrays import address, namespace_of, on_gpu
from daskmap.kernels.brgemm.product import Product
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.tpp.tiles import Blocks
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import transpose
from daskmap.program.expr import Expr, constant, operand, store
from daskmap.program.op import Array, DType

Action = Callable[[Sequence[Any], bytes], None]

_OFFSET = operand(1, np.dtype(np.int64))


def fold(reduction: Expr, arrays: Sequence[Array], scalars: bytes) -> None:
    *operands, target = arrays
    target[...] = loops.fold(reduction, operands, scalars)


class Multiply:
    def __init__(self, product: Product, scalar_bytes: int) -> None:
        self.product, self._scalar_bytes = product, scalar_bytes
        self._kernel = cache(partial(brgemm.kernel, product))

    def __reduce__(self) -> tuple[Any, ...]:
        return Multiply, (self.product, self._scalar_bytes)

    def __call__(self, arrays: Sequence[Any], scalars: bytes) -> None:
        a, b, *tiles = arrays
        gpu = on_gpu(tiles[-1])
        if not isinstance(a, Blocks):
            factors = [1, address(a), 0, address(b), 0]
        else:
            steps = [x.step if isinstance(x.step, int) else to_device(x.step, gpu) for x in (a, b)]
            a_step, b_step = [each if isinstance(each, int) else address(each) for each in steps]
            factors = [a.length, a.start, a_step, b.start, b_step]
        arguments = slots([*factors, *map(address, tiles)]) + scalars[: self._scalar_bytes]
        self._kernel(None if gpu else processor())(arguments)


def move(node: Expr, arrays: Sequence[Array], scalars: bytes) -> None:
    _MOVES[node.op](node.value, *arrays)


@cache
def _copying(dtype: DType) -> tuple[Expr]:
    return (store(1, operand(0, dtype)),)


def _copy(source: Array, target: Array) -> None:
    if target.size:
        loops.run(_copying(target.dtype), [source, target])


def _clear(target: Array) -> None:
    if target.size:
        loops.run((store(0, constant(0, target.dtype)),), [target])


def _vnni_pack(_: None, x: Array, target: Array) -> None:
    pairs = x.shape[0] // 2
    _copy(x[0::2], target[:, 0::2])
    _copy(x[1::2], target[:pairs, 1::2])
    _clear(target[pairs:, 1::2])


def _pad(widths: Sequence[Sequence[int]], x: Array, target: Array) -> None:
    (top, _), (left, _) = widths
    bottom, right = top + x.shape[0], left + x.shape[1]
    for margin in (target[:top], target[bottom:], target[top:bottom, :left], target[top:bottom, right:]):
        _clear(margin)
    _copy(x, target[top:bottom, left:right])


def _indexed(axis: int, array: Array, indices: Array) -> tuple[Array, Array]:
    """The array's first row or column, and the bytes from there to each that is indexed."""
    offsets = to_device(indices * array.strides[axis], on_gpu(array))
    return (array[:, :1], offsets[None]) if axis else (array[:1], offsets[:, None])


def _gather(axis: int, x: Array, indices: Array, target: Array) -> None:
    loops.run((store(2, operand(0, x.dtype, _OFFSET)),), [*_indexed(axis, x, indices), target])


def _scatter(axis: int, x: Array, indices: Array, into: Array, target: Array) -> None:
    if address(into) != address(target):
        _copy(into, target)
    loops.run((store(0, operand(2, x.dtype), _OFFSET),), [*_indexed(axis, target, indices), x])


def _positions(_: int, target: Array) -> None:
    target[...] = namespace_of(target).arange(target.size, dtype=target.dtype).reshape(target.shape)


_MOVES: dict[str, Callable[..., None]] = {
    "transpose": lambda _, x, target: transpose(x.T, target),
    "replicate": lambda _, x, target: _copy(x, target),
    "vnni_pack": _vnni_pack,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "positions": _positions,
}
