"""Scans: running sums, products and extrema along an axis.

A scan has two routes. One keeps the axis whole, and cuts the others. The other takes the total of each block of the
axis, and scans those totals. Any part of the axis can then be scanned on its own, from the total before it.

The first suits a tensor that lies whole along the axis. The second, with blocks of about √n elements, reads the tensor
twice and moves about 1/√n of it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from daskmap.kernels.operators import reduction_of
from daskmap.kernels.scan import BlockTotals, Scan
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.elementwise import astype
from daskmap.program.access import Access
from daskmap.program.expr import FLOAT32, FLOAT64, working_dtype
from daskmap.program.op import DType, Op, Role, Write, make_indices
from daskmap.program.spans import Affine, Blocks, Lead, PreviousBlock, Span
from daskmap.program.values import Algorithm, Value, View, result

_FLOPS = 8.0
"""One step of a scan takes as long as this many flops of GEMM."""
_LEAST_CUT_EXTENT = 4
_FEW_LINES = 16
_LARGE_BYTES = 1 << 26
"""A tensor of so many bytes, and of fewer lines along its axis, is most likely cut along that."""
_LIKELY_PARTS = 48
"""An axis that lies cut evenly most likely lies in a divisor of so many parts."""
_SEARCHED_LENGTHS = 1 << 14
_WIDER = {FLOAT32: FLOAT64, np.dtype("complex64"): np.dtype("complex128")}


def scan(operator: str, view: View, axis: int, dtype: DType) -> View:
    """Return the running results of an operator along an axis, in this dtype. `kernels.operators` names operators."""
    if not np.can_cast(view.dtype, dtype):
        view = astype(view, dtype)
    stored_axis = view.axes[axis]
    if stored_axis is None or view.shape[axis] == 1 or not all(view.shape):
        return astype(view, dtype)
    working = working_dtype(dtype)
    total_dtype = _WIDER.get(working, working) if operator == "add" else working
    kernel = Scan(operator, stored_axis, working, total_dtype)
    (scanned,) = by_best_algorithm(_Routes(kernel), View.of(view.value))
    return astype(scanned.select(view.axes), dtype)


@dataclass(frozen=True, slots=True)
class _Routes:
    """The ways to run one scan."""

    kernel: Scan

    def algorithms(self, *operands: View) -> list[Algorithm]:
        kernel = self.kernel
        value = operands[0].value
        extent = value.shape[kernel.axis]
        line_bytes = extent * (value.dtype.itemsize + kernel.dtype.itemsize)
        lines = math.prod(value.shape) // extent
        whole = Algorithm(lambda: [_scan_whole(kernel, value)], line_bytes, most_devices=lines)
        if extent < _LEAST_CUT_EXTENT:
            return [whole]
        # Only the mapper knows which axes the operand lies cut along.
        by_blocks = Algorithm(lambda: [_scan_by_blocks(kernel, value)], most_devices=lines * extent, is_rival=True)
        if lines < _FEW_LINES and lines * line_bytes > _LARGE_BYTES:
            return [by_blocks, replace(whole, is_rival=True)]  # A long program takes the first without a trial.
        return [whole, by_blocks]


def _scan_whole(kernel: Scan, value: Value) -> View:
    """Return the scan as one Op that never cuts its axis."""
    axes = tuple(range(len(value.shape)))
    roles = [Role.WHOLE if axis == kernel.axis else Role.PARALLEL for axis in axes]
    op = Op(
        label="scan",
        indices=make_indices(value.shape, roles),
        reads=(Access.along(axes),),
        writes=(Write(axes, kernel.dtype),),
        kernel=kernel,
        flops=_FLOPS,
        counted_flops=1,
        workspace=(math.ceil(2 * kernel.total_dtype.itemsize / value.shape[kernel.axis]),),
    )
    return result(op, value)


def _scan_by_blocks(kernel: Scan, value: Value) -> View:
    """Return the scan as three Ops, of which only the small one in the middle has an axis that stays whole."""
    rank = len(value.shape)
    length = _block_length(value.shape[kernel.axis])
    totals = _block_totals(kernel, value, length)
    prefixes = _scan_whole(Scan(kernel.operator, kernel.axis, totals.dtype, totals.dtype), totals)
    total_bytes = kernel.total_dtype.itemsize
    op = Op(
        label="scan",
        indices=make_indices(value.shape),
        reads=(
            Access.along(range(rank)),
            _reading(PreviousBlock(kernel.axis, length), rank),
            _reading(Lead(kernel.axis, length), rank),
        ),
        writes=(Write(tuple(range(rank)), kernel.dtype),),
        kernel=kernel,
        flops=_FLOPS,
        counted_flops=1,
        workspace=(0, 3 * total_bytes, _totalling_bytes(kernel)),
    )
    return result(op, value, prefixes.value, value)


def _block_totals(kernel: Scan, value: Value, length: int) -> Value:
    """Return the total of each full block."""
    shape = list(value.shape)
    shape[kernel.axis] //= length
    op = Op(
        label="block totals",
        indices=make_indices(shape),
        reads=(_reading(Blocks(kernel.axis, length), len(shape)),),
        writes=(Write(tuple(range(len(shape))), kernel.total_dtype),),
        kernel=BlockTotals(kernel.operator, kernel.axis, length, kernel.total_dtype),
        flops=length,
        workspace=(_totalling_bytes(kernel), kernel.total_dtype.itemsize),
    )
    return result(op, value).value


def _totalling_bytes(kernel: Scan) -> int:
    """Return the workspace of a total, for each element. An operator that has no reduction is scanned for it."""
    return 0 if reduction_of(kernel.operator) else kernel.total_dtype.itemsize


def _reading(span: Span, rank: int) -> Access:
    """Return the access that has this span along its index's axis, and reads the other axes as they lie."""
    return Access(tuple(span if axis in span.indices else Affine(axis) for axis in range(rank)))


def _block_length(extent: int) -> int:
    """Return a length near the extent's root. If it can be, it is one with which even cuts fall between blocks."""
    root = math.isqrt(extent)
    lengths = np.arange(
        max(root // 2, root - _SEARCHED_LENGTHS, 2), min(2 * root, extent // 2, root + _SEARCHED_LENGTHS) + 1
    )
    aligned_parts = np.where(extent % lengths, 0, np.gcd(extent // lengths, _LIKELY_PARTS))
    best = lengths[aligned_parts == aligned_parts.max()]
    return int(best[np.abs(best - root).argmin()])
