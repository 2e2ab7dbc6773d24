"""The order of a run of steps, as variables of a Problem.

Each pair of steps that could change places has a variable, which is 1 if they do. Memory is checked at each step,
wherever in the run it comes. So a load that the order may put on or off at a step has a variable that is 1 if it is on.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from daskmap.mapping.solve.problem import Assignment, Term
from daskmap.program.program import Program
from daskmap.transforms.reordering import predecessors

_Condition = dict[int, int]
"""The values that some variables must have. It always holds if it is empty."""


class Lifetime(NamedTuple):
    """When memory is taken, in terms that hold for any order."""

    opener: int
    """The step that takes it, or -1 if it is there from the start."""
    closers: tuple[int, ...]
    """It is held until the last of these steps has run. A number past the last step stands for the program's end."""
    is_on_at_opener: bool = True


def movable_pairs(program: Program, run: range) -> list[tuple[int, int]]:
    """Return the pairs of the run's steps that may change places. The step that lays out a tensor stays its first."""
    before = [set(earlier) for earlier in predecessors(program, sums=())]
    for tensor, (layout_step, _) in program.layout_steps.items():
        for use in program.uses[tensor]:
            before[use.step].add(layout_step)
    for step in run:
        before[step] = before[step].union(*(before[earlier] for earlier in before[step] if earlier in run))
    return [(first, second) for first, second in itertools.combinations(run, 2) if first not in before[second]]


class Precedence:
    """Numbers its variables from `first_variable` on. Each has the values 0 and 1."""

    def __init__(self, run: range, movable: Sequence[tuple[int, int]], first_variable: int) -> None:
        self._run = run
        self._first_variable = first_variable
        self.swaps = {pair: variable for variable, pair in enumerate(movable, start=first_variable)}
        """For each pair of steps that may change places, the variable that says whether they do."""
        self.present: list[int] = [0] * len(movable)
        """The value of each variable in the present order."""
        self.constraints: list[Term] = []
        """Costs that are infinite where the variables describe no order, and otherwise 0."""
        self._switches: dict[tuple[Lifetime, int], int] = {}
        for a, b, c in itertools.permutations(run, 3):
            is_cycle = self._all_precede((a, b), (b, c), (c, a))
            if a < min(b, c) and is_cycle is not None:
                self._forbid(is_cycle)

    def _all_precede(self, *pairs: tuple[int, int]) -> _Condition | None:
        """Return the condition under which each pair's first step runs before its second, or None if there is none."""
        condition = {}
        for first, second in pairs:
            variable = self.swaps.get((min(first, second), max(first, second)))
            if variable is not None:
                condition[variable] = int(first > second)
            elif first > second:
                return None
        return condition

    def _forbid(self, condition: Mapping[int, int]) -> None:
        scope = tuple(sorted(condition))
        table = np.zeros((2,) * len(scope))
        table[tuple(condition[variable] for variable in scope)] = math.inf
        self.constraints.append(Term(scope, table))

    def switches(self, lifetime: Lifetime, step: int) -> tuple[int, ...] | None:
        """Return the variables, one or none, that are 1 if a load is on during a step. Return None if it never is."""
        if step == lifetime.opener:
            return () if lifetime.is_on_at_opener else None
        closers = (closer for closer in lifetime.closers if closer != lifetime.opener)
        alternatives = (self._all_precede((lifetime.opener, step), (step, closer)) for closer in closers)
        conditions = [condition for condition in alternatives if condition is not None]
        if not conditions:
            return None
        if not all(conditions):
            return ()
        if (lifetime, step) not in self._switches:
            variable = self._switches[lifetime, step] = self._first_variable + len(self.present)
            self.present.append(int(any(not any(condition.values()) for condition in conditions)))
            for condition in conditions:
                self._forbid(condition | {variable: 0})
        return (self._switches[lifetime, step],)

    def order(self, assignment: Assignment) -> list[int]:
        """Return the run's steps in the order that an assignment gives them."""
        positions = {step: step for step in self._run}
        for (first, second), variable in self.swaps.items():
            positions[first] += assignment[variable]
            positions[second] -= assignment[variable]
        return sorted(self._run, key=positions.__getitem__)
