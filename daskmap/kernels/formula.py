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
from daskmap.kernels.codegen import SLOT_BYTES
from daskmap.kernels.codegen.cpu import can_generate, processor
from daskmap.kernels.loops import reference
from daskmap.kernels.loops.nest import identity
from daskmap.kernels.repetition import expected_calls
from daskmap.kernels.terms import added_operands, scaled_operands
from daskmap.kernels.threads import parallel_for, slice_along, threads_for
from daskmap.kernels.transpose import can_copy_in_blocks, transpose_in_parallel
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

MIN_GENERATED_SIZE = 1 << 20
"""The fewest elements for which a CPU generates a kernel.

The choice never depends on what is cached, so a plan rounds alike at each run.
"""

_MIN_TRANSPOSED_SIZE = 1 << 16
"""A smaller operand stays in the cache, in whatever order it is read."""

_FORMAT_DEPENDENT = ("nextafter", "spacing")
"""These ufuncs depend on the float's format itself, and cannot be computed in a wider one."""

_FASTER_WITH_AVX512 = ("power", "log1p", "log10")
"""With AVX-512, NumPy's own code for these in float64 gains more than a short formula does by fusion."""
_POWER_SHORTCUTS = {-1.0: "reciprocal", 0.5: "sqrt", 1.0: "positive", 2.0: "square"}


@dataclass(frozen=True, slots=True)
class Formula:
    """The kernel that evaluates a formula at each point of a box."""

    expr: Expr
    """A formula of NumPy's ufuncs and of casts. Only its root may be a reduction.

    The `value` of a ufunc's node holds the dtypes to which NumPy converts its arguments.
    """
    operands: tuple[Axes, ...]
    """For each tile, the Op's index along each of its axes."""

    def __call__(
        self, box: Box, *tiles: Array, scalars: Sequence[np.generic] = (), donated: int | None = None
    ) -> Array:
        """Compute the box. An elementwise result may overwrite tile number `donated`, which has its shape and dtype."""
        arrays = self.broadcast(len(box), tiles)
        if self.expr.op in REDUCTIONS:
            total = evaluate(self.expr, shape_of(box), arrays, scalars)
            return permute(total, tuple(index for index in range(len(box)) if index not in self.expr.value))
        size = math.prod(map(len, box))
        if size <= reference.BLOCK and size < MIN_GENERATED_SIZE and type(tiles[0]) is np.ndarray:
            return reference.evaluate_at_once(self.expr, arrays, scalars)
        out = None if donated is None else arrays[donated]
        return evaluate(self.expr, shape_of(box), arrays, scalars, out)

    def addends(self, rank: int) -> tuple[int, ...]:
        """Return the tiles that it only adds to the rest, element for element, in a box of so many indices."""
        return tuple(tile for tile in added_operands(self.expr) if self.operands[tile] == tuple(range(rank)))

    def scaled_reads(self, rank: int) -> tuple[int, ...]:
        """Return the tiles that it only scales and adds to the rest, and that have all of so many indices."""
        return tuple(tile for tile in scaled_operands(self.expr) if set(self.operands[tile]) >= set(range(rank)))

    def broadcast(self, rank: int, tiles: Sequence[Array]) -> list[Array]:
        """Return views of the tiles that have an axis for each of so many indices."""
        arrays = list(tiles)
        for position, axes in _permutations(self.operands, rank):
            arrays[position] = permute(tiles[position], axes)
        return arrays


@lru_cache(maxsize=4096)
def _permutations(operands: tuple[Axes, ...], count: int) -> list[tuple[int, Axes]]:
    """Return the position of each tile whose axes are not just so many indices in order, and its axis along each."""
    indices = tuple(range(count))
    return [(position, axes_with(indices, axes)) for position, axes in enumerate(operands) if axes != indices]


def operations(expr: Expr) -> list[Expr]:
    """Return the nodes of a formula other than its operands and scalars."""
    return [node for node in topological_order([expr]) if node.args]


