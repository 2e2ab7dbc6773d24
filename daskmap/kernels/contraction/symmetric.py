"""Multiplies a tile by its own transpose in half the flops: SYRK makes one triangle, which is then mirrored.

`gemm.py` defines runs and the kinds of label.
"""

from functools import lru_cache

import numpy as np

from daskmap.kernels.arrays import aligned_empty, on_gpu
from daskmap.kernels.contraction.gemm import Labels, StridedOperand, plan_matricization
from daskmap.kernels.cublas import multiply_by_transpose
from daskmap.program.op import Array


@lru_cache(maxsize=4096)
def twin_labels(a: StridedOperand, b: StridedOperand) -> Labels | None:
    """Return the label that `b` gives each axis of `a`, or None unless they are one layout with its axes permuted."""
    a_axes = sorted(zip(a.strides, a.shape, a.labels, strict=True))
    b_axes = sorted(zip(b.strides, b.shape, b.labels, strict=True))
    if [axis[:2] for axis in a_axes] != [axis[:2] for axis in b_axes]:
        return None
    twins = {a_label: b_label for (*_, a_label), (*_, b_label) in zip(a_axes, b_axes, strict=True)}
    return tuple(twins[label] for label in a.labels)


def is_symmetric(labels: Labels, twins: Labels) -> bool:
    """Return whether a tile with these labels, times itself with those, is a matrix times its transpose."""
    pairs = zip(labels, twins, strict=True)
    return labels != twins and all(label == twin or label not in twins for label, twin in pairs)


def multiply(tile: Array, labels: Labels, twins: Labels, output: Labels) -> tuple[Array, Labels]:
    """Return the symmetric product of a tile with itself, and its labels. The tile is copied at most once."""
    if output[-1] in labels and output[-1] not in twins:
        # Either factor can come first. This way the result's last index is innermost.
        labels, twins = twins, labels
    operand = StridedOperand.of(tile, labels)
    batch = operand.outermost_first(set(twins) & set(output))
    depth = operand.outermost_first(set(labels) - set(output))
    rows = operand.outermost_first(set(labels) - set(twins))
    columns = tuple(twins[labels.index(label)] for label in rows)

    is_matrix = len(operand.runs(rows)) == len(operand.runs(depth)) == 1 and min(operand.strides) > 0
    is_in_place = is_matrix and 1 in (operand.stride(rows[-1]), operand.stride(depth[-1]))
    stack = plan_matricization(operand, batch, rows, depth, needs_copy=not is_in_place).apply(tile)
    out = aligned_empty((*stack.shape[:-1], stack.shape[-2]), tile.dtype, on_gpu(tile))
    if on_gpu(tile):
        multiply_by_transpose(stack, out)
    else:
        # NumPy calls SYRK when it sees one buffer as a matrix and as its transpose.
        np.matmul(stack, stack.mT, out=out)
    shape = [operand.extent((label,)) for label in batch + rows + rows]
    return out.reshape(shape), batch + rows + columns
