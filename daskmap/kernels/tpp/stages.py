"""Runs the stages of an equation that are not plain loops: reductions across rows, products and moves."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from daskmap.kernels import brgemm, loops
from daskmap.kernels.arrays import address, namespace_of, on_gpu
from daskmap.kernels.brgemm.product import Product
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.tpp.tiles import BatchArgument
from daskmap.kernels.transfer import to_device
from daskmap.kernels.transpose import transpose
from daskmap.program.expr import Expr, constant, operand, store
from daskmap.program.op import Array, DType

StageFunction = Callable[[Sequence[Any], bytes], None]
"""Takes the arrays that a stage reads followed by those that it writes, and then the slots of the call's scalars."""

_OFFSET = operand(1, np.dtype(np.int64))
"""The operand that holds the byte offsets in a gather or a scatter."""


def fold(reduction: Expr, arrays: Sequence[Array], scalars: bytes) -> None:
    """Compute a reduction across rows into the last of the arrays."""
    *operands, target = arrays
    target[...] = loops.fold(reduction, operands, scalars)


class Multiply:
    """The function of a stage that is a batch-reduce GEMM. It keeps a kernel for each kind of device."""

    def __init__(self, product: Product, scalar_bytes: int) -> None:
        self.product = product
        self._scalar_bytes = scalar_bytes
        self._kernel_for = cache(partial(brgemm.load_kernel, product))

    def __reduce__(self) -> tuple[Any, ...]:
        return Multiply, (self.product, self._scalar_bytes)

    def __call__(self, arrays: Sequence[Any], scalars: bytes) -> None:
        a, b, *tiles = arrays
        gpu = on_gpu(tiles[-1])
        if isinstance(a, BatchArgument):
            # Tables of offsets go to the device, and these names keep them alive through the call.
            a_step = a.step if isinstance(a.step, int) else to_device(a.step, gpu)
            b_step = b.step if isinstance(b.step, int) else to_device(b.step, gpu)
            a_slot = a_step if isinstance(a_step, int) else address(a_step)
            b_slot = b_step if isinstance(b_step, int) else address(b_step)
            operand_slots = [a.length, a.start, a_slot, b.start, b_slot]
        else:  # Plain tiles are batches of one.
            operand_slots = [1, address(a), 0, address(b), 0]
        kernel = self._kernel_for(None if gpu else processor())
        kernel(slots([*operand_slots, *map(address, tiles)]) + scalars[: self._scalar_bytes])


def move(node: Expr, arrays: Sequence[Array], scalars: bytes) -> None:
    """Do the move that the node names, into the last of the arrays."""
    _MOVES[node.op](node.value, *arrays)


@cache
def _copy_formula(dtype: DType) -> tuple[Expr]:
    return (store(1, operand(0, dtype)),)


def _copy(source: Array, target: Array) -> None:
    if target.size:
        loops.run(_copy_formula(target.dtype), [source, target])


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
    bottom = top + x.shape[0]
    right = left + x.shape[1]
    middle = target[top:bottom]
    for margin in (target[:top], target[bottom:], middle[:, :left], middle[:, right:]):
        _clear(margin)
    _copy(x, middle[:, left:right])


def _base_and_offsets(axis: int, array: Array, indices: Array) -> tuple[Array, Array]:
    """Return the array's first row or column, and the bytes from there to each one that the indices pick."""
    offsets = to_device(indices * array.strides[axis], on_gpu(array))
    return (array[:, :1], offsets[None]) if axis else (array[:1], offsets[:, None])


def _gather(axis: int, x: Array, indices: Array, target: Array) -> None:
    base, offsets = _base_and_offsets(axis, x, indices)
    formula = store(2, operand(0, x.dtype, _OFFSET))
    loops.run((formula,), [base, offsets, target])


def _scatter(axis: int, x: Array, indices: Array, into: Array, target: Array) -> None:
    if address(into) != address(target):
        _copy(into, target)
    base, offsets = _base_and_offsets(axis, target, indices)
    formula = store(0, operand(2, x.dtype), _OFFSET)
    loops.run((formula,), [base, offsets, x])


def _write_positions(_: int, target: Array) -> None:
    target[...] = namespace_of(target).arange(target.size, dtype=target.dtype).reshape(target.shape)


_MOVES: dict[str, Callable[..., None]] = {
    "transpose": lambda _, x, target: transpose(x.T, target),
    "replicate": lambda _, x, target: _copy(x, target),
    "vnni_pack": _vnni_pack,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "positions": _write_positions,
}
"""The function of each move. It takes the node's value, the arrays that it reads, and the one that it writes."""
