"""Builds the one Problem of a window.

It has a variable for each step's mapping, then one for the set of tensors that stream, and then those of `Precedence`.
Each set of streamed tensors is a *variant* of the program, with its own cost model and its own lists of mappings. So
each table has an axis for the variant, and a step's value is a position in that variant's list.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from daskmap.mapping.cost.holding import is_held_to_the_end, is_made_in_the_run
from daskmap.mapping.cost.model import CostModel, CostTerm
from daskmap.mapping.joint.choices import Choices, exact_terms
from daskmap.mapping.joint.precedence import Lifetime, Precedence
from daskmap.mapping.joint.window import Window
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.bounds import relax
from daskmap.mapping.solve.problem import Assignment, Problem, Term, merge_terms
from daskmap.mapping.solve.windows import fix_others
from daskmap.mapping.space.grids import Floats
from daskmap.program.program import Program

_SWAP_FRACTION = 1e-4
"""Two steps that change places cost this fraction of the plan's time, so that they do so only for a gain."""

_Scope = tuple[int, ...]
_Tables = dict[_Scope, Floats]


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
        self._costs: _Tables = {}
        self._reparametrised: _Tables = {}
        self._loads: dict[Lifetime, _Tables] = {}
        for number in range(len(variants)):
            self._add_variant(number)

        loads: list[Term] = []
        for lifetime, tables in self._loads.items():
            for scope, table in tables.items():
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
        reparametrised = [Term(scope, table) for scope, table in self._reparametrised.items()]
        bounding = fix_others(replace(self.problem, costs=reparametrised, loads=[]), self.present, free).costs
        # The terms on fixed variables alone are gone from both, and they differ.
        start = tuple(self.present[variable] for variable in free)
        fixed_seconds = self.problem.cost(self.present) - part.cost(start)
        fixed_bound = sum(term.at(self.present) for term in reparametrised) - sum(term.at(start) for term in bounding)
        bounding.append(Term((0,), np.full(part.sizes[0], fixed_bound - fixed_seconds)))
        found = smt.minimise(part, merge_terms(bounding), part.cost(start) - least_gain_seconds, rlimit).best
        if found is None:
            return None
        changed = dict(zip(free, found, strict=True))
        assignment = tuple(changed.get(variable, value) for variable, value in enumerate(self.present))
        return Answer(assignment[self._selector], assignment[: self._selector], self._precedence.order(assignment))

    def _zeros(self, scope: _Scope) -> Floats:
        return np.zeros([self._sizes[variable] if variable < len(self._sizes) else 2 for variable in scope])

    def _add_variant(self, number: int) -> None:
        model, choices = self._variants[number]
        sizes = tuple(len(each.grids) for each in choices)
        terms = [term for step in range(len(choices)) for term in exact_terms(model, step, choices)]
        costs = merge_terms([Term(term.scope, term.table.seconds) for term in terms])
        for cost in costs:
            self._add(self._costs, cost, number)
        for cost in relax(Problem(sizes, costs, loads=[], capacity=math.inf)).reparametrised:
            # With its least on the variant's own variable, Z3 sees at once how much time a variant leaves to spend.
            least_seconds = np.array(cost.table.min() if np.isfinite(cost.table).any() else 0.0)
            self._add(self._reparametrised, Term(cost.scope, cost.table - least_seconds), number)
            self._add(self._reparametrised, Term((), least_seconds), number)
        for term in terms:
            if term.table.memory.any():
                of_lifetime = self._loads.setdefault(_lifetime(model.program, term), {})
                self._add(of_lifetime, Term(term.scope, term.table.memory), number)
        for step, size in enumerate(sizes):
            # Another variant may have a longer list.
            self._costs[step, self._selector][size:, number] = math.inf
        self._protect_kept_copies(number)

    def _add(self, tables: _Tables, term: Term, variant: int) -> None:
        """Add a term on the steps of one variant to the tables of all."""
        scope = (*term.scope, self._selector)
        listed = tuple(map(slice, term.table.shape))
        tables.setdefault(scope, self._zeros(scope))[..., variant][listed] += term.table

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
