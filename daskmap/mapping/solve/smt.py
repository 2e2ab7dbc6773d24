"""Lets Z3 pick among the values that the bounds left.

Each value is a Boolean. A sum of terms is a pseudo-Boolean constraint, in which a term on several variables is a
ladder of Booleans, one for each of its distinct entries. The allowed cost descends until nothing satisfies it.
Weights are rounded down, so that Z3 never excludes an assignment wrongly, and each answer is checked unrounded.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms
from daskmap.program.items import Ints

_MAX_UNITS = 2**28
"""The largest bound of any constraint. Z3 refuses weights of 2**31."""
_MAX_CHECKS = 200


@dataclass(frozen=True, slots=True)
class Verdict:
    """The best assignment that Z3 found, if it found any."""

    best: Assignment | None
    is_proven: bool
    """Whether nothing that fits is cheaper than `best`; or, without one, than the limit."""


@dataclass(frozen=True, slots=True)
class _WeightedSum:
    """The sum `offset + unit * (the weights of the Booleans that are true)`."""

    weights: dict[str, int]
    offset: float
    unit: float

    def at_most(self, limit: float) -> str:
        """Return the assertion that the sum is within the limit."""
        units = math.floor((limit - self.offset) / self.unit + 1e-6)
        if units < 0:
            return "(assert false)"
        if not self.weights:
            return "(assert true)"
        weights = " ".join(map(str, self.weights.values()))
        booleans = " ".join(self.weights)
        return f"(assert ((_ pble {units} {weights}) {booleans}))"


class _Encoder:
    """Writes SMT-LIB text, which Z3 reads some 25 times faster than z3py builds the same clauses."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self.booleans = [[self._declare() for _ in range(size)] for size in sizes]
        """The name of the Boolean for each value of each variable."""
        for of_variable in self.booleans:
            names = " ".join(of_variable)
            self.lines.append(f"(assert (or {names})) (assert ((_ at-most 1) {names}))")

    def _declare(self) -> str:
        name = f"b{next(self._numbers)}"
        self.lines.append(f"(declare-const {name} Bool)")
        return name

    def exclude(self, variables: Sequence[int], values: Sequence[int], unless: str = "false") -> None:
        """Forbid the variables to take these values together, unless that Boolean is true."""
        pairs = zip(variables, values, strict=True)
        literals = " ".join(f"(not {self.booleans[variable][value]})" for variable, value in pairs)
        self.lines.append(f"(assert (or {literals} {unless}))")

    def encode_sum(self, terms: Sequence[Term], limit: float) -> _WeightedSum:
        """Return the sum of the terms, which may then be held to `limit` or to anything lower."""
        offset = math.fsum(float(term.table.min()) for term in terms)
        slack = limit - offset
        unit = max(slack, abs(limit) * 1e-3, 1e-300) / _MAX_UNITS
        weights: dict[str, int] = {}
        for term in terms:
            excess = term.table - term.table.min()
            is_allowed = excess <= slack + unit
            levels = np.floor(np.where(is_allowed, excess, 0) / unit).astype(np.int64)
            for values in np.argwhere(~is_allowed).tolist():
                self.exclude(term.scope, values)
            if len(term.scope) == 1:
                by_value = zip(self.booleans[term.scope[0]], levels.tolist(), strict=True)
                weights |= {name: level for name, level in by_value if level}
            else:
                weights |= self._encode_ladder(term.scope, levels)
        return _WeightedSum(weights, offset, unit)

    def _encode_ladder(self, scope: Sequence[int], levels: Ints) -> dict[str, int]:
        """Declare a Boolean for each level that a term's values can reach, and return the weight that each adds."""
        weights = {}
        rungs = {0: "true"}
        for below, level in itertools.pairwise(np.union1d(levels, [0]).tolist()):
            rungs[level] = self._declare()
            weights[rungs[level]] = level - below
            self.lines.append(f"(assert (=> {rungs[level]} {rungs[below]}))")
        for values in np.argwhere(levels).tolist():
            self.exclude(scope, values, unless=rungs[levels[tuple(values)]])
        return weights


def minimise(problem: Problem, reparametrised: Sequence[Term], limit: float, rlimit: int) -> Verdict:
    """Find the cheapest assignment that fits and costs at most `limit`, as far as `rlimit` units of Z3's work reach.

    The `reparametrised` terms bound the cost from below with tighter minima. Holding them to the limit too adds
    nothing logically, but lets Z3 refute in few steps what it could not otherwise.
    """
    import z3

    if problem.is_forbidden:
        return Verdict(None, is_proven=True)
    limit = min(limit, problem.most_cost) * (1 + TOLERANCE / 4)
    encoder = _Encoder(problem.sizes)
    costs = [encoder.encode_sum(reparametrised, limit)]
    if reparametrised is not problem.costs and problem.tight_moments:
        costs.append(encoder.encode_sum(problem.costs, limit))
    for moment in problem.tight_moments:
        loads = merge_terms([term for term in problem.loads if moment in term.during])
        usage = encoder.encode_sum(loads, problem.capacity)
        encoder.lines.append(usage.at_most(problem.capacity))

    # A context of its own and a limit on work, not on time, give the same answer in any thread or process.
    solver = z3.SolverFor("QF_FD", ctx=z3.Context())

    def read_assignment() -> Assignment:
        model = solver.model()

        def true_value(booleans: list[str]) -> int:
            truths = (z3.is_true(model[z3.Bool(name, solver.ctx)]) for name in booleans)
            return next(value for value, is_true in enumerate(truths) if is_true)

        return tuple(map(true_value, encoder.booleans))

    best = None
    spent = 0
    for _ in range(_MAX_CHECKS):
        encoder.lines += [cost.at_most(limit) for cost in costs]
        solver.from_string("\n".join(encoder.lines))
        encoder.lines.clear()
        solver.set(rlimit=rlimit - spent)
        answer = solver.check()
        if answer == z3.unknown and "keyboard" in solver.reason_unknown():
            raise KeyboardInterrupt  # Z3 takes the signal, and Python never sees it.
        if answer != z3.sat:
            return Verdict(best, is_proven=answer == z3.unsat)
        assignment = read_assignment()
        encoder.exclude(range(len(assignment)), assignment)
        assignment = problem.descend(assignment)
        if problem.fits(assignment) and problem.cost(assignment) <= limit:
            best = assignment
            limit = problem.cost(assignment) * (1 - TOLERANCE)
            if not limit:  # No cost is negative.
                return Verdict(best, is_proven=True)
        spent = int(solver.statistics().get_key_value("rlimit count"))
        if spent >= rlimit:
            break
    return Verdict(best, is_proven=False)