def evaluate(
    expr: Expr, shape: Shape, arrays: Sequence[Array], scalars: Sequence[np.generic] = (), out: Array | None = None
) -> Array:
    """Evaluate a formula on arrays that broadcast to `shape`.

    A reduction at the root keeps its axes, with extent 1. `out` may be one of the arrays.
    """
    gpu = on_gpu(arrays[0])
    if not gpu and math.prod(shape) * expected_calls() < MIN_GENERATED_SIZE:
        return reference.evaluate(expr, shape, arrays, scalars, out)
    simplified = _with_power_shortcuts(expr, scalars)
    if not gpu and not _suits_a_cpu(simplified):
        return reference.evaluate(expr, shape, arrays, scalars, out)
    if not all(shape):
        return _evaluate_empty(expr, shape, gpu)

    lowered = _lower(simplified)
    slots = _scalar_slots(scalars)
    for exponent in _signed_exponents(lowered):
        any_negative = Expr("any", BOOL, (exponent < 0,), tuple(range(len(shape))))
        if loops.fold(any_negative, arrays, slots).item():
            raise ValueError("Integers to negative integer powers are not allowed.")
    if expr.op in REDUCTIONS:
        return loops.fold(lowered, arrays, slots)

    if out is None:
        out = loops.empty_like(arrays, shape, expr.dtype)
    stores = (store(len(arrays), lowered),)
    arrays = [*arrays, out] if gpu else [*_with_crossing_operand_in(out, arrays), out]
    if gpu:
        loops.run(stores, arrays, slots)
    else:
        axis = loops.outermost_axis(out)

        def run_part(part: slice) -> None:
            loops.run(stores, slice_along(arrays, axis, part), slots)

        parallel_for(run_part, shape[axis], threads_for(math.prod(shape)))
    return out


def _with_crossing_operand_in(out: Array, arrays: Sequence[Array]) -> Sequence[Array]:
    """Return the arrays, with `out` in place of one that is contiguous along another axis and has been copied there.

    A transpose reads whole cache lines, where the formula's loops would take one element of each.
    """
    if out.size < _MIN_TRANSPOSED_SIZE:
        return arrays
    crossing = next((n for n, array in enumerate(arrays) if can_copy_in_blocks(array, out)), None)
    if crossing is None or any(np.may_share_memory(out, array) for array in arrays):
        return arrays
    transpose_in_parallel(arrays[crossing], out)
    return [*arrays[:crossing], out, *arrays[crossing + 1 :]]


def _evaluate_empty(expr: Expr, shape: Shape, gpu: bool) -> Array:
    """Evaluate a formula over a shape without elements. A reduction of no terms gives its identity."""
    if expr.op not in REDUCTIONS:
        return aligned_empty(shape, expr.dtype, gpu)
    total = aligned_empty(collapse_axes(shape, expr.value), expr.dtype, gpu)
    fill(total, identity(expr))
    return total


def fill(target: Array, value: complex | np.generic) -> None:
    """Set `target[...] = value`, keeping every bit of the value."""
    if not on_gpu(target):
        target[...] = value
    elif target.size:
        stores = (store(0, _lower(scalar(0, target.dtype))),)
        loops.run(stores, [target], _scalar_slots([target.dtype.type(value)]))


def _suits_a_cpu(expr: Expr) -> bool:
    """Return whether a generated kernel would beat NumPy's calls, and this process and processor can run one."""
    return _gains_by_generation(expr, is_repeated=expected_calls() > 1) and can_generate() and processor().has_fma


@lru_cache(maxsize=1024)
def _gains_by_generation(expr: Expr, is_repeated: bool) -> bool:
    """Return whether the formula has operations to fuse, which the generator knows and is no slower at.

    On a chain's blocks even one operation gains, since they lie in the cache, where NumPy's loops are the limit.
    So does a sum in double precision of terms in single, which NumPy would convert in a pass of their own.
    """
    is_widening_sum = expr.op == "sum" and expr.args[0].dtype.char in "fF" and expr.dtype.char in "dD"
    if len(operations(expr)) < (1 if is_repeated or is_widening_sum else 2) or _is_faster_in_numpy(expr):
        return False
    return not any(is_extended(node.dtype) for node in topological_order([expr]))


