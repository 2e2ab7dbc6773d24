"""Contracts one or two tiles as `numpy.einsum` would, by BLAS, a generated kernel, cuBLAS or cuTENSOR."""

from dataclasses import dataclass

import numpy as np

from daskmap.kernels import cublas
from daskmap.kernels.arithmetic import combine, convert, sum_along
from daskmap.kernels.arrays import aligned_empty, namespace_of, on_gpu, permute
from daskmap.kernels.codegen.cpu import is_affordable
from daskmap.kernels.contraction import cutensor, strided
from daskmap.kernels.contraction.gemm import Labels, Matrices, Strided, plan_gemm
from daskmap.kernels.gemm_batch import stacks
from daskmap.kernels.transpose import contiguous
from daskmap.program.access import Axes, axes_with
from daskmap.program.box import Box
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array, DType

_EINSUM_LABELS = 52


@dataclass(frozen=True, slots=True)
class Contract:
    operands: tuple[Axes, ...]
    output: Labels
    dtype: DType
    """In which products are formed and summed."""

    def __call__(self, box: Box, *tiles: Array) -> Array:
        if not all(box):
            return namespace_of(*tiles).zeros([len(box[index]) for index in self.output], self.dtype)
        terms = []
        for position, (tile, axes) in enumerate(zip(tiles, self.operands, strict=True)):
            others = (index for n, other in enumerate(self.operands) if n != position for index in other)
            terms.append(self._simplified(tile, axes, {*self.output, *others}))
        array, labels = terms[0] if len(terms) == 1 else self._product(*terms[0], *terms[1])
        return permute(convert(array, self.dtype), axes_with(self.output, labels))

    def _simplified(self, tile: Array, axes: Axes, shared: set[int | None]) -> tuple[Array, Labels]:
        """Without axes of extent 1, diagonals, or indices that it alone has."""
        kept = [(axis, index) for axis, index in enumerate(axes) if index is not None and tile.shape[axis] > 1]
        tile, labels = permute(tile, tuple(axis for axis, _ in kept)), [index for _, index in kept]
        while repeated := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(repeated[0])
            second = labels.index(repeated[0], first + 1)
            tile = tile.diagonal(0, first, second)
            labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
        if private := tuple(axis for axis, label in enumerate(labels) if label not in shared):
            tile = sum_along(tile, private, self.dtype)
        return tile, tuple(label for label in labels if label in shared)

    def _product(self, a: Array, a_labels: Labels, b: Array, b_labels: Labels) -> tuple[Array, Labels]:
        labels = tuple(dict.fromkeys(a_labels + b_labels))
        output = tuple(label for label in self.output if label in labels)
        has_sums = len(output) < len(labels)
        # Tensor cores take half precision as it is, and add up in float32.
        if not (has_sums and on_gpu(a) and a.dtype == b.dtype and working_dtype(a.dtype) == self.dtype):
            a, b = convert(a, self.dtype), convert(b, self.dtype)
        if not has_sums:
            a, b = permute(a, axes_with(output, a_labels)), permute(b, axes_with(output, b_labels))
            return combine("multiply", a, b), output
        layouts = _strided(a, a_labels), _strided(b, b_labels)
        gemm = plan_gemm(*layouts, output)
        if on_gpu(a):
            if cutensor.pays(gemm) and (out := cutensor.product(a, a_labels, b, b_labels, output)) is not None:
                return out, output
        elif is_affordable() and (stack := strided.plan_stack(*layouts, output, self.dtype)):
            return strided.product(stack, a, b), stack.labels
        elif gemm.copies_for_vectors and len(labels) <= _EINSUM_LABELS:
            lists = [[labels.index(label) for label in each] for each in (a_labels, b_labels, output)]
            return np.asarray(np.einsum(a, lists[0], b, lists[1], lists[2])), output
        if gemm.swapped:
            a, b = b, a
        left, right = _stack(a, gemm.left), _stack(b, gemm.right).swapaxes(-1, -2)
        out = aligned_empty(gemm.stacked_shape, self.dtype, on_gpu(a))
        matmul = stacks.matmul if stacks.pays(left, right, out) else cublas.matmul if on_gpu(out) else np.matmul
        matmul(left, right, out=out)
        out = out.reshape(gemm.shape)
        if pending := tuple(axis for axis, label in enumerate(gemm.labels) if label not in output):
            out = sum_along(out, pending, self.dtype)
        return out, tuple(label for label in gemm.labels if label in output)


def _strided(array: Array, labels: Labels) -> Strided:
    return Strided(labels, array.shape, tuple(stride // array.itemsize for stride in array.strides))


def _stack(array: Array, matrices: Matrices) -> Array:
    array = array.transpose(matrices.axes)
    if matrices.copy and not array.flags.c_contiguous:
        array = contiguous(array)
    array = array.reshape(matrices.shape)
    return array.swapaxes(-1, -2) if matrices.depth_first else array
