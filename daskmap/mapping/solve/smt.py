"""Z3 picks among the values that the bounds left.

Each value is a Boolean. A sum of terms is a pseudo-Boolean constraint, in which a term on two variables is a
ladder of Booleans, one for each of its distinct entries. The allowed cost descends until nothing satisfies it.
Weights are rounded down, so that Z3 never excludes a choice wrongly, and each answer is checked unrounded.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms

_UNITS = 2**28
"""The largest bound of any constraint. Z3 refuses weights of 2**31."""
_MOST_CHECKS = 200


@dataclass(frozen=True, slots=True)
class Verdict:
    best: Assignment | None
    proven: bool
    """Nothing that fits is cheaper than `best`; or, without one, than the limit."""


@dataclass(frozen=True, slots=True)
class _Sum:
    weights: dict[str, int]
    offset: float
    unit: float

    def at_most(self, limit: float) -> str:
        units = math.floor((limit - self.offset) / self.unit + 1e-6)
        if units < 0 or not self.weights:
            return f"(assert {'false' if units < 0 else 'true'})"
        return f"(assert ((_ pble {units} {' '.join(map(str, self.weights.values()))}) {' '.join(self.weights)}))"


class _Encoder:
    """Writes SMT-LIB text, which Z3 reads some 25 times faster than z3py builds the same clauses."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.lines: list[str] = []
        self._fresh = itertools.count()
        self.names = [[self._declare() for _ in range(size)] for size in sizes]
        for names in self.names:
            self.lines.append(f"(assert (or {' '.join(names)})) (assert ((_ at-most 1) {' '.join(names)}))")

    def _declare(self) -> str:
        name = f"b{next(self._fresh)}"
        self.lines.append(f"(declare-const {name} Bool)")
        return name

    def exclude(self, variables: Sequence[int], values: Sequence[int], unless: str = "false") -> None:
        literals = " ".join(f"(not {self.names[a][value]})" for a, value in zip(variables, values, strict=True))
        self.lines.append(f"(assert (or {literals} {unless}))")

    def total(self, terms: Sequence[Term], limit: float) -> _Sum:
        """The sum of the terms, which may then be held to `limit` or to anything lower."""
        offset = math.fsum(float(term.table.min()) for term in terms)
        room = limit - offset
        unit = max(room, abs(limit) * 1e-3, 1e-300) / _UNITS
        weights: dict[str, int] = {}
        for term in terms:
            excess = term.table - term.table.min()
            allowed = excess <= room + unit
            levels = np.floor(np.where(allowed, excess, 0) / unit).astype(np.int64)
            for values in np.argwhere(~allowed).tolist():
                self.exclude(term.scope, values)
            if len(term.scope) == 1:
                weights |= {
                    n: level for n, level in zip(self.names[term.scope[0]], levels.tolist(), strict=True) if level
                }
                continue
            rungs = {0: "true"}
            for below, level in itertools.pairwise(np.union1d(levels, [0]).tolist()):
                rungs[level] = self._declare()
                weights[rungs[level]] = level - below
                self.lines.append(f"(assert (=> {rungs[level]} {rungs[below]}))")
            for a, b in np.argwhere(levels).tolist():
                self.exclude(term.scope, (a, b), unless=rungs[levels[a, b]])
        return _Sum(weights, offset, unit)


def cheapest(problem: Problem, shifted: Sequence[Term], limit: float, rlimit: int) -> Verdict:
    """The cheapest choice that fits and costs at most `limit`, as far as `rlimit` units of Z3's work reach.

    `shifted` bounds the cost from below with tighter minima. Holding it to the limit too adds nothing
    logically, but lets Z3 refute in few steps what it could not otherwise.
    """
    import z3

    if problem.is_forbidden:
        return Verdict(None, proven=True)
    limit = min(limit, problem.most_cost) * (1 + TOLERANCE / 4)
    encoder = _Encoder(problem.sizes)
    sums = [encoder.total(terms, limit) for terms in ([shifted, problem.costs] if problem.tight_moments else [shifted])]
    for moment in problem.tight_moments:
        loads = merge_terms([term for term in problem.loads if moment in term.during])
        encoder.lines.append(encoder.total(loads, problem.capacity).at_most(problem.capacity))

    # A context of its own and a limit on work, not on time, give the same answer in any thread or process.
    solver = z3.SolverFor("QF_FD", ctx=z3.Context())
    best, spent = None, 0
    for _ in range(_MOST_CHECKS):
        solver.from_string("\n".join([*encoder.lines, *(each.at_most(limit) for each in sums)]))
        encoder.lines.clear()
        solver.set(rlimit=rlimit - spent)
        if (answer := solver.check()) != z3.sat:
            if answer == z3.unknown and "keyboard" in solver.reason_unknown():
                raise KeyboardInterrupt  # Z3 takes the signal, and Python never sees it.
            return Verdict(best, proven=answer == z3.unsat)
        model = solver.model()
        choice = tuple(
            next(value for value, name in enumerate(names) if z3.is_true(model[z3.Bool(name, solver.ctx)]))
            for names in encoder.names
        )
        encoder.exclude(range(len(choice)), choice)
        choice = problem.polished(choice)
        if problem.fits(choice) and problem.cost(choice) <= limit:
            best, limit = choice, problem.cost(choice) * (1 - TOLERANCE)
        if (spent := int(solver.statistics().get_key_value("rlimit count"))) >= rlimit:
            break
    return Verdict(best, proven=False)
