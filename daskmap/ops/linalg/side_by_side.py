"""Independent factorisations as one step, which has an index that counts them, and so gives each a device.

They may differ in kind and shape.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from daskmap.kernels.linalg.whole import OnMatrices, Problem, SideBySide
from daskmap.kernels.moves import Move
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.linalg.steps import StepBuilder
from daskmap.ops.linalg.whole import WholeMatrices, on_whole_matrices
from daskmap.program.access import Access
from daskmap.program.box import Shape
from daskmap.program.index_spans import OnlyAt
from daskmap.program.op import DType, Op, Primitive, Role, Write, make_indices
from daskmap.program.row_spans import Rows
from daskmap.program.spans import Affine
from daskmap.program.values import Algorithm, OpResult, View, results


@dataclass(frozen=True)
class Independent:
    """The recipe of several factorisations, none of which needs another. Their operands and results are end to end."""

    recipes: tuple[WholeMatrices, ...]
    operand_counts: tuple[int, ...]

    def algorithms(self, *operands: View) -> list[Algorithm]:
        builds = (partial(build, operands) for build in (self._one_after_another, self._side_by_side))
        return [Algorithm(build, most_devices=len(self.recipes), is_estimated=True) for build in builds]

    def _calls(self, operands: Sequence[View]) -> Iterator[tuple[WholeMatrices, list[View]]]:
        remaining = iter(operands)
        for recipe, count in zip(self.recipes, self.operand_counts, strict=True):
            yield recipe, list(itertools.islice(remaining, count))

    def _one_after_another(self, operands: Sequence[View]) -> list[View]:
        return [view for recipe, own in self._calls(operands) for view in by_best_algorithm(recipe, *own)]

    def _side_by_side(self, operands: Sequence[View]) -> list[View]:
        alone = [on_whole_matrices(recipe.function, own) for recipe, own in self._calls(operands)]
        dtypes = list(dict.fromkeys(view.dtype for views in alone for view in views))
        steps = [views[0].value for views in alone]
        problems = []
        lengths: Counter[DType] = Counter()
        for step, views in zip(steps, alone, strict=True):
            assert isinstance(step, OpResult) and isinstance(step.op.kernel, OnMatrices)
            filled: Counter[DType] = Counter()
            places = []
            for view in views:
                places.append((dtypes.index(view.dtype), filled[view.dtype]))
                filled[view.dtype] += math.prod(view.shape)
            problems.append(Problem(step.op.kernel, tuple(value.shape for value in step.inputs), tuple(places)))
            lengths |= filled
        kernel = SideBySide(tuple(problems), tuple((lengths[dtype], dtype) for dtype in dtypes))
        rows = _solve_all(kernel, [step for step in steps if isinstance(step, OpResult)])
        unpacked = []
        for number, (problem, views) in enumerate(zip(problems, alone, strict=True)):
            for (write, start), view in zip(problem.places, views, strict=True):
                unpacked.append(_unpack(rows[write], number, start, view.shape))
        return unpacked


def _unpack(rows: View, number: int, start: int, shape: Shape) -> View:
    """Return the result that lies in the row of this number, from `start` on."""
    step = StepBuilder("unpack", rows.dtype)
    axes = [step.index(extent, Role.WHOLE if axis else Role.PARALLEL) for axis, extent in enumerate(shape)]
    elements = Rows(0, math.prod(shape[1:]), math.prod(shape), start) if shape else Affine(None, start)
    step.read(rows, Affine(None, number), elements)
    step.write(*axes)
    (unpacked,) = step.finish(Move())
    return unpacked


def _solve_all(kernel: SideBySide, steps: Sequence[OpResult]) -> list[View]:
    """Return the results of the Op that does the work of all these steps. A device solves one problem at a time."""
    reads = []
    for number, step in enumerate(steps):
        reads += [Access((OnlyAt(0, number, value.shape),)) for value in step.inputs]
    extents = [len(steps), *(length for length, _ in kernel.rows)]
    workspace_bytes = max(map(_bytes_beside_operands, steps))
    longest = max(range(len(kernel.rows)), key=lambda write: kernel.rows[write][0])
    workspace = [0] * (len(reads) + len(kernel.rows))
    workspace[len(reads) + longest] = -(-workspace_bytes // kernel.rows[longest][0])
    slowest = max(steps, key=lambda step: step.op.total_flops)
    op = Op(
        label=" | ".join(dict.fromkeys(step.op.label for step in steps)),
        indices=make_indices(extents, [Role.PARALLEL, *[Role.WHOLE] * len(kernel.rows)]),
        reads=tuple(reads),
        writes=tuple(Write((0, index), dtype) for index, (_, dtype) in enumerate(kernel.rows, 1)),
        kernel=kernel,
        primitive=Primitive.LINALG,
        flops=slowest.op.total_flops / math.prod(extents[1:]),
        bytes_per_flop=slowest.op.bytes_per_flop,
        counted_flops=sum(step.op.total_counted_flops for step in steps) / math.prod(extents),
        workspace=tuple(workspace),
    )
    return results(op, [value for step in steps for value in step.inputs])


def _bytes_beside_operands(step: OpResult) -> int:
    """Return the bytes of a step's workspace and its results."""
    op = step.op
    written = [math.prod(op.shape_of(write)) for write in op.writes]
    sizes = [*(math.prod(value.shape) for value in step.inputs), *written]
    result_bytes = sum(size * write.dtype.itemsize for size, write in zip(written, op.writes, strict=True))
    return result_bytes + sum(size * nbytes for size, nbytes in zip(sizes, op.workspace, strict=True))
