"""The factors that join short transforms into a long one. Each device makes its own, as it multiplies by them.

A phase is reduced in integers, exactly, before it becomes an angle. So no factor loses accuracy as the length grows.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from daskmap.kernels.arrays import namespace_of, permute
from daskmap.kernels.formula import evaluate
from daskmap.program.access import Axes
from daskmap.program.box import Box
from daskmap.program.expr import FLOAT64, Expr, apply, cast, operand, part_dtype, scalar, where
from daskmap.program.op import Array, DType

_INT64 = np.dtype(np.int64)


class Scalars:
    """Collects the numbers that a formula reads. With those outside it, transforms of all lengths share a kernel."""

    def __init__(self) -> None:
        self.values: list[np.generic] = []

    def add(self, number: complex | np.generic, dtype: DType) -> Expr:
        self.values.append(dtype.type(number))
        return scalar(len(self.values) - 1, dtype)


@dataclass(frozen=True, slots=True)
class Twiddles:
    """`exp(sign 2πi j k / length)`, where j and k are the positions along two axes."""

    axes: tuple[int, int]
    length: int
    sign: int

    def multiply(self, box: Box, tile: Array) -> Array:
        """Multiply a tile by its factors, in place."""
        positions = [_positions(box[axis], axis, tile) for axis in self.axes]
        product = operand(1, _INT64) * operand(2, _INT64)
        scalars = Scalars()
        factor = _unit_root(product, cast(product, FLOAT64), self.sign * self.length, tile.dtype, scalars)
        expr = operand(0, tile.dtype) * cast(factor, tile.dtype)
        return evaluate(_as_ufuncs(expr), tile.shape, [tile, *positions], scalars.values, out=tile)


class Weights(Protocol):
    """A number for each position along an axis."""

    def at(self, position: Expr, dtype: DType, scalars: Scalars) -> Expr:
        """Return the weight at a position, at least as accurately as the complex dtype holds it."""


@dataclass(frozen=True, slots=True)
class Multiplicities:
    """How often each frequency of half a spectrum stands in the whole: twice, unless it is its own mirror image."""

    length: int

    def at(self, position: Expr, dtype: DType, scalars: Scalars) -> Expr:
        is_mirrored = (position > scalars.add(0, _INT64)) & (position + position < scalars.add(self.length, _INT64))
        return where(is_mirrored, scalars.add(2, FLOAT64), scalars.add(1, FLOAT64))


@dataclass(frozen=True, slots=True)
class Chirp:
    """`exp(sign πi n² / length) / length ** damping`, where n is the distance from 0 on a circle of `period` points."""

    length: int
    period: int
    sign: int
    damping: float = 0.0

    def at(self, position: Expr, dtype: DType, scalars: Scalars) -> Expr:
        distance = apply("minimum", position, scalars.add(self.period, _INT64) - position)
        estimate = cast(distance, FLOAT64) * cast(distance, FLOAT64)
        root = _unit_root(distance * distance, estimate, self.sign * 2 * self.length, dtype, scalars)
        scale = part_dtype(root.dtype).type(self.length) ** -self.damping
        return root * scalars.add(scale, root.dtype)


@dataclass(frozen=True, slots=True)
class Weigh:
    """Transposes a tile, and multiplies it by weights along an axis."""

    axes: Axes
    axis: int
    weights: Weights
    dtype: DType

    def __call__(self, box: Box, tile: Array) -> Array:
        tile = permute(tile, self.axes)
        weights = _evaluate_weights(self.weights, _positions(box[self.axis], self.axis, tile), self.dtype)
        expr = cast(operand(0, tile.dtype), self.dtype) * operand(1, self.dtype)
        return evaluate(_as_ufuncs(expr), tile.shape, [tile, weights])


@dataclass(frozen=True, slots=True)
class MakeWeights:
    """Gives the weights themselves. The tile only shows on which device."""

    weights: Weights
    dtype: DType

    def __call__(self, box: Box, tile: Array) -> Array:
        positions = namespace_of(tile).arange(box[0].start, box[0].stop, dtype=_INT64)
        return _evaluate_weights(self.weights, positions, self.dtype)


def _evaluate_weights(weights: Weights, positions: Array, dtype: DType) -> Array:
    scalars = Scalars()
    weight = weights.at(operand(0, _INT64), dtype, scalars)
    return evaluate(_as_ufuncs(cast(weight, dtype)), positions.shape, [positions], scalars.values)


def _as_ufuncs(expr: Expr) -> Expr:
    """Return a formula of operators as `evaluate` takes it, where each ufunc lists the dtypes of its arguments."""
    if not expr.args:
        return expr
    arguments = tuple(map(_as_ufuncs, expr.args))
    dtypes = None if expr.op == "cast" else tuple(each.dtype for each in arguments)
    return Expr(expr.op, expr.dtype, arguments, dtypes)


def _positions(positions: range, axis: int, tile: Array) -> Array:
    """Return the positions on the tile's device, in a shape that broadcasts along this axis of it."""
    vector = namespace_of(tile).arange(positions.start, positions.stop, dtype=_INT64)
    return vector.reshape([-1 if each == axis else 1 for each in range(tile.ndim)])


def _unit_root(power: Expr, estimate: Expr, order: int, dtype: DType, scalars: Scalars) -> Expr:
    """Return `exp(2πi power / order)`, in double precision at least.

    The power may overflow, as long as its `estimate` in floating point does not: the whole turns that are taken from it
    overflow alike.
    """
    real = np.result_type(part_dtype(dtype), FLOAT64)
    wide = np.result_type(real, 1j)
    turns = apply("rint", estimate / scalars.add(order, FLOAT64))
    remainder = power - cast(turns, _INT64) * scalars.add(order, _INT64)
    full_turn = 8 * np.arctan(real.type(1))
    angle = cast(remainder, real) * scalars.add(full_turn / order, real)
    return apply("exp", cast(angle, wide) * scalars.add(1j, wide))
