"""Plans a contraction of two strided arrays as a stack of matrix products, with as few copies as can be.

An operand's labels are of three kinds: summed ones, which make the depth k of the products; free ones, which only it
has; and batch ones, which both operands and the result have. A run is a sequence of axes that merge into one stride.

An operand can be used in place if its summed axes are one run, and that run or a run of its free axes has stride 1.
Its other axes become loops over which the product is batched.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from daskmap.kernels.transpose import contiguous_copy
from daskmap.program.box import Shape
from daskmap.program.op import Array

Labels = tuple[int, ...]

_MIN_ROWS = 24
"""A loop of GEMMs with fewer rows than this spends more on repacking the other operand than a copy costs."""
_COPY_COST = 4
"""Copying an element costs as much as BLAS's repacking of this many."""
_LONG_SIDE_RATIO = 16
"""One side of a product is long if it is at least this many times the other."""


@dataclass(frozen=True, slots=True)
class StridedOperand:
    """The label, the extent and the stride of each axis of an operand. Strides are in elements."""

    labels: Labels
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, array: Array, labels: Labels) -> "StridedOperand":
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return cls(labels, array.shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stride(self, label: int) -> int:
        return self.strides[self.labels.index(label)]

    def extent(self, labels: Labels) -> int:
        """Return the product of the extents along these labels. A label that the operand lacks counts as 1."""
        return math.prod(self.shape[self.labels.index(label)] for label in labels if label in self.labels)

    def outermost_first(self, labels: set[int]) -> Labels:
        """Return those of the labels that the operand has, by falling stride."""
        present = [label for label in self.labels if label in labels]
        return tuple(sorted(present, key=self.stride, reverse=True))

    def free_labels(self, other: "StridedOperand") -> Labels:
        """Return the labels that the other operand lacks, outermost first."""
        return self.outermost_first(set(self.labels) - set(other.labels))

    def runs(self, labels: Labels) -> list[Labels]:
        """Split the labels wherever two neighbours do not merge into one axis."""
        runs: list[Labels] = []
        for label in labels:
            if runs and self.stride(runs[-1][-1]) == self.stride(label) * self.extent((label,)):
                runs[-1] += (label,)
            else:
                runs.append((label,))
        return runs


@dataclass(frozen=True, slots=True)
class Matricization:
    """How to turn an operand into a stack of matrices: transpose by `axes`, copy if need be, and reshape."""

    axes: Labels
    needs_copy: bool
    shape: Shape
    is_depth_first: bool
    """Whether the summed axis then comes before the free one."""

    def apply(self, array: Array) -> Array:
        """Return the array as a stack of matrices whose last axis is the summed one."""
        array = array.transpose(self.axes)
        if self.needs_copy and not array.flags.c_contiguous:
            array = contiguous_copy(array)
        array = array.reshape(self.shape)
        return array.swapaxes(-1, -2) if self.is_depth_first else array


@dataclass(frozen=True, slots=True)
class GemmPlan:
    """A contraction as one call of `matmul` on two stacks of matrices."""

    left: Matricization
    right: Matricization
    is_swapped: bool
    """Whether the second operand is the left one."""
    stacked_shape: Shape
    """The shape that `matmul` gives: the loops, then m and n."""
    labels: Labels
    shape: Shape
    """The labels and the shape of the result, once m and n are split into their axes again."""
    rows: Labels
    columns: Labels
    """The labels that make m and n."""

    @property
    def copied_elements(self) -> int:
        return sum(math.prod(side.shape) for side in (self.left, self.right) if side.needs_copy)

    @property
    def has_wasteful_copy(self) -> bool:
        """Whether it transposes a matrix only to multiply a vector, which costs more than the product."""
        sides = self.stacked_shape[-2:]
        if 1 not in sides:
            return False
        copied = [each for each in (self.left, self.right) if each.needs_copy]
        return any(each.shape[-1] * each.shape[-2] >= max(sides) for each in copied)


@lru_cache(maxsize=4096)
def plan_gemm(a: StridedOperand, b: StridedOperand, output: Labels) -> GemmPlan:
    """Return a plan for contracting two operands into the labels of `output`.

    Neither operand may repeat a label or have an axis of extent 1, and both must have each label that is summed.
    The result may keep one summed label, if adding up along it afterwards costs less than the copies that it saves.
    """
    direct = _plan(a, b, output)
    larger = a if a.size >= b.size else b
    summed = larger.outermost_first(set(a.labels) - set(output))
    if direct.copied_elements and len(summed) > 1:
        looped = _plan(a, b, (summed[0], *output))
        summing_cost = 2 * math.prod(looped.shape)
        if looped.copied_elements + summing_cost <= direct.copied_elements:
            return looped
    return direct


def _plan(a: StridedOperand, b: StridedOperand, output: Labels) -> GemmPlan:
    """Return the plan in which GEMM itself sums every label that `output` lacks."""
    larger, smaller = (a, b) if a.size >= b.size else (b, a)
    summed = set(a.labels) - set(output)
    batch = set(a.labels) & set(b.labels) & set(output)

    def copied_elements(depth: Labels) -> int:
        from_a = a.size if _rows_in_place(a, b, depth) is None else 0
        from_b = b.size if _rows_in_place(b, a, depth) is None else 0
        return from_a + from_b

    # The summed axes need one order in both operands, so they take that of one or the other.
    orders = [larger.outermost_first(summed), smaller.outermost_first(summed)]
    depth = min(orders, key=copied_elements)
    a_rows, a_loops, copies_a = _split_free_labels(a, b, depth)
    b_rows, b_loops, copies_b = _split_free_labels(b, a, depth)
    loops = larger.outermost_first(batch) + a_loops + b_loops
    a_stack = plan_matricization(a, loops, a_rows, depth, needs_copy=copies_a)
    b_stack = plan_matricization(b, loops, b_rows, depth, needs_copy=copies_b)

    def extent(labels: Labels) -> int:
        return max(a.extent(labels), b.extent(labels))

    is_swapped = _is_better_swapped(a, a_rows, b, b_rows, output)
    left, right = (b_stack, a_stack) if is_swapped else (a_stack, b_stack)
    rows, columns = (b_rows, a_rows) if is_swapped else (a_rows, b_rows)
    labels = loops + rows + columns
    shape = tuple(extent((label,)) for label in labels)
    stacked_shape = (*shape[: len(loops)], extent(rows), extent(columns))
    return GemmPlan(left, right, is_swapped, stacked_shape, labels, shape, rows, columns)


def _split_free_labels(operand: StridedOperand, other: StridedOperand, depth: Labels) -> tuple[Labels, Labels, bool]:
    """Return the free labels that make an operand's rows, those that become loops, and whether it is copied."""
    free = operand.free_labels(other)
    rows = _rows_in_place(operand, other, depth)
    if rows is None:
        return free, (), True
    return rows, tuple(label for label in free if label not in rows), False


def _rows_in_place(operand: StridedOperand, other: StridedOperand, depth: Labels) -> Labels | None:
    """Return the free labels that make the rows of an operand's matrices in place, or None if a copy is better."""
    if len(operand.runs(depth)) > 1 or min(operand.strides) <= 0:
        return None
    free = operand.free_labels(other)
    runs = operand.runs(free) or [()]
    is_vector = not free and operand.size <= operand.extent(depth)
    if operand.stride(depth[-1]) != 1 and not is_vector:
        runs = [run for run in runs if run and operand.stride(run[-1]) == 1]
    rows = max(runs, key=operand.extent, default=None)
    if rows == free:
        return rows
    columns = other.extent(other.free_labels(operand))
    if rows and operand.extent(rows) >= max(_MIN_ROWS, columns / _COPY_COST):
        return rows
    return None


def plan_matricization(
    operand: StridedOperand, loops: Labels, rows: Labels, depth: Labels, needs_copy: bool
) -> Matricization:
    """Return how to make an operand a stack along `loops`, of matrices with these rows and this depth."""
    # A copy is several times faster if the innermost axis stays innermost.
    is_depth_first = needs_copy and bool(rows) and operand.stride(rows[-1]) < operand.stride(depth[-1])
    groups: list[Labels] = [(label,) for label in loops]
    groups += [depth, rows] if is_depth_first else [rows, depth]
    labels = [label for group in groups for label in group if label in operand.labels]
    axes = tuple(map(operand.labels.index, labels))
    shape = tuple(map(operand.extent, groups))
    return Matricization(axes, needs_copy, shape, is_depth_first)


def _is_better_swapped(a: StridedOperand, a_rows: Labels, b: StridedOperand, b_rows: Labels, output: Labels) -> bool:
    """Return whether `b` should be the left operand, which makes the rows of `a` the result's innermost axes."""
    # GEMM is half again as fast if a long, contiguous side of an operand is the result's contiguous side too.
    if _is_long_and_contiguous(a, a_rows, other_side=b.extent(b_rows)):
        return True
    if _is_long_and_contiguous(b, b_rows, other_side=a.extent(a_rows)):
        return False
    # Otherwise keep the result's last index innermost, so that plain products come out in C order.
    return bool(output) and output[-1] in a_rows


def _is_long_and_contiguous(operand: StridedOperand, rows: Labels, other_side: int) -> bool:
    is_long = other_side > 1 and operand.extent(rows) >= _LONG_SIDE_RATIO * other_side
    return is_long and operand.stride(rows[-1]) == 1
