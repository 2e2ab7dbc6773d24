"""Builds the one Problem of a window.

It has a variable for each step's mapping, then one for the set of tensors that stream, and then those of `Precedence`.
Each set of streamed tensors is a *variant* of the program, with its own cost model and its own lists of mappings. So
each table has an axis for the variant, and a step's value is a position in that variant's list.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.holding import is_held_to_the_end, is_made_in_the_run
from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.joint.choices import Choices, exact_terms
from daskmap.mapping.joint.precedence import Lifetime, Precedence
from daskmap.mapping.joint.window import Window
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.problem import Assignment, Problem, Term, merge_terms
from daskmap.mapping.solve.windows import fix_others
from daskmap.mapping.space.grids import Floats
from daskmap.program.program import Program

_SWAP_FRACTION = 1e-4
"""Two steps that change places cost this fraction of the plan's time, so that they do so only for a gain."""

_Scope = tuple[int, ...]


class Variant(NamedTuple):
    """The program with one set of streamed tensors, and what each of its steps may choose."""

    model: CostModel
    choices: list[Choices]


class Answer(NamedTuple):
    variant: int
    values: Assignment
    """For each step, a position among the variant's choices."""
    run: list[int]
    """The steps of the window's run, in their new order."""


class JointProblem:
    """The first variant, with the first choice of each step and the order as it is, must be the present plan."""

    def __init__(self, variants: Sequence[Variant], window: Window, movable: Sequence[tuple[int, int]], memory: int):
        self._variants = variants
        self._window = window
        steps = len(variants[0].choices)
        self._selector = steps
        self._precedence = Precedence(window.run, movable, first_variable=steps + 1)
        widths = np.max([[len(each.grids) for each in variant.choices] for variant in variants], axis=0)
        self._sizes = (*widths.tolist(), len(variants))
        self._costs: dict[_Scope, Floats] = {}
        self._loads: dict[tuple[_Scope, Lifetime], Floats] = {}
        for number in range(len(variants)):
            self._add_variant(number)

        loads: list[Term] = []
        for (scope, lifetime), table in self._loads.items():
            loads += self._timed(scope, lifetime, table)
        base_bytes = np.array([variant.model.base_bytes for variant in variants])
        loads.append(Term((self._selector,), base_bytes, range(steps)))
        costs = [Term(scope, table) for scope, table in self._costs.items()]
        swap_cost = np.array([0.0, _SWAP_FRACTION * sum(float(term.table.flat[0]) for term in costs)])
        costs += [Term((swap,), swap_cost) for swap in self._precedence.swaps.values()]
        sizes = self._sizes + (2,) * len(self._precedence.present)
        self.problem = Problem(sizes, merge_terms(costs + self._precedence.constraints), loads, memory)
        self.present = (*[0] * len(self._sizes), *self._precedence.present)

    def solve(self, least_gain_seconds: float, rlimit: int) -> Answer | None:
        """Return the fastest answer that Z3 finds, if that gains so much on the present plan."""
        free = [variable for variable, size in enumerate(self.problem.sizes) if size > 1]
        if not free:
            return None
        part = fix_others(self.problem, self.present, free)
        limit = part.cost(tuple(self.present[variable] for variable in free)) - least_gain_seconds
        found = smt.minimise(part, part.costs, limit, rlimit).best
        if found is None:
            return None
        changed = dict(zip(free, found, strict=True))
        assignment = tuple(changed.get(variable, value) for variable, value in enumerate(self.present))
        return Answer(assignment[self._selector], assignment[: self._selector], self._precedence.order(assignment))

    def _zeros(self, scope: _Scope) -> Floats:
        return np.zeros([self._sizes[variable] if variable < len(self._sizes) else 2 for variable in scope])

    def _add_variant(self, number: int) -> None:
        model, choices = self._variants[number]
        for step, of_step in enumerate(choices):
            for term in exact_terms(model, step, choices):
                scope = (*term.scope, self._selector)
                listed = tuple(slice(len(choices[each].grids)) for each in term.scope)
                self._costs.setdefault(scope, self._zeros(scope))[..., number][listed] += term.table.seconds
                if term.table.memory.any():
                    key = (scope, _lifetime(model.program, term))
                    self._loads.setdefault(key, self._zeros(scope))[..., number][listed] += term.table.memory
            # Another variant may have a longer list.
            self._costs[step, self._selector][len(of_step.grids) :, number] = math.inf
        self._protect_kept_copies(number)

    def _protect_kept_copies(self, number: int) -> None:
        """Forbid a step to reuse a copy if it, or the step that gathers that, changes places with another reader."""
        model, choices = self._variants[number]
        program = model.program
        for use, source in program.reuse_sources.items():
            reusing = np.flatnonzero(choices[use.step].grids.reuses[use.read])
            readers = {each.step for each in program.uses[program.steps[use.step].inputs[use.read]]}
            for pair, swap in self._precedence.swaps.items():
                if len(reusing) and readers.issuperset(pair) and (use.step in pair or source.step in pair):
                    scope = (use.step, self._selector, swap)
                    self._costs.setdefault(scope, self._zeros(scope))[reusing, number, 1] = math.inf

    def _timed(self, scope: _Scope, lifetime: Lifetime, table: Floats) -> Iterator[Term]:
        """Yield the loads of memory that has this lifetime: before the run, after it, and at each of its steps."""
        run = self._window.run
        start = max(lifetime.opener + (not lifetime.is_on_at_opener), 0)
        stop = min(max(lifetime.closers) + 1, self._selector)
        for during in (range(start, min(stop, run.start)), range(max(start, run.stop), stop)):
            if during:
                yield Term(scope, table, during)
        for step in run:
            switches = self._precedence.switches(lifetime, step)
            if switches is not None:
                switched = np.stack([np.zeros_like(table), table], axis=-1) if switches else table
                yield Term(scope + switches, switched, range(step, step + 1))


def _lifetime(program: Program, term: CostTerm) -> Lifetime:
    """Return when a term's memory is taken."""
    step = term.scope[-1]
    if term.reused_bytes is not None:
        return Lifetime(term.scope[0], (step,), is_on_at_opener=False)
    if not term.is_held or term.tensor is None:
        return Lifetime(step, (step,))
    opener = step if is_made_in_the_run(program, term.tensor) else -1
    if is_held_to_the_end(program, term.tensor):
        return Lifetime(opener, (len(program.steps),))
    return Lifetime(opener, tuple(sorted({step, *(use.step for use in program.uses[term.tensor])})))
