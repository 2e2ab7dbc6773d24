"""Gathers the factorisations of a program that do not depend on each other, so that a plan may give each a device."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from daskmap.kernels.linalg.whole import OnMatrices
from daskmap.ops.algorithms import by_best_algorithm
from daskmap.ops.linalg.side_by_side import Independent
from daskmap.ops.linalg.whole import WholeMatrices, operands_of_step, whole_step_of
from daskmap.program.op import Role
from daskmap.program.substitution import Substitution
from daskmap.program.values import AlgorithmAlternatives, Excerpt, LoopResult, OpResult, Value, operands_of
from daskmap.program.walk import post_order

_LEAST_FLOPS = 1e7
"""Less work does not repay sending a matrix to another device."""
_MAX_WORK_RATIO = 8
"""A step is costed as if each of its problems were the largest, so they may differ only by so much."""
_MAX_PROBLEMS = 64


@dataclass
class _Call:
    """One factorisation, and the values in a program that are its results."""

    recipe: WholeMatrices
    step: OpResult
    results: list[Value] = field(default_factory=list)


def group_factorisations(roots: Sequence[Value]) -> list[Value]:
    """Return values that equal the roots. Those that follow equally many factorisations are independent."""
    groups = [group for calls in _calls_by_depth(roots) for group in _alike(calls) if len(group) > 1]
    if not groups:
        return list(roots)
    rewriter = _Rewriter()
    for group in groups:
        rewriter.join(group)
    return list(map(rewriter.apply, roots))


def _calls_by_depth(roots: Sequence[Value]) -> list[list[_Call]]:
    """Return the large factorisations outside loops, by the most that lie on a path to each."""
    depths: dict[Value, int] = {}
    in_loops: set[Value] = set()
    calls: defaultdict[int, dict[Hashable, _Call]] = defaultdict(dict)
    for root in roots:
        for value, operands in post_order(root, operands_of, depths):
            depths[value] = depth = max(map(depths.__getitem__, operands), default=0)
            if isinstance(value, LoopResult):
                in_loops.update(value.loop.current)
            step = whole_step_of(value)
            if step and step.op.total_flops >= _LEAST_FLOPS:
                depths[value] += 1
                call = calls[depth].setdefault((step.op.kernel, step.inputs), _Call(_recipe_of(value, step), step))
                call.results.append(value)
    if calls:
        for value in depths:
            # A loop's result has left its own loop, but may lie within an outer one.
            if not in_loops.isdisjoint(value.loop.sources if isinstance(value, LoopResult) else operands_of(value)):
                in_loops.add(value)
    return [[call for call in calls[depth].values() if call.results[0] not in in_loops] for depth in sorted(calls)]


def _recipe_of(value: Value, step: OpResult) -> WholeMatrices:
    if isinstance(value, AlgorithmAlternatives) and isinstance(value.choice.recipe, WholeMatrices):
        return value.choice.recipe
    assert isinstance(step.op.kernel, OnMatrices)
    return WholeMatrices(step.op.kernel.function)


def _alike(calls: Sequence[_Call]) -> Iterator[list[_Call]]:
    """Yield groups of calls on single matrices that take about equally long. A stack is spread as it is."""
    single = (call for call in calls if _is_one_matrix(call.step))
    remaining = sorted(single, key=lambda call: -call.step.op.total_flops)
    while remaining:
        least_flops = remaining[0].step.op.total_flops / _MAX_WORK_RATIO
        group = [call for call in remaining[:_MAX_PROBLEMS] if call.step.op.total_flops >= least_flops]
        del remaining[: len(group)]
        yield group


def _is_one_matrix(step: OpResult) -> bool:
    return all(step.op.extents) and all(index.role is Role.WHOLE for index in step.op.indices)


class _Rewriter(Substitution):
    """Rebuilds expressions on the results of groups."""

    def __init__(self) -> None:
        super().__init__(lambda source: source)

    def join(self, calls: Sequence[_Call]) -> None:
        """Make one operation of these calls. All that they depend on must have been joined."""
        operands = [operands_of_step(call.step, list(map(self.apply, call.step.inputs))) for call in calls]
        recipe = Independent(tuple(call.recipe for call in calls), tuple(map(len, operands)))
        views = by_best_algorithm(recipe, *(view for own in operands for view in own))
        for call in calls:
            for value in call.results:
                assert isinstance(value, OpResult | AlgorithmAlternatives)
                self._rebuilt[value] = views[value.position].value
            del views[: len(call.step.op.writes)]

    def _rebuild(self, value: Value, operands: Sequence[Value]) -> Value:
        return value if isinstance(value, Excerpt) else super()._rebuild(value, operands)
