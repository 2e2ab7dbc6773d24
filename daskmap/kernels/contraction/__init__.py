"""Contracts one or two tiles as `numpy.einsum` would, by BLAS, a generated kernel, cuBLAS or cuTENSOR.

`routes.py` chooses among them. In `Contract.add_into`, the generated kernel adds to the total as it stores, and
cuBLAS's GEMM does so by alpha and beta if the total is a stack of matrices. The other routes take a further pass.
"""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.kernels.arithmetic import combine, convert, sum_along
from daskmap.kernels.arrays import address, namespace_of, permute
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.contraction.gemm import Labels
from daskmap.kernels.contraction.pair import Pair
from daskmap.kernels.contraction.small import SmallGemm, plan_small_gemm
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box
from daskmap.program.op import Array, DType

_MAX_ADDED_APART = 1 << 15
"""A small product of up to so many elements is made apart and then added, which is quicker than choosing a route."""

_Term = tuple[Array, Labels]
"""A tile whose axes all have labels of their own, and those labels."""


@dataclass(frozen=True, slots=True)
class Contract:
    """The kernel of a contraction's Op. An axis is labelled with the number of the Op's index along it."""

    operands: tuple[Axes, ...]
    output: Labels
    dtype: DType
    """The dtype in which products are formed and summed."""

    def __call__(self, box: Box, *tiles: Array) -> Array:
        if not all(box):
            shape = [len(box[index]) for index in self.output]
            return namespace_of(*tiles).zeros(shape, self.dtype)
        if small_gemm := self._plan_small(tiles):
            return small_gemm(*tiles)
        terms, output = self._simplify_all(tiles)
        if pair := self._pair(terms, output):
            product = pair.multiply()
        else:
            factors = self._broadcast(terms, output)
            product = combine("multiply", *factors) if len(factors) == 2 else factors[0]
        return permute(product, axes_with(self.output, output))

    def add_into(self, total: Array, factor: np.generic, box: Box, *tiles: Array, overwrites: bool = False) -> None:
        """Do `total += factor * self(box, *tiles)`. If it `overwrites`, it assigns, and never reads the total.

        The total has an axis for each label of `output`, at any positive strides, and shares no memory with a tile.
        It has this kernel's dtype, and so has the factor.
        """
        if not total.size:
            return
        # Routes scale each partial sum, and cuBLAS skips a product whose factor is 0. That could make or hide a NaN.
        is_regular = bool(factor) and cmath.isfinite(complex(factor))
        if not (all(box) and is_regular) or (total.size <= _MAX_ADDED_APART and self._plan_small(tiles)):
            Accumulation(total, factor, overwrites).add(self(box, *tiles))
            return
        terms, output = self._simplify_all(tiles)
        accumulation = Accumulation(permute(total, axes_with(output, self.output)), factor, overwrites)
        if pair := self._pair(terms, output):
            pair.add_into(accumulation)
        else:
            accumulation.add(*self._broadcast(terms, output))

    def _plan_small(self, tiles: Sequence[Array]) -> SmallGemm | None:
        """Return the plan for two small tiles on a CPU, or None for any others."""
        if len(tiles) != 2:
            return None
        a, b = tiles
        if not (type(a) is type(b) is np.ndarray and a.dtype == b.dtype == self.dtype):
            return None
        plan = plan_small_gemm(self.operands, self.output, (a.shape, b.shape), (a.strides, b.strides), a.itemsize)
        if plan and plan.hides_symmetry and address(a) == address(b):
            return None
        return plan

    def _simplify_all(self, tiles: Sequence[Array]) -> tuple[list[_Term], Labels]:
        """Return each tile simplified, and the labels of the output that are left in them."""
        terms = []
        for position, (tile, axes) in enumerate(zip(tiles, self.operands, strict=True)):
            others = self.operands[:position] + self.operands[position + 1 :]
            shared = set[int | None](self.output).union(*others)
            terms.append(self._simplify(tile, axes, shared))
        left = {label for _, labels in terms for label in labels}
        return terms, tuple(label for label in self.output if label in left)

    def _simplify(self, tile: Array, axes: Axes, shared: set[int | None]) -> _Term:
        """Drop a tile's axes of extent 1, take its diagonals, and sum along the labels that are not `shared`."""
        kept = {axis: label for axis, label in enumerate(axes) if label is not None and tile.shape[axis] > 1}
        tile = permute(tile, tuple(kept))
        labels = list(kept.values())
        while repeated := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(repeated[0])
            second = labels.index(repeated[0], first + 1)
            tile = tile.diagonal(0, first, second)
            # The diagonal becomes the last axis.
            del labels[second], labels[first]
            labels.append(repeated[0])
        if unshared := tuple(axis for axis, label in enumerate(labels) if label not in shared):
            tile = sum_along(tile, unshared, self.dtype)
        return tile, tuple(label for label in labels if label in shared)

    def _pair(self, terms: list[_Term], output: Labels) -> Pair | None:
        """Return the terms as a pair to contract, or None if nothing is left to sum."""
        _, first_labels = terms[0]
        if set(first_labels) <= set(output):
            return None
        return Pair(*terms[0], *terms[1], output, self.dtype)

    def _broadcast(self, terms: list[_Term], output: Labels) -> list[Array]:
        """Return the terms in this kernel's dtype, each with an axis for every label of the output."""
        return [permute(convert(tile, self.dtype), axes_with(output, labels)) for tile, labels in terms]
