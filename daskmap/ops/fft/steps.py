"""The Ops that Fourier transforms are made of."""

import math
from dataclasses import replace

from daskmap.kernels.fft.factors import MakeWeights, Twiddles, Weigh, Weights
from daskmap.kernels.fft.folding import Fold, Unfold
from daskmap.kernels.fft.task import TransformTile
from daskmap.kernels.fft.transform import Transform, complex_dtype
from daskmap.ops.lanes import lane_indices
from daskmap.ops.movement import materialise
from daskmap.program.access import Access, axes_with
from daskmap.program.op import DType, Op, Write, make_indices
from daskmap.program.row_spans import Rows, RowsAround
from daskmap.program.spans import Affine
from daskmap.program.values import View, result

_FLOPS_PER_LEVEL = 5
"""The arithmetic of each element in each of the log2(n) levels of a complex transform."""
_SLOWDOWN = 8
"""How many times faster than a transform a GEMM does its arithmetic."""
_FACTOR_COST = 400.0
"""The cost of a sine and a cosine, in flops of a GEMM."""
_SCRATCH_COPIES = 3
_SCRATCH_COPIES_WITH_LARGE_PRIME = 10
"""SciPy and cuFFT take such a length by Bluestein's algorithm, in arrays of twice its size."""
_SMALL_PRIMES = math.prod(n for n in range(2, 128) if all(n % divisor for divisor in range(2, n)))
_POSITION_BYTES = 8


def transform_step(
    view: View,
    transform: Transform,
    order: tuple[int, ...] | None = None,
    twiddles: Twiddles | None = None,
    keeps_rows: bool = False,
) -> View:
    """Return the transform, by one Op that never cuts its axes. The result is stored with its axes in this `order`.

    If it `keeps_rows`, it does not cut the result's last axis either.
    """
    order = order or tuple(range(len(view.shape)))
    operand = view.select(order)
    transform = transform.after_transpose(order)
    if twiddles:
        first, second = map(order.index, twiddles.axes)
        twiddles = replace(twiddles, axes=(first, second))
    shape = transform.result_shape(operand.shape)
    axes = tuple(range(len(shape)))
    # An axis whose extent changes is read along an index of its own.
    resized = [axis for axis in axes if operand.shape[axis] != shape[axis]]
    read_indices = [len(shape) + resized.index(axis) if axis in resized else axis for axis in axes]
    further = [operand.shape[axis] for axis in resized]
    points_per_element = math.prod(further)
    flops = _FLOPS_PER_LEVEL * math.log2(transform.points)
    dtype = transform.result_dtype(view.dtype)
    whole_axes = {*transform.axes, axes[-1]} if keeps_rows else transform.axes
    op = Op(
        label=transform.kind.value.removesuffix("n"),
        indices=lane_indices(shape, whole_axes, further),
        reads=(operand.access(read_indices),),
        writes=(Write(axes, dtype),),
        kernel=TransformTile(operand.axes, transform, twiddles),
        flops=(_SLOWDOWN * flops + _FACTOR_COST * bool(twiddles)) / points_per_element,
        counted_flops=flops / points_per_element,
        workspace=(0, _scratch_copies(transform) * dtype.itemsize),
    )
    return result(op, view.value).select(axes_with(axes, order))


def lane_bytes(transform: Transform, dtype: DType) -> int:
    """Return the memory that it takes to transform one lane: its pieces, the operand, the scratch and the result."""
    return transform.points * complex_dtype(dtype).itemsize * (3 + _scratch_copies(transform))


def _scratch_copies(transform: Transform) -> int:
    # The scratch is for one axis at a time, which is little beside a tile of several.
    (length, *others) = transform.lengths
    has_large_prime = pow(_SMALL_PRIMES, length.bit_length(), length) != 0
    return _SCRATCH_COPIES_WITH_LARGE_PRIME if has_large_prime and not others else _SCRATCH_COPIES


def weigh(view: View, axis: int, weights: Weights) -> View:
    """Return the view times weights along an axis, as complex numbers."""
    axes = tuple(range(len(view.shape)))
    dtype = complex_dtype(view.dtype)
    op = Op(
        label="weigh",
        indices=make_indices(view.shape),
        reads=(view.access(axes),),
        writes=(Write(axes, dtype),),
        kernel=Weigh(view.axes, axis, weights, dtype),
        flops=_FACTOR_COST,
        counted_flops=6,
        workspace=(0, _POSITION_BYTES + 2 * dtype.itemsize),
    )
    return result(op, view.value)


def weights_like(view: View, weights: Weights, length: int) -> View:
    """Return a vector of weights in the view's complex dtype. It reads one element, to be made on the same devices."""
    dtype = complex_dtype(view.dtype)
    op = Op(
        label="weights",
        indices=make_indices([length]),
        reads=(Access.along([None] * len(view.value.shape)),),
        writes=(Write((0,), dtype),),
        kernel=MakeWeights(weights, dtype),
        flops=_FACTOR_COST,
        counted_flops=2,
        workspace=(0, _POSITION_BYTES),
    )
    return result(op, view.value)


def fold(view: View, axis: int, rows: int, columns: int) -> View:
    """Return the view with a matrix in place of an axis, padded with zeros. Unlike a reshape, it can run in rounds."""
    view = materialise(view)
    shape = (*view.shape[:axis], rows, columns, *view.shape[axis + 1 :])
    axes = tuple(range(len(shape)))
    spans = (*map(Affine, axes[:axis]), Rows(axis, columns, view.shape[axis]), *map(Affine, axes[axis + 2 :]))
    op = Op(
        label="fold",
        indices=lane_indices(shape, [axis + 1]),
        reads=(Access(spans),),
        writes=(Write(axes, view.dtype),),
        kernel=Fold(axis),
    )
    return result(op, view.value)


def unfold(view: View, axis: int, count: int) -> View:
    """Return the view with the first so many elements of a matrix, in place of this axis and the next."""
    view = materialise(view)
    shape = (*view.shape[:axis], count, *view.shape[axis + 2 :])
    axes = tuple(range(len(shape)))
    rows = RowsAround(axis, height=view.shape[axis], width=view.shape[axis + 1], margin=0)
    op = Op(
        label="unfold",
        indices=make_indices(shape),
        reads=(Access(tuple(rows if each == axis else Affine(each) for each in axes)),),
        writes=(Write(axes, view.dtype),),
        kernel=Unfold(rows),
        workspace=(view.dtype.itemsize,),
    )
    return result(op, view.value)
