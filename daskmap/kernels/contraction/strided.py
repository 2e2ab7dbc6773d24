"""Runs thin contractions on a CPU by batch-reduce GEMM, which reads the larger operand in place at any strides.

BLAS repacks both operands and passes over the result twice, which is most of the work when one side of the product
is short. Here the smaller operand is packed into panels that stay in the cache, the larger is read once, and the
result is written once. `gemm.py` defines runs and the kinds of label.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from daskmap.kernels import brgemm
from daskmap.kernels.arrays import address, aligned_empty
from daskmap.kernels.brgemm.product import MIN_STACK_ROWS, OperandLayout, Product, total_leaf
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.contraction.gemm import Labels, StridedOperand
from daskmap.kernels.threads import parallel_for, threads_for
from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.expr import FLOAT32, FLOAT64, store
from daskmap.program.op import Array, DType

MIN_ELEMENTS = 1 << 20
"""The fewest elements, in the larger operand and the result together, that repay a generated kernel."""

_MAX_PANEL_BYTES = 1 << 19
_MAX_THIN_SIDE = 256
"""A product with more columns than this, and also more terms in each sum, repays BLAS's packing."""
_MIN_COLUMNS = 4
_MIN_SIZE_RATIO = 4
"""How much larger one of two batched operands must be. Packing one of nearly equal size costs more than it saves."""
_MIN_PRODUCT_ELEMENTS = 512
"""The fewest elements that one product reads and writes, which keeps the table of products small."""
_MAX_ROWS = 4096
"""The most rows of one product, so that threads can share a tall matrix."""


@dataclass(frozen=True, slots=True)
class StackPlan:
    """A contraction as a stack of products, with `rows` from the large operand and `columns` from the small one."""

    large: StridedOperand
    small: StridedOperand
    is_swapped: bool
    """Whether the second operand is the large one."""
    loops: Labels
    rows: Labels
    columns: Labels
    depth: Labels

    @property
    def labels(self) -> Labels:
        """The labels of the result's axes."""
        return self.loops + self.rows + self.columns


@lru_cache(maxsize=4096)
def plan_stack(a: StridedOperand, b: StridedOperand, output: Labels, dtype: DType) -> StackPlan | None:
    """Return a plan for operands such as `plan_gemm` takes, or None where BLAS does better."""
    is_swapped = b.size > a.size
    large, small = (b, a) if is_swapped else (a, b)
    depth = large.outermost_first(set(large.labels) - set(output))
    batch = large.outermost_first(set(large.labels) & set(small.labels) & set(output))
    large_free = large.free_labels(small)
    small_free = small.free_labels(large)
    k = large.extent(depth)
    width = small.extent(small_free)
    result_size = large.extent(batch + large_free) * width
    if dtype not in (FLOAT32, FLOAT64) or large.size + result_size < MIN_ELEMENTS:
        return None
    if min(k, width) > _MAX_THIN_SIDE or (batch and _MIN_SIZE_RATIO * small.size > large.size):
        return None

    # The columns are as many of the innermost axes as fit in a panel.
    columns = small_free
    while columns and k * small.extent(columns) * dtype.itemsize > _MAX_PANEL_BYTES:
        columns = columns[1:]
    long_runs = [run for run in large.runs(large_free) if large.extent(run) >= MIN_STACK_ROWS]
    if not long_runs:
        return None
    rows = long_runs[-1]
    m = large.extent(rows)
    n = small.extent(columns)
    if n < _MIN_COLUMNS or m * (k + n) < _MIN_PRODUCT_ELEMENTS:
        return None
    loops = tuple(label for label in batch + small_free + large_free if label not in rows + columns)
    return StackPlan(large, small, is_swapped, loops, rows, columns, depth)


def contract(plan: StackPlan, a: Array, b: Array) -> Array:
    """Return the contraction of the two operands, with the axes of `plan.labels`."""
    large, small = (b, a) if plan.is_swapped else (a, b)
    itemsize = large.itemsize
    panel_loops = tuple(label for label in plan.loops if label in plan.small.labels)
    panel_labels = panel_loops + plan.depth + plan.columns
    panels = contiguous_copy(small.transpose([plan.small.labels.index(label) for label in panel_labels]))
    extents = dict(zip(plan.large.labels + panel_labels, large.shape + panels.shape, strict=True))
    out = aligned_empty([extents[label] for label in plan.labels], large.dtype)

    def offsets_along(labels: Labels, array: Array, array_labels: Labels, innermost: Array = 0) -> Array:
        """Return the array's byte offset at each combination of these labels, plus each offset in `innermost`."""
        strides = dict(zip(array_labels, array.strides, strict=True))
        steps = [np.arange(extents[label]) * strides.get(label, 0) for label in labels]
        return np.ravel(reduce(np.add.outer, [*steps, innermost]))

    # The innermost run of summed axes is the k of each block, and the other runs make the batch that is reduced.
    *outer_runs, inner_run = plan.large.runs(plan.depth)
    block_offsets = offsets_along(tuple(itertools.chain(*outer_runs)), large, plan.large.labels)
    m = plan.large.extent(plan.rows)
    n = plan.small.extent(plan.columns)
    k = plan.large.extent(inner_run)
    row_stride = plan.large.stride(plan.rows[-1]) * itemsize
    depth_stride = plan.large.stride(inner_run[-1]) * itemsize

    # A tall matrix is cut into bands. The last moves back to end at the last row, and so makes some rows again.
    bands = -(-m // _MAX_ROWS)
    height = -(-m // bands)
    tops = np.minimum(np.arange(0, m, height), m - height)
    large_offsets = offsets_along(plan.loops, large, plan.large.labels, tops * row_stride)
    panel_offsets = offsets_along(plan.loops, panels, panel_labels, tops * 0)
    out_offsets = offsets_along(plan.loops, out, plan.labels, tops * n * itemsize)
    table = np.stack([large_offsets, panel_offsets, out_offsets], axis=1)

    kernel = _stack_kernel(n, large.dtype)
    common_slots = [len(block_offsets), address(large), address(block_offsets)]
    common_slots += [address(panels), k * n * itemsize, address(out)]
    common_slots += [height, k, row_stride, depth_stride]

    def multiply(part: slice) -> None:
        products = table[part]
        kernel(slots([*common_slots, address(products), len(products)]))

    parallel_for(multiply, len(table), threads_for(large.size + out.size))
    return out


def _stack_kernel(n: int, dtype: DType) -> Callable[[bytes], None]:
    """Return the kernel for all stacks with `n` columns. Its slots give m, k and the large operand's strides."""
    row_bytes = n * dtype.itemsize
    product = Product(
        m=MIN_STACK_ROWS,
        n=n,
        k=0,
        dtype=dtype,
        a=OperandLayout(dtype, row_stride=0, column_stride=0, is_listed=True),
        b=OperandLayout(dtype, row_stride=row_bytes, column_stride=dtype.itemsize),
        store=store(0, total_leaf(dtype)),
        tiles=((row_bytes, dtype.itemsize),),
        is_stack=True,
    )
    return brgemm.load_kernel(product, processor())
