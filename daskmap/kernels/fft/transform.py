"""What a Fourier transform computes, and the smaller transforms that it is made of."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from daskmap.program.box import Shape
from daskmap.program.expr import FLOAT64, is_inexact, part_dtype, working_dtype
from daskmap.program.op import DType


class Kind(Enum):
    """The values are the names of the functions in `scipy.fft` and `cupy.fft`."""

    FORWARD = "fftn"
    INVERSE = "ifftn"
    FROM_REAL = "rfftn"
    TO_REAL = "irfftn"

    @property
    def complex(self) -> "Kind":
        """The transform of complex numbers in the same direction."""
        return Kind.FORWARD if self in (Kind.FORWARD, Kind.FROM_REAL) else Kind.INVERSE

    @property
    def sign(self) -> int:
        """The sign of the exponent."""
        return -1 if self.complex is Kind.FORWARD else 1


@dataclass(frozen=True, slots=True)
class Transform:
    """A discrete Fourier transform along some axes. In a real one, the last of them has half of its spectrum."""

    kind: Kind
    axes: tuple[int, ...]
    lengths: Shape
    """The points along each axis. An operand that has fewer is padded with zeros."""
    norm: str

    @property
    def real_axis(self) -> int | None:
        """The axis that has half of its spectrum. It must come first on the way from real numbers, and last back."""
        return None if self.kind is self.kind.complex else self.axes[-1]

    @property
    def points(self) -> int:
        return math.prod(self.lengths)

    def length_of(self, axis: int) -> int:
        return self.lengths[self.axes.index(axis)]

    def along(self, axes: Collection[int]) -> "Transform":
        """Return the part of the transform that runs along these of its axes."""
        kept = tuple(axis for axis in self.axes if axis in axes)
        kind = self.kind if self.real_axis in axes else self.kind.complex
        return Transform(kind, kept, tuple(map(self.length_of, kept)), self.norm)

    def axis_order(self) -> list[int]:
        """Return an order in which the axes can be transformed one by one. The last axes of a tile come early."""
        others = sorted((axis for axis in self.axes if axis != self.real_axis), reverse=True)
        if self.real_axis is None:
            return others
        return [self.real_axis, *others] if self.kind is Kind.FROM_REAL else [*others, self.real_axis]

    def after_transpose(self, order: tuple[int, ...]) -> "Transform":
        """Return the same transform for an operand whose axes have been put in this order."""
        return replace(self, axes=tuple(map(order.index, self.axes)))

    def result_shape(self, shape: Shape) -> Shape:
        extents = list(shape)
        for axis, length in zip(self.axes, self.lengths, strict=True):
            is_halved = self.kind is Kind.FROM_REAL and axis == self.real_axis
            extents[axis] = length // 2 + 1 if is_halved else length
        return tuple(extents)

    def operand_dtype(self, dtype: DType) -> DType:
        """Return the dtype to which an operand is converted."""
        if self.kind is Kind.TO_REAL:
            return complex_dtype(dtype)
        return working_dtype(dtype) if is_inexact(dtype) else FLOAT64

    def result_dtype(self, dtype: DType) -> DType:
        return part_dtype(complex_dtype(dtype)) if self.kind is Kind.TO_REAL else complex_dtype(dtype)


def complex_dtype(dtype: DType) -> DType:
    """Return the dtype of the spectrum of such numbers. Half precision gives single, and integers give double."""
    return np.result_type(working_dtype(dtype), 1j)
