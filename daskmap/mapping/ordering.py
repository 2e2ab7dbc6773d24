"""Chooses an order of the steps, and of the terms of sums, in which less is held at once.

Steps are traced depth first, one result after another. So a tensor that two results share is held from the first to the
second. Here its readers are brought together, and what waits long for its reader is made later. Z3 then finds the best
order of the steps around the peak.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from daskmap.mapping.request import Request
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.problem import Problem, Term, merge_terms
from daskmap.mapping.space.grids import Floats
from daskmap.program.lifetimes import totals_by_step
from daskmap.program.program import Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.transforms.reordering import find_sums, predecessors, reorder

_LEAST_SAVING = 0.02
"""Another order must lower the peak by this fraction of the budget."""
_SEARCHED_STEPS = 100_000
"""For each unit of effort, the orders that are tried may have so many steps in all."""
_WINDOW_STEPS = 9
_WINDOW_RLIMIT = 200_000


class Order(NamedTuple):
    steps: tuple[int, ...] = ()
    """It is empty if the traced order stays."""
    is_by_z3: bool = False


def choose_order(program: Program, request: Request, uses_z3: bool) -> Order:
    """Return an order that saves a notable part of the budget, if one is found."""
    least_saving = _LEAST_SAVING * request.memory * request.topology.devices
    if program.loops or len(program.steps) < 3 or program.nbytes < least_saving:
        return Order()
    traced_bytes = _held_bytes(program)
    if traced_bytes.max() - _unavoidable_bytes(program) < least_saving:
        return Order()
    order = _Scheduler(program).search(int(request.effort * _SEARCHED_STEPS / len(program.steps)))
    reordered = reorder(program, order)
    peak_bytes = _held_bytes(reordered).max()
    if uses_z3 and (within := _solve_around_peak(reordered, peak_bytes - least_saving)):
        return Order(tuple(order[position] for position in within), is_by_z3=True)
    return Order(tuple(order)) if peak_bytes <= traced_bytes.max() - least_saving else Order()


def _held_tensors(program: Program) -> list[TensorId]:
    """Return the tensors that the run makes or loads. The others are there from its start."""
    origins = (Origin.COMPUTED, Origin.WORKERS)
    return [tensor for tensor in program.layout_steps if program.tensors[tensor].origin in origins]


def _lifetime(program: Program, tensor: TensorId) -> range:
    first, _ = program.layout_steps[tensor]
    last = max((use.step for use in program.uses[tensor]), default=first)
    return range(first, len(program.steps) if tensor in program.results else last + 1)


def _held_bytes(program: Program) -> Floats:
    held = ((_lifetime(program, tensor), program.tensors[tensor].nbytes) for tensor in _held_tensors(program))
    return totals_by_step(held, len(program.steps))


def _unavoidable_bytes(program: Program) -> int:
    """Return a lower bound on the peak of any order: the most that one step, or the results, hold."""
    held = set(_held_tensors(program))
    groups = [program.results, *(step.tensors for step in program.steps)]
    return max(sum(program.tensors[tensor].nbytes for tensor in held.intersection(group)) for group in groups)


class _Scheduler:
    """Turns priorities into orders, and searches among those."""

    def __init__(self, program: Program) -> None:
        self._program = program
        sums = find_sums(program)
        self._before = predecessors(program, sums)
        self._after: list[list[int]] = [[] for _ in program.steps]
        for step, earlier_steps in enumerate(self._before):
            for earlier in earlier_steps:
                self._after[earlier].append(step)
        self._nbytes = {tensor: program.tensors[tensor].nbytes for tensor in _held_tensors(program)}
        self._operands = [[each for each in set(step.inputs) if each in self._nbytes] for step in program.steps]
        self._results = [[each for each in step.outputs if each in self._nbytes] for step in program.steps]
        self._sum_of = {link.step: each for each in sums for link in each.links}
        """A link reads its sum's total so far, which is none of its `_operands`."""
        self._readers = Counter(tensor for operands in self._operands for tensor in operands)
        self._readers.update(program.results)
        for each in sums:
            for link in each.links:
                inputs = program.steps[link.step].inputs
                if inputs[link.read] in self._nbytes and inputs.count(inputs[link.read]) == 1:
                    self._operands[link.step].remove(inputs[link.read])

    def search(self, trials: int) -> list[int]:
        """Return the best order among so many that each differ from the best so far in when one tensor is held."""
        best, best_bytes = self._schedule(range(len(self._program.steps)))
        while trials > 0:
            for priorities in itertools.islice(self._changes(best, best_bytes), trials):
                trials -= 1
                order, held_bytes = self._schedule(priorities)
                if sorted(held_bytes, reverse=True) < sorted(best_bytes, reverse=True):
                    best = order
                    best_bytes = held_bytes
                    break
            else:
                break
        return best

    def _changes(self, order: Sequence[int], held_bytes: Sequence[int]) -> Iterator[list[int]]:
        """Yield priorities under which a tensor that spans the peak is done with before it, or made after it."""
        peak = held_bytes.index(max(held_bytes))
        before = order[:peak]
        after = order[peak + 1 :]
        makers = {tensor: step for step in reversed(before) for tensor in self._operands[step] + self._results[step]}
        readers: dict[TensorId, list[int]] = {}
        for step in after:
            for tensor in self._operands[step]:
                readers.setdefault(tensor, []).append(step)
        across = [tensor for tensor in makers if tensor in readers or tensor in self._program.results]
        for tensor in sorted(across, key=lambda tensor: -self._nbytes[tensor]):
            yield [*order[: before.index(makers[tensor]) + 1], *readers.get(tensor, ()), *order]
            postponed = self._ancestors(makers[tensor])
            yield [*(step for step in order if step not in postponed), *order]

    def _ancestors(self, step: int) -> set[int]:
        """Return the step and all that it waits for."""
        found = set()
        stack = [step]
        while stack:
            found.add(step := stack.pop())
            stack += (earlier for earlier in self._before[step] if earlier not in found)
        return found

    def _schedule(self, priorities: Iterable[int]) -> tuple[list[int], list[int]]:
        """Return the steps, and the bytes that each holds. They go by priority, each after all that it waits for.

        A step that frees as much as it makes runs as soon as it can.
        """
        readers = self._readers.copy()
        waiting = [len(earlier) for earlier in self._before]
        totals: dict[Use, TensorId] = {}  # By the first link of each sum.
        live: set[TensorId] = set()
        live_bytes = 0
        held_bytes: dict[int, int] = {}

        def operands_of(step: int) -> list[TensorId]:
            of_sum = self._sum_of.get(step)
            total = totals.get(of_sum.links[0], of_sum.start) if of_sum else None
            return (
                [*self._operands[step], total] if total in self._nbytes and total is not None else self._operands[step]
            )

        def is_free(step: int) -> bool:
            operands = operands_of(step)
            freed = sum(self._nbytes[tensor] for tensor in operands if readers[tensor] == 1 and tensor in live)
            made = sum(self._nbytes[tensor] for tensor in operands + self._results[step] if tensor not in live)
            return 0 < made <= freed

        stack = list(priorities)[::-1]
        while stack:
            step = stack[-1]
            if step in held_bytes:
                stack.pop()
                continue
            if waiting[step]:
                stack += [earlier for earlier in reversed(self._before[step]) if earlier not in held_bytes]
                continue
            operands = operands_of(step)
            live_bytes += sum(self._nbytes[tensor] for tensor in {*operands, *self._results[step]} - live)
            live.update(operands, self._results[step])
            held_bytes[step] = live_bytes
            readers.subtract(operands)
            for tensor in {*operands, *self._results[step]}:
                if readers[tensor] <= 0:
                    live.remove(tensor)
                    live_bytes -= self._nbytes[tensor]
            if step in self._sum_of:
                totals[self._sum_of[step].links[0]] = self._program.steps[step].outputs[0]
            for later in self._after[step]:
                waiting[later] -= 1
            last_readers = (
                use.step for tensor in operands if readers[tensor] == 1 for use in self._program.uses[tensor]
            )
            nearby = dict.fromkeys([*last_readers, *self._after[step]])
            stack += [each for each in nearby if each not in held_bytes and not waiting[each] and is_free(each)][::-1]
        return list(held_bytes), list(held_bytes.values())


