"""Chooses the parts of a plan that are worth solving again: where a step loses time, and what takes its memory."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.schedule import Schedule
from daskmap.program.lifetimes import overlap_in_time
from daskmap.program.program import Program, TensorId
from daskmap.program.values import Origin

_RUN_STEPS = 8
_HOLDING_STEPS = 3
_MAX_SWITCHED_TENSORS = 3
_MAX_FREE_STEPS = 14
_LEAST_LOSS = 0.01
"""A step gets a window only if it spends this fraction of the plan's time on other things than arithmetic."""


class Window(NamedTuple):
    """What is free in one problem. All else stays as the present plan has it."""

    run: range
    """The steps that may change places."""
    switched: tuple[TensorId, ...]
    """The tensors that may stream though they are held now, or the other way round."""
    free_steps: tuple[int, ...]
    """The steps that may take another mapping: the run, all that touch those tensors, and some that hold memory."""


def promising_runs(program: Program, schedule: Schedule) -> Iterator[range]:
    """Yield runs of steps around those that lose most time. No run is centred on a step of an earlier one."""
    losses = np.array([cost.lost_seconds for cost in schedule.costs])
    # Only a step that is near the budget can gain by what others give up.
    scores = losses * [cost.peak_bytes / schedule.memory for cost in schedule.costs]
    size = min(_RUN_STEPS, len(program.steps))
    covered: set[int] = set()
    for step in np.argsort(-scores, kind="stable").tolist():
        if step not in covered and losses[step] > _LEAST_LOSS * schedule.seconds:
            first = int(np.clip(step - size // 2, 0, len(program.steps) - size))
            run = range(first, first + size)
            covered.update(run)
            yield run


def choose_window(model: CostModel, terms: Sequence[CostTerm], run: range, switchable: Sequence[TensorId]) -> Window:
    """Return the window around a run, given the `terms` of the present plan's cost."""
    program = model.program
    free_steps = set(run)
    switched: list[TensorId] = []
    for tensor in _most_promising_first(program, switchable):
        users = _steps_touching(program, tensor)
        is_live = bool(users) and overlap_in_time(range(min(users), max(users) + 1), run)
        if is_live and len(switched) < _MAX_SWITCHED_TENSORS and len(free_steps.union(users)) <= _MAX_FREE_STEPS:
            switched.append(tensor)
            free_steps.update(users)
    holders = (step for step in _holders(terms, run, len(program.steps)) if step not in free_steps)
    room = min(_HOLDING_STEPS, _MAX_FREE_STEPS - len(free_steps))
    return Window(run, tuple(switched), tuple(sorted([*free_steps, *itertools.islice(holders, room)])))


def _most_promising_first(program: Program, tensors: Sequence[TensorId]) -> list[TensorId]:
    """Take in turn a streamed tensor that is read most, and a held one that frees most memory for each read."""

    def nbytes(tensor: TensorId) -> int:
        return program.tensors[tensor].nbytes

    def reads(tensor: TensorId) -> int:
        return max(len(program.uses[tensor]), 1)

    streamed = [tensor for tensor in tensors if program.tensors[tensor].origin is Origin.STORED]
    held = [tensor for tensor in tensors if tensor not in streamed]
    streamed.sort(key=lambda tensor: -nbytes(tensor) * reads(tensor))
    held.sort(key=lambda tensor: -nbytes(tensor) / reads(tensor))
    return [tensor for pair in itertools.zip_longest(streamed, held) for tensor in pair if tensor is not None]


def _steps_touching(program: Program, tensor: TensorId) -> list[int]:
    """Return the steps that make or read a tensor, in order."""
    return [number for number, step in enumerate(program.steps) if tensor in step.tensors]


def _holders(terms: Sequence[CostTerm], run: range, steps: int) -> list[int]:
    """Return the steps that could free memory during a run, those that could free most first."""
    savings = np.zeros(steps)
    for term in terms:
        if overlap_in_time(term.during, run):
            savings[term.scope[-1]] += term.table.memory.item() - term.least_memory
    return [step for step in np.argsort(-savings, kind="stable").tolist() if savings[step] > 0]
