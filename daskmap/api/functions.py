"""NumPy's functions, lazily. Each takes Tensors, and anything that `asarray` does."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import optional_dtype, refuse_out
from daskmap.api.creation import asarray
from daskmap.api.sparse import common_dtype, contracted, operand_of
from daskmap.api.tensor import Tensor, TensorLike, mapped, view_of
from daskmap.ops import movement, subscripts
from daskmap.ops.networks import matmul_network, tensordot_network
from daskmap.words import counted

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


def einsum(
    *operands: Any,
    out: None = None,
    dtype: DTypeLike | None = None,
    order: str = "K",
    casting: Casting = "safe",
    optimize: Any = True,
) -> Tensor:
    """`numpy.einsum`, in either of its forms, with any number of indices.

    By default the mapper picks among the best few contraction orders. `optimize` may instead be a path or an
    optimiser of NumPy's or opt_einsum's. `order` has no effect: a lazy result has no order in memory.

    One operand may be sparse. `optimize` then has no effect either.
    """
    refuse_out(out, "einsum")
    if len(operands) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    if isinstance(operands[0], str):
        views = [operand_of(operand) for operand in operands[1:]]
        network = subscripts.parse(operands[0], tuple(view.shape for view in views))
    else:
        views = [operand_of(operand) for operand in operands[:-1:2]]
        output = operands[-1] if len(operands) % 2 else None
        network = subscripts.parse_lists(operands[1::2], output, [view.shape for view in views])
    target = optional_dtype(dtype)
    target = common_dtype(views) if target is None else target
    for position, view in enumerate(views):
        if not np.can_cast(view.dtype, target, casting):
            raise TypeError(f"einsum: operand {position} cannot be cast from {view.dtype} to {target} under {casting=}")
    return contracted(network, views, target, optimize)


def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """`numpy.tensordot`."""
    left, right = operand_of(a), operand_of(b)
    return contracted(tensordot_network(left.shape, right.shape, axes), [left, right])


def matmul(a: TensorLike, b: TensorLike, /, out: None = None) -> Tensor:
    """`numpy.matmul`."""
    refuse_out(out, "matmul")
    left, right = operand_of(a), operand_of(b)
    return contracted(matmul_network(left.shape, right.shape), [left, right])


def transpose(a: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """`numpy.transpose`. It moves no data."""
    return asarray(a).transpose(axes)


def reshape(a: TensorLike, /, shape: int | Sequence[int], order: str = "C") -> Tensor:
    """`numpy.reshape`."""
    return asarray(a).reshape(shape, order=order)


def roll(a: TensorLike, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """`numpy.roll`."""
    return Tensor(movement.roll(view_of(a), shift, axis))


def where(condition: TensorLike, x: TensorLike, y: TensorLike, /) -> Tensor:
    """`numpy.where`, in its form with three arguments."""
    # CuPy takes no scalar for the condition.
    return mapped("where", np.asarray(condition) if np.isscalar(condition) else condition, x, y)


def conj(x: TensorLike, /) -> Tensor:
    """`numpy.conj`."""
    return asarray(x).conj()


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`."
    return function


def _reduction(name: str) -> Callable[..., Tensor]:
    def function(a: TensorLike, *arguments: Any, **keywords: Any) -> Tensor:
        return getattr(asarray(a), name)(*arguments, **keywords)

    return _named(function, name)


def ufunc(name: str) -> Callable[..., Tensor]:
    def function(*arguments: TensorLike, out: None = None) -> Tensor:
        refuse_out(out, name)
        if len(arguments) != (count := getattr(np, name).nin):
            raise TypeError(f"{name} takes {counted(count, 'argument')}, but {len(arguments)} were given")
        return mapped(name, *arguments)

    return _named(function, name)


sum, prod, mean, var, std = map(_reduction, ("sum", "prod", "mean", "var", "std"))
max, min, any, all = map(_reduction, ("max", "min", "any", "all"))
abs, sign, square, sqrt, exp, log = map(ufunc, ("abs", "sign", "square", "sqrt", "exp", "log"))
sin, cos, tanh, maximum, minimum = map(ufunc, ("sin", "cos", "tanh", "maximum", "minimum"))
