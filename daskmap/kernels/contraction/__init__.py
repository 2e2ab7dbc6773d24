"""Contracts one or two tiles as `numpy.einsum` would, by BLAS, a generated kernel, cuBLAS or cuTENSOR."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels import cublas
from daskmap.kernels.arithmetic import combine, convert, sum_along
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.codegen.cpu import can_generate
from daskmap.kernels.contraction import cutensor, strided
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.contraction.gemm import GemmPlan, Labels, Matricization, StridedOperand, plan_gemm
from daskmap.kernels.contraction.small import plan_small_gemm
from daskmap.kernels.gemm_batch import stacks
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array, DType

_MAX_EINSUM_LABELS = 52
"""`numpy.einsum` has a label for each letter, in either case."""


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
        if len(tiles) == 2:
            a, b = tiles
            if type(a) is type(b) is np.ndarray and a.dtype == b.dtype == self.dtype:
                shapes = (a.shape, b.shape)
                strides = (a.strides, b.strides)
                if gemm := plan_small_gemm(self.operands, self.output, shapes, strides, a.itemsize):
                    return gemm(a, b)
        terms = []
        for position, (tile, axes) in enumerate(zip(tiles, self.operands, strict=True)):
            others = self.operands[:position] + self.operands[position + 1 :]
            shared = set[int | None](self.output).union(*others)
            terms.append(self._simplify(tile, axes, shared))
        array, labels = terms[0] if len(terms) == 1 else self._multiply(*terms[0], *terms[1])
        return permute(convert(array, self.dtype), axes_with(self.output, labels))

    def add_into(self, total: Array, factor: np.generic, box: Box, *tiles: Array, overwrites: bool = False) -> None:
        """Do `total += factor * self(box, *tiles)`. If it `overwrites`, it assigns, and never reads the total.

        The total has an axis for each label of `output`, at any positive strides, and shares no memory with a tile.
        It has this kernel's dtype, and so has the factor.
        """
        if total.size:
            Accumulation(total, factor, overwrites).add(self(box, *tiles))

    def _simplify(self, tile: Array, axes: Axes, shared: set[int | None]) -> tuple[Array, Labels]:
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

    def _multiply(self, a: Array, a_labels: Labels, b: Array, b_labels: Labels) -> tuple[Array, Labels]:
        """Contract two simplified tiles by the routine that suits them. Returns the result and its labels."""
        labels = tuple(dict.fromkeys(a_labels + b_labels))
        output = tuple(label for label in self.output if label in labels)
        has_sums = len(output) < len(labels)
        # Tensor cores take half precision as it is, and add up in float32.
        is_gpu_gemm = has_sums and on_gpu(a)
        if not (is_gpu_gemm and a.dtype == b.dtype and working_dtype(a.dtype) == self.dtype):
            a = convert(a, self.dtype)
            b = convert(b, self.dtype)
        if not has_sums:
            a = permute(a, axes_with(output, a_labels))
            b = permute(b, axes_with(output, b_labels))
            return combine("multiply", a, b), output

        a_layout = _describe(a, a_labels)
        b_layout = _describe(b, b_labels)
        gemm = plan_gemm(a_layout, b_layout, output)
        if on_gpu(a):
            if cutensor.is_preferred(gemm):
                out = cutensor.contract(a, a_labels, b, b_labels, output)
                if out is not None:
                    return out, output
            return self._run_gemm(gemm, a, b, output)
        if can_generate():
            stack = strided.plan_stack(a_layout, b_layout, output, self.dtype)
            if stack:
                return strided.contract(stack, a, b), stack.labels
        if gemm.has_wasteful_copy and len(labels) <= _MAX_EINSUM_LABELS:
            a_axes = [labels.index(label) for label in a_labels]
            b_axes = [labels.index(label) for label in b_labels]
            out_axes = [labels.index(label) for label in output]
            return np.asarray(np.einsum(a, a_axes, b, b_axes, out_axes)), output
        return self._run_gemm(gemm, a, b, output)

    def _run_gemm(self, gemm: GemmPlan, a: Array, b: Array, output: Labels) -> tuple[Array, Labels]:
        if gemm.is_swapped:
            a, b = b, a
        left = _matricize(a, gemm.left)
        right = _matricize(b, gemm.right).swapaxes(-1, -2)
        out = aligned_empty(gemm.stacked_shape, self.dtype, on_gpu(a))
        if stacks.is_preferred(left, right, out):
            stacks.matmul(left, right, out)
        elif on_gpu(out):
            cublas.matmul(left, right, out=out)
        else:
            np.matmul(left, right, out=out)
        out = out.reshape(gemm.shape)
        if unsummed := tuple(axis for axis, label in enumerate(gemm.labels) if label not in output):
            out = sum_along(out, unsummed, self.dtype)
        return out, tuple(label for label in gemm.labels if label in output)


def _describe(array: Array, labels: Labels) -> StridedOperand:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return StridedOperand(labels, array.shape, strides)


def _matricize(array: Array, how: Matricization) -> Array:
    """Return the array as a stack of matrices whose last axis is the summed one."""
    array = array.transpose(how.axes)
    if how.needs_copy and not array.flags.c_contiguous:
        array = contiguous_copy(array)
    array = array.reshape(how.shape)
    return array.swapaxes(-1, -2) if how.is_depth_first else array
