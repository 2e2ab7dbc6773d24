"""Sorts steps into the loops whose state they depend on, and leaves out those that no result needs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from daskmap.program.loops import head_op
from daskmap.program.program import Step, TensorId, Variable
from daskmap.program.values import Origin

Rewrite = Callable[[list[Step], list[Variable], set[TensorId]], list[Step]]
"""Gives other steps that make the same results, from the steps, the tensors and the results."""


@dataclass(frozen=True, slots=True)
class Carried:
    """The tensors that one part of a loop's state is at different times."""

    first: TensorId
    current: TensorId
    """What the body reads."""
    following: TensorId
    """What the body makes for the next trip."""
    last: TensorId


@dataclass(frozen=True, slots=True, kw_only=True)
class LoopStep(Step):
    """A whole loop, which the steps around it see as one step. Its inputs are all that it reads from outside."""

    carried: tuple[Carried, ...]
    body: tuple[Step, ...]
    trips: int
    first_test: tuple[TensorId, ...]
    next_test: tuple[TensorId, ...]
    """Each of the tests is one tensor, or none if the trips are counted."""

    @classmethod
    def of(
        cls,
        carried: Sequence[Carried],
        body: Sequence[Step],
        trips: int,
        first_test: tuple[TensorId, ...],
        next_test: tuple[TensorId, ...],
    ) -> "LoopStep":
        """Return the loop, with the inputs and outputs that follow from these parts."""
        read = [*(each.first for each in carried), *first_test]
        read += [tensor for step in body for tensor in step.inputs]
        read += [*(each.following for each in carried), *next_test]
        own = {each.current for each in carried}.union(*(step.outputs for step in body))
        return cls(
            op=head_op(trips, has_test=bool(first_test)),
            inputs=tuple(tensor for tensor in dict.fromkeys(read) if tensor not in own),
            outputs=tuple(each.last for each in carried),
            carried=tuple(carried),
            body=tuple(body),
            trips=trips,
            first_test=first_test,
            next_test=next_test,
        )

    def body_results(self, carried: Iterable[Carried]) -> list[TensorId]:
        """Return what a trip must make, if the state is just these tensors."""
        return [*self.next_test, *(each.following for each in carried)]


def needed_steps(steps: Sequence[Step], tensors: Sequence[Variable], results: Iterable[TensorId]) -> list[Step]:
    """Return the steps that the results need. A loop keeps only the state that they, or its test, depend on."""
    needed = set(results)
    kept = []
    for step in reversed(steps):
        outputs = [tensor for tensor in step.outputs if tensor in needed and tensors[tensor].origin is Origin.COMPUTED]
        if outputs:
            kept.append(_trim_loop(step, tensors, outputs) if isinstance(step, LoopStep) else step)
            needed.update(kept[-1].inputs)
    return kept[::-1]


def _trim_loop(loop: LoopStep, tensors: Sequence[Variable], outputs: Collection[TensorId]) -> LoopStep:
    carried = [each for each in loop.carried if each.last in outputs]
    while True:
        results = loop.body_results(carried)
        body = needed_steps(loop.body, tensors, results)
        read = set(results).union(*(step.inputs for step in body))
        wanted = [each for each in loop.carried if each.last in outputs or each.current in read]
        if wanted == carried:
            return LoopStep.of(carried, body, loop.trips, loop.first_test, loop.next_test)
        carried = wanted


def rewrite_scopes(
    steps: Sequence[Step], tensors: list[Variable], results: Iterable[TensorId], rewrite: Rewrite
) -> list[Step]:
    """Rewrite these steps, and the body of each loop on its own, so that no work moves into a loop."""
    rewritten = []
    for step in rewrite(list(steps), tensors, set(results)):
        if isinstance(step, LoopStep):
            body = rewrite_scopes(step.body, tensors, step.body_results(step.carried), rewrite)
            step = replace(step, body=tuple(body))
        rewritten.append(step)
    return rewritten
