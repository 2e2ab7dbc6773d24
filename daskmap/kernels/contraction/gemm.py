"""Sees a contraction of two strided arrays as a stack of matrix products, with as few copies as can be.

An operand can be used where it lies if its summed axes merge into one stride, and that stride or the one of a
run of its free axes is 1. Its other axes become loops over which the product is batched.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from daskmap.program.box import Shape

Labels = tuple[int, ...]

_SHORTEST_RUN = 24
"""A loop of GEMMs with fewer rows than this spends more on repacking the other operand than a copy costs."""
_COPY_COST = 4
"""Of an element that is copied, in elements that BLAS repacks."""


@dataclass(frozen=True, slots=True)
class Strided:
    labels: Labels
    shape: Shape
    strides: Shape
    """In elements."""

    def stride(self, label: int) -> int:
        return self.strides[self.labels.index(label)]

    def size(self, labels: Labels) -> int:
        return math.prod(self.shape[self.labels.index(label)] for label in labels if label in self.labels)

    def outermost_first(self, labels: set[int]) -> Labels:
        return tuple(sorted((each for each in self.labels if each in labels), key=self.stride, reverse=True))

    def runs(self, labels: Labels) -> list[Labels]:
        """`labels`, split wherever two neighbours do not merge into one axis."""
        runs: list[Labels] = []
        for label in labels:
            if runs and self.stride(runs[-1][-1]) == self.stride(label) * self.size((label,)):
                runs[-1] += (label,)
            else:
                runs.append((label,))
        return runs


@dataclass(frozen=True, slots=True)
class Matrices:
    """How to turn an operand into a stack: transpose by `axes`, copy if need be, and reshape."""

    axes: Labels
    copy: bool
    shape: Shape
    depth_first: bool
    """Whether the summed axis then comes before the free one."""


@dataclass(frozen=True, slots=True)
class Gemm:
    left: Matrices
    right: Matrices
    swapped: bool
    """Whether the second operand is the left one."""
    stacked_shape: Shape
    labels: Labels
    shape: Shape

    @property
    def copied(self) -> int:
        """Elements."""
        return sum(math.prod(side.shape) for side in (self.left, self.right) if side.copy)

    @property
    def copies_for_vectors(self) -> bool:
        """Whether it transposes a matrix only to multiply a vector, which costs more than the product."""
        return 1 in self.stacked_shape[-2:] and any(
            side.copy and side.shape[-1] * side.shape[-2] >= max(self.stacked_shape[-2:])
            for side in (self.left, self.right)
        )


def _rows_in_place(operand: Strided, free: Labels, depth: Labels, columns: int) -> Labels | None:
    """The free axes that make the rows of the operand's matrices as it lies; None if it is better copied."""
    if len(operand.runs(depth)) > 1 or min(operand.strides) <= 0:
        return None
    runs = operand.runs(free) or [()]
    if operand.stride(depth[-1]) != 1 and (free or operand.size(operand.labels) > operand.size(depth)):
        runs = [run for run in runs if run and operand.stride(run[-1]) == 1]
    rows = max(runs, key=operand.size, default=None)
    return rows if rows == free or (rows and operand.size(rows) >= max(_SHORTEST_RUN, columns / _COPY_COST)) else None


def _matrices(operand: Strided, loops: Labels, rows: Labels, depth: Labels, copy: bool) -> Matrices:
    # A copy is several times faster if the innermost axis stays innermost.
    depth_first = copy and bool(rows) and operand.stride(rows[-1]) < operand.stride(depth[-1])
    groups = [*((label,) for label in loops), *((depth, rows) if depth_first else (rows, depth))]
    axes = tuple(operand.labels.index(each) for group in groups for each in group if each in operand.labels)
    return Matrices(axes, copy, tuple(map(operand.size, groups)), depth_first)


def _should_swap(a: Strided, a_rows: Labels, b: Strided, b_rows: Labels, output: Labels) -> bool:
    # GEMM is half again as fast if a long, contiguous side of an operand is the result's contiguous side too.
    for swap, x, rows, others in ((True, a, a_rows, b.size(b_rows)), (False, b, b_rows, a.size(a_rows))):
        if x.size(rows) >= 16 * others > 16 and x.stride(rows[-1]) == 1:
            return swap
    # Otherwise keep the result's last index innermost, so that plain products come out in C order.
    return bool(output) and output[-1] in a_rows


@lru_cache(maxsize=4096)
def plan_gemm(a: Strided, b: Strided, output: Labels) -> Gemm:
    """Both operands have distinct labels and no axis of extent 1, and share each label that is summed.

    The result may keep one summed label, if adding up along it afterwards costs less than the copies it saves.
    """
    direct = _plan(a, b, output)
    summed = max(a, b, key=lambda x: x.size(x.labels)).outermost_first(set(a.labels) - set(output))
    if direct.copied and len(summed) > 1:
        looped = _plan(a, b, (summed[0], *output))
        if looped.copied + 2 * math.prod(looped.shape) <= direct.copied:
            return looped
    return direct


def _plan(a: Strided, b: Strided, output: Labels) -> Gemm:
    summed, batch = set(a.labels) - set(output), set(a.labels) & set(b.labels) & set(output)
    free = {0: a.outermost_first(set(a.labels) - set(b.labels)), 1: b.outermost_first(set(b.labels) - set(a.labels))}
    operands = (a, b)

    def runs(depth: Labels) -> list[Labels | None]:
        return [_rows_in_place(x, free[n], depth, operands[1 - n].size(free[1 - n])) for n, x in enumerate(operands)]

    def copied(depth: Labels) -> int:
        return sum(x.size(x.labels) for x, run in zip(operands, runs(depth), strict=True) if run is None)

    larger, smaller = sorted(operands, key=lambda x: -x.size(x.labels))
    depth = min(larger.outermost_first(summed), smaller.outermost_first(summed), key=copied)
    in_place = runs(depth)
    rows = [free[n] if run is None else run for n, run in enumerate(in_place)]
    loops = larger.outermost_first(batch) + tuple(x for n in (0, 1) for x in free[n] if x not in rows[n])
    swapped = _should_swap(a, rows[0], b, rows[1], output)
    left, right = (1, 0) if swapped else (0, 1)
    stacks = [_matrices(x, loops, rows[n], depth, in_place[n] is None) for n, x in enumerate(operands)]

    def size(labels: Labels) -> int:
        return max(a.size(labels), b.size(labels))

    labels = loops + rows[left] + rows[right]
    stacked_shape = (*(size((label,)) for label in loops), size(rows[left]), size(rows[right]))
    shape = tuple(size((label,)) for label in labels)
    return Gemm(stacks[left], stacks[right], swapped, stacked_shape, labels, shape)