def _is_faster_in_numpy(expr: Expr) -> bool:
    """Return whether half of the operations are among those for which NumPy has faster code on this processor."""
    nodes = operations(expr)
    faster = [node for node in nodes if node.op in _FASTER_WITH_AVX512 and node.dtype == FLOAT64]
    return 2 * len(faster) >= len(nodes) and can_generate() and processor().vector_bytes == 64


def _with_power_shortcuts(expr: Expr, scalars: Sequence[np.generic]) -> Expr:
    """Compute the powers that NumPy has shortcuts for as it does. `(-inf) ** 0.5` is then NaN, as the root is."""
    shortcuts = []
    for power in _scalar_powers(expr):
        exponent = float(scalars[power.args[1].value].real)
        if exponent in _POWER_SHORTCUTS:
            shortcuts.append((power, _POWER_SHORTCUTS[exponent]))
    return _replace_powers(expr, tuple(shortcuts)) if shortcuts else expr


@lru_cache(maxsize=1024)
def _scalar_powers(expr: Expr) -> list[Expr]:
    """Return the powers of float32 or float64 whose exponent is a scalar."""
    powers = (node for node in topological_order([expr]) if node.op == "power")
    return [node for node in powers if node.dtype in (FLOAT32, FLOAT64) and node.args[1].op == "scalar"]


@lru_cache(maxsize=1024)
def _replace_powers(expr: Expr, shortcuts: tuple[tuple[Expr, str], ...]) -> Expr:
    """Replace each of these powers by the named ufunc of its base."""
    ufuncs = dict(shortcuts)
    new: dict[Expr, Expr] = {}
    for node in topological_order([expr]):
        arguments = [new[each] for each in node.args]
        if node in ufuncs:
            new[node] = Expr(ufuncs[node], node.dtype, (arguments[0],), (node.dtype,))
        else:
            new[node] = node.with_args(*arguments)
    return new[expr]


def _scalar_slots(scalars: Sequence[np.generic]) -> bytes:
    """Pack each scalar into two slots. Only a complex number uses the second."""
    pairs = ((each.real, each.imag) if each.dtype.kind == "c" else (each, each) for each in scalars)
    return b"".join(part.tobytes().ljust(SLOT_BYTES, b"\0") for pair in pairs for part in pair)


@lru_cache(maxsize=1024)
def _lower(expr: Expr) -> Expr:
    """Return the formula as the generator takes it, with NumPy's implicit conversions as casts."""
    lowered: dict[Expr, Expr] = {}
    for node in topological_order([expr]):
        lowered[node] = _lower_node(node, [lowered[each] for each in node.args])
    return lowered[expr]


def _lower_node(node: Expr, arguments: Sequence[Expr]) -> Expr:
    """Lower one node, given its lowered arguments. Half precision is computed in float32."""
    if node.op == "operand":
        return node
    if node.op == "scalar":
        real = scalar(2 * node.value, part_dtype(node.dtype))
        imaginary = scalar(2 * node.value + 1, part_dtype(node.dtype))
        return complex_of(real, imaginary) if node.dtype.kind == "c" else real
    if node.op == "cast":
        return cast(arguments[0], node.dtype)
    if node.op in REDUCTIONS:
        return node.with_args(cast(arguments[0], node.dtype))
    ufunc = getattr(np, node.op).__name__  # This turns an alias, such as `abs`, into the ufunc's name.
    converted = tuple(map(cast, arguments, node.value))
    if ufunc in _FORMAT_DEPENDENT:
        return Expr(ufunc, node.dtype, converted)
    widened = tuple(cast(each, working_dtype(each.dtype)) for each in converted)
    return cast(Expr(ufunc, working_dtype(node.dtype), widened), node.dtype)


@lru_cache(maxsize=1024)
def _signed_exponents(lowered: Expr) -> list[Expr]:
    """Return the exponents of signed integer powers that come from arrays, and so must be checked at each call.

    A negative scalar was refused when the formula was built.
    """
    powers = (node for node in topological_order([lowered]) if node.op == "power")
    return [node.args[1] for node in powers if node.dtype.kind == "i" and node.args[1].varies]
