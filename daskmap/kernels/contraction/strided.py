"""Thin contractions on a CPU, by batch-reduce GEMM on the larger operand where it lies, whatever its strides.

BLAS repacks both operands and passes over the result twice, which is most of the work when one side of the product
is short. Here the smaller operand is packed into panels that stay in the cache, the larger is read once, and the
result is written once.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from daskmap.kernels import brgemm
from daskmap.kernels.arrays import address, aligned_empty
from daskmap.kernels.brgemm.product import STACK_ROWS, Factor, Product, total
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cpu import processor
from daskmap.kernels.contraction.gemm import Labels, Strided
from daskmap.kernels.threads import in_parallel, threads_for
from daskmap.kernels.transpose import contiguous
from daskmap.program.expr import FLOAT32, FLOAT64, store
from daskmap.program.op import Array, DType

WORTH_A_KERNEL = 1 << 20
"""Elements of the larger operand and the result together."""

_PANEL_BYTES = 1 << 19
_THIN = 256
"""Columns, or terms of each sum. With more of both, BLAS's packing is repaid."""
_FEWEST_COLUMNS = 4
_LEAST_RATIO = 4
"""Of two stacks' sizes. Packing one that is nearly as large as the other would cost more than it saves."""
_LEAST_JOB = 512
"""Elements that one product reads and writes, which keeps the table of products small."""
_MOST_ROWS = 4096
"""Of one product, so that threads can share a tall matrix."""


@dataclass(frozen=True, slots=True)
class Stack:
    large: Strided
    small: Strided
    swapped: bool
    """Whether the second operand is the large one."""
    loops: Labels
    rows: Labels
    columns: Labels
    depth: Labels

    @property
    def labels(self) -> Labels:
        return self.loops + self.rows + self.columns


@lru_cache(maxsize=4096)
def plan_stack(a: Strided, b: Strided, output: Labels, dtype: DType) -> Stack | None:
    """For operands as `plan_gemm` takes them. None where BLAS does better."""
    swapped = b.size(b.labels) > a.size(a.labels)
    large, small = (b, a) if swapped else (a, b)
    depth = large.outermost_first(set(large.labels) - set(output))
    batch = large.outermost_first(set(large.labels) & set(small.labels) & set(output))
    free, wide = (
        x.outermost_first(set(a.labels + b.labels) - set(y.labels)) for x, y in ((large, small), (small, large))
    )
    k = large.size(depth)
    work = large.size(large.labels) + large.size(batch + free) * small.size(wide)
    if dtype not in (FLOAT32, FLOAT64) or work < WORTH_A_KERNEL or min(k, small.size(wide)) > _THIN:
        return None
    if batch and _LEAST_RATIO * small.size(small.labels) > large.size(large.labels):
        return None

    fitting = (wide[n:] for n in range(len(wide)) if k * small.size(wide[n:]) * dtype.itemsize <= _PANEL_BYTES)
    columns = next(fitting, ())
    rows = next((run for run in reversed(large.runs(free)) if large.size(run) >= STACK_ROWS), ())
    m, n = large.size(rows), small.size(columns)
    if not rows or n < _FEWEST_COLUMNS or m * (k + n) < _LEAST_JOB:
        return None
    loops = tuple(label for label in batch + wide + free if label not in rows + columns)
    return Stack(large, small, swapped, loops, rows, columns, depth)


def product(stack: Stack, a: Array, b: Array) -> Array:
    """Its axes are `stack.labels`."""
    x, w = (b, a) if stack.swapped else (a, b)
    large, small, size = stack.large, stack.small, x.itemsize
    order = tuple(label for label in stack.loops + stack.depth + stack.columns if label in small.labels)
    w = contiguous(w.transpose([small.labels.index(label) for label in order]))
    out = aligned_empty([max(large.size((label,)), small.size((label,))) for label in stack.labels], x.dtype)
    extents = dict(zip(stack.labels + order, out.shape + w.shape, strict=True))

    def offsets(labels: Labels, array: Array, own: Labels, last: Array = 0) -> Array:
        strides = dict(zip(own, array.strides, strict=True))
        steps = [np.arange(extents[label]) * strides.get(label, 0) for label in labels]
        return np.ravel(reduce(np.add.outer, [*steps, last]))

    *outer, inner = large.runs(stack.depth)
    terms = offsets(tuple(itertools.chain(*outer)), x, large.labels)
    m, n, k = large.size(stack.rows), small.size(stack.columns), large.size(inner)
    row_stride, depth_stride = (large.stride(run[-1]) * size for run in (stack.rows, inner))
    # The last part of a tall matrix moves back, and makes some rows again.
    height = -(-m // -(-m // _MOST_ROWS))
    tops = np.minimum(np.arange(0, m, height), m - height)
    sides = (x, large.labels, tops * row_stride), (w, order, tops * 0), (out, stack.labels, tops * n * size)
    table = np.stack([offsets(stack.loops, *side) for side in sides], axis=1)

    factors = Factor(x.dtype, 0, 0, is_listed=True), Factor(x.dtype, n * size, size)
    shape = Product(STACK_ROWS, n, 0, x.dtype, *factors, store(0, total(x.dtype)), ((n * size, size),), is_stack=True)
    kernel = brgemm.kernel(shape, processor())
    head = [len(terms), address(x), address(terms), address(w), k * n * size, address(out)]
    head += [height, k, row_stride, depth_stride]
    in_parallel(
        lambda part: kernel(slots([*head, address(table[part]), len(table[part])])),
        len(table),
        threads_for(x.size + out.size),
    )
    return out