def _solve_around_peak(program: Program, most_bytes: float) -> list[int] | None:
    """Return an order in which no step holds more than this, if Z3 finds one that moves only steps near the peak.

    Its variables are the position of each step in that window, and the last position at which each tensor is read.
    """
    held_bytes = _held_bytes(program)
    size = min(_WINDOW_STEPS, len(program.steps))
    first = int(np.clip(held_bytes.argmax() - size // 2, 0, len(program.steps) - size))
    window = range(first, first + size)
    is_elsewhere_too_high = np.delete(held_bytes, window).max(initial=0) > most_bytes
    before = predecessors(program, sums=())
    has_choice = any(step - 1 not in before[step] for step in window[1:])
    if is_elsewhere_too_high or not has_choice or _unavoidable_bytes(program) > most_bytes:
        return None

    positions = np.arange(size)
    is_earlier = positions[:, None] < positions

    def allow(is_allowed: Any) -> Floats:
        return np.where(is_allowed, 0.0, math.inf)

    costs = [
        Term((a, b), allow(is_earlier if window[a] in before[window[b]] else is_earlier | is_earlier.T))
        for a, b in itertools.combinations(range(size), 2)
    ]
    loads = []
    variables = size
    for tensor in _held_tensors(program):
        lifetime = _lifetime(program, tensor)
        if lifetime.stop <= window.start or lifetime.start >= window.stop:
            continue
        maker = max(lifetime.start - first, 0)
        is_made_before = lifetime.start < first
        # An input comes with whichever step reads it first, so it counts as held throughout.
        is_made_before |= program.tensors[tensor].origin is Origin.WORKERS
        is_read_after = lifetime.stop > window.stop or tensor in program.results
        users = (step - first for step in window if tensor in program.steps[step].tensors)
        costs += [Term((user, variables), allow(~is_earlier.T)) for user in users]
        for moment in range(size):
            is_live = ((positions <= moment) | is_made_before)[:, None] & ((positions >= moment) | is_read_after)
            loads.append(
                Term((maker, variables), is_live * float(program.tensors[tensor].nbytes), range(moment, moment + 1))
            )
        variables += 1
    costs += [Term((variable,), np.zeros(size)) for variable in range(variables)]
    problem = Problem((size,) * variables, merge_terms(costs), loads, capacity=most_bytes)
    found = smt.minimise(problem, problem.costs, limit=0.0, rlimit=_WINDOW_RLIMIT).best
    if found is None:
        return None
    moved = sorted(window, key=lambda step: found[step - first])
    return [*range(window.start), *moved, *range(window.stop, len(program.steps))]
