"""The kernel of elementwise Ops and reductions, alone or fused.

On a GPU it is always generated, since CuPy's ufuncs differ from NumPy's: they flush float32 denormals, and have other
formulas for `//` and `%`. On a CPU it is generated where that pays, and is otherwise NumPy's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from daskmap.kernels import loops
from daskmap.kernels.arrays import aligned_empty, on_gpu, permute
from daskmap.kernels.codegen.cpu import is_affordable, processor
from daskmap.kernels.loops import reference
from daskmap.kernels.loops.nest import identity
from daskmap.kernels.threads import cut, in_parallel, threads_for
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box, Shape, collapse_axes, shape_of
from daskmap.program.expr import (
    BOOL,
    FLOAT32,
    FLOAT64,
    REDUCTIONS,
    Expr,
    cast,
    complex_of,
    is_extended,
    part_dtype,
    scalar,
    store,
    topological_order,
    working_dtype,
)
from daskmap.program.op import Array

Scalar = bool | int | float | complex | np.generic

WORTH_A_KERNEL = 1 << 20
"""Elements, on a CPU. The choice never depends on what is cached, so a plan rounds alike at each run."""

_ON_BITS = ("nextafter", "spacing")
"""These depend on the format itself, and cannot be computed in a wider one."""

_POWER_SHORTCUTS = {-1.0: "reciprocal", 0.5: "sqrt", 1.0: "positive", 2.0: "square"}


@dataclass(frozen=True, slots=True)
class Formula:
    expr: Expr
    """Of NumPy's functions, and of casts. Only its root may be a reduction.

    A function's `value` has the dtypes to which NumPy converts its arguments.
    """
    operands: tuple[Axes, ...]

    def __call__(self, box: Box, *tiles: Array, scalars: Sequence[np.generic] = (), spent: int | None = None) -> Array:
        """An elementwise result may overwrite the tile numbered `spent`, which has its shape and dtype."""
        is_fold = self.expr.op in REDUCTIONS
        arrays = [
            permute(tile, axes_with(range(len(box)), axes)) for tile, axes in zip(tiles, self.operands, strict=True)
        ]
        out = None if spent is None or is_fold else arrays[spent]
        made = evaluate(self.expr, shape_of(box), arrays, scalars, out)
        return permute(made, tuple(i for i in range(len(box)) if i not in self.expr.value)) if is_fold else made


def operations(expr: Expr) -> list[Expr]:
    return [node for node in topological_order([expr]) if node.args]


def evaluate(
    expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: Sequence[np.generic] = (), out: Array | None = None
) -> Array:
    """The arrays broadcast to `shape`. A reduction at the root keeps its axes. `out` may be one of the arrays."""
    gpu = on_gpu(arrays[0])
    if not gpu and not (math.prod(shape) >= WORTH_A_KERNEL and _suits_a_cpu(expr)):
        return reference.evaluate(expr, shape, arrays, scalars, out)
    if not all(shape):
        if expr.op not in REDUCTIONS:
            return aligned_empty(shape, expr.dtype, gpu)
        fill(out := aligned_empty(collapse_axes(shape, expr.value), expr.dtype, gpu), identity(expr))
        return out

    typed = _typed(_with_power_shortcuts(expr, scalars))
    slots = _slots(scalars)
    for exponent in _signed_exponents(typed):
        if loops.fold(Expr("any", BOOL, (exponent < 0,), tuple(range(len(shape)))), arrays, slots).item():
            raise ValueError("Integers to negative integer powers are not allowed.")
    if expr.op in REDUCTIONS:
        return loops.fold(typed, arrays, slots)
    out = loops.empty_like(arrays, shape, expr.dtype) if out is None else out
    stores, arrays = (store(len(arrays), typed),), [*arrays, out]
    if gpu:
        loops.run(stores, arrays, slots)
    else:
        axis, threads = loops.outermost(out), threads_for(math.prod(shape))
        in_parallel(lambda part: loops.run(stores, cut(arrays, axis, part), slots), shape[axis], threads)
    return out


def fill(target: Array, value: complex | np.generic) -> None:
    """`target[...] = value`, with every bit of the value kept."""
    if not on_gpu(target):
        target[...] = value
    elif target.size:
        loops.run((store(0, _typed(scalar(0, target.dtype))),), [target], _slots([target.dtype.type(value)]))


def _suits_a_cpu(expr: Expr) -> bool:
    return _has_something_to_fuse(expr) and is_affordable() and processor().has_fma


@lru_cache(maxsize=1024)
def _has_something_to_fuse(expr: Expr) -> bool:
    return len(operations(expr)) > 1 and not any(is_extended(node.dtype) for node in topological_order([expr]))


def _with_power_shortcuts(expr: Expr, scalars: Sequence[np.generic]) -> Expr:
    """Compute the powers that NumPy has shortcuts for as it does. `(-inf) ** 0.5` is then NaN, as the root is."""
    exponents = {power: float(scalars[power.args[1].value].real) for power in _scalar_powers(expr)}
    shortcuts = tuple((power, exponent) for power, exponent in exponents.items() if exponent in _POWER_SHORTCUTS)
    return _replace_powers(expr, shortcuts) if shortcuts else expr


@lru_cache(maxsize=1024)
def _scalar_powers(expr: Expr) -> list[Expr]:
    """The powers of float32 or float64 whose exponent is a scalar."""
    powers = (node for node in topological_order([expr]) if node.op == "power" and node.dtype in (FLOAT32, FLOAT64))
    return [node for node in powers if node.args[1].op == "scalar"]


@lru_cache(maxsize=1024)
def _replace_powers(expr: Expr, shortcuts: tuple[tuple[Expr, float], ...]) -> Expr:
    exponents = dict(shortcuts)
    new: dict[Expr, Expr] = {}
    for node in topological_order([expr]):
        arguments = [new[each] for each in node.args]
        if node in exponents:
            new[node] = Expr(_POWER_SHORTCUTS[exponents[node]], node.dtype, (arguments[0],), (node.dtype,))
        else:
            new[node] = node.on(*arguments)
    return new[expr]


def _slots(scalars: Sequence[np.generic]) -> bytes:
    """Two slots for each, of which only a complex number fills the second."""
    pairs = ((each.real, each.imag) if each.dtype.kind == "c" else (each, each) for each in scalars)
    return b"".join(part.tobytes().ljust(8, b"\0") for pair in pairs for part in pair)


@lru_cache(maxsize=1024)
def _typed(expr: Expr) -> Expr:
    """As the generator takes it: with NumPy's conversions as casts, and half precision computed in float32."""
    new: dict[Expr, Expr] = {}
    for node in topological_order([expr]):
        arguments = [new[each] for each in node.args]
        if node.op == "operand":
            new[node] = node
        elif node.op == "scalar":
            real, imaginary = (scalar(2 * node.value + n, part_dtype(node.dtype)) for n in (0, 1))
            new[node] = complex_of(real, imaginary) if node.dtype.kind == "c" else real
        elif node.op == "cast" or node.op in REDUCTIONS:
            converted = cast(arguments[0], node.dtype)
            new[node] = converted if node.op == "cast" else node.on(converted)
        else:
            name = getattr(np, node.op).__name__  # `abs` is `absolute`.
            arguments = list(map(cast, arguments, node.value))
            if name in _ON_BITS:
                new[node] = Expr(name, node.dtype, tuple(arguments))
            else:
                widened = tuple(cast(each, working_dtype(each.dtype)) for each in arguments)
                new[node] = cast(Expr(name, working_dtype(node.dtype), widened), node.dtype)
    return new[expr]


@lru_cache(maxsize=1024)
def _signed_exponents(typed: Expr) -> list[Expr]:
    """Of integer powers, where they come from arrays. A negative scalar was refused when the formula was built."""
    powers = (node for node in topological_order([typed]) if node.op == "power" and node.dtype.kind == "i")
    return [node.args[1] for node in powers if node.args[1].varies]
