"""Lower bounds on a Problem, and on each value of each variable, with a good choice found along the way.

Costs are passed between neighbouring terms without changing any choice's total, as in Kolmogorov's sequential
tree-reweighted message passing (2006); the sum of the terms' minima is then a bound. It is exact for chains
and trees. The capacity enters through a Lagrange multiplier for each moment.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms
from daskmap.mapping.space.grids import Floats

_SWEEPS = 12
_PRICINGS = 30


@dataclass(frozen=True, slots=True)
class Relaxation:
    bound: float
    floors: list[Floats]
    """For each value of each variable, the least cost of a choice that has it and fits."""
    best: Assignment | None
    """The cheapest choice that was seen to fit."""
    shifted: list[Term]
    """Terms whose sum is at most the cost of any choice that fits, and whose minima sum to about `bound`."""


class _Dual:
    def __init__(self, problem: Problem, ceiling: float) -> None:
        self._ceiling = ceiling
        self._earlier: list[list[tuple[int, int]]] = [[] for _ in problem.sizes]
        self._later: list[list[tuple[int, int]]] = [[] for _ in problem.sizes]
        self._messages: dict[tuple[int, int], Floats] = {}
        """(a, b): what the term on a and b has passed to a."""
        for a, b in {term.scope: None for term in problem.costs + problem.loads if len(term.scope) == 2}:
            self._later[a].append((a, b))
            self._earlier[b].append((b, a))
            self._messages[a, b], self._messages[b, a] = (np.zeros(problem.sizes[a]), np.zeros(problem.sizes[b]))
        self.floors = [np.full(size, -np.inf) for size in problem.sizes]

    def reset(self, terms: Sequence[Term], constant: float) -> None:
        """Take other tables, and start from the messages that suited the last ones."""
        self._tables = {term.scope: term.table for term in merge_terms(terms)}
        self._minima = {term.scope: float(term.table.min()) for term in self.shifted()}
        self.bound = constant + math.fsum(self._minima.values())

    def _table(self, a: int, b: int) -> Floats:
        return self._tables[a, b] if a < b else self._tables[b, a].T

    def shifted(self) -> list[Term]:
        terms = []
        for scope, table in self._tables.items():
            if len(scope) == 2:
                table = table - self._messages[scope][:, None] - self._messages[scope[1], scope[0]]
            else:
                table = table + sum(self._messages[edge] for edge in self._earlier[scope[0]] + self._later[scope[0]])
            terms.append(Term(scope, table))
        return terms

    def sweep(self, forward: bool, first: bool = False) -> None:
        """Each variable collects from its terms, then hands on to those ahead of it.

        Sweeps alternate, so after the `first` the terms ahead have nothing new to give.
        """
        variables = range(len(self.floors))
        for a in variables if forward else reversed(variables):
            ahead, behind = (self._later[a], self._earlier[a]) if forward else (self._earlier[a], self._later[a])
            for _, b in ahead * first + behind:
                # The cap keeps messages finite where a value has no allowed partner.
                self._messages[a, b] = np.minimum((self._table(a, b) - self._messages[b, a]).min(axis=1), self._ceiling)
                self.bound -= self._minima[min(a, b), max(a, b)]
                self._minima[min(a, b), max(a, b)] = 0.0
            belief = self._tables[a,] + sum(self._messages[edge] for edge in ahead + behind)
            least = float(belief.min())
            self.bound += least - self._minima[a,]
            self._minima[a,] = least
            excess = belief - least
            self.floors[a] = np.maximum(self.floors[a], self.bound + excess)
            for edge in ahead:
                self._messages[edge] = self._messages[edge] - excess / max(len(ahead), 0 if first else len(behind))

    def decode(self) -> Assignment:
        """After a forward sweep: decide the last variable first, and each given those after it."""
        choice = [0] * len(self.floors)
        for a in reversed(range(len(choice))):
            cost = self._tables[a,] + sum(self._messages[edge] for edge in self._earlier[a])
            choice[a] = int(np.argmin(cost + sum(self._tables[edge][:, choice[edge[1]]] for edge in self._later[a])))
        return tuple(choice)

    def ascend(self, sweeps: int) -> Assignment:
        self.sweep(forward=True, first=True)
        for _ in range(sweeps):
            before = self.bound
            self.sweep(forward=False)
            self.sweep(forward=True)
            if self.bound - before <= TOLERANCE * abs(before):
                break
        choice = self.decode()
        self.sweep(forward=False)
        return choice


def relax(problem: Problem, upper: float = math.inf) -> Relaxation:
    """`upper` is the cost of some choice that fits, if one is known."""
    if problem.is_forbidden:
        return Relaxation(math.inf, [np.full(size, np.inf) for size in problem.sizes], None, problem.costs)
    ceiling = 1e3 * min(problem.most_cost, upper)
    dual, costs = _Dual(problem, ceiling), problem.costs
    if loads := problem.loads if problem.tight_moments else []:
        costs = costs + [Term((variable,), ceiling * mask) for variable, mask in enumerate(problem.impossible())]
    prices = np.zeros(len(problem.sizes))
    best: Assignment | None = None
    best_cost, bound, pace = math.inf, -math.inf, 1.0
    shifted: list[Term] = []
    seen: set[Assignment] = set()
    for attempt in range(_PRICINGS):
        rents = np.concatenate([[0], np.cumsum(prices)]) / problem.capacity
        rented = [Term(t.scope, t.table * (rents[t.during.stop] - rents[t.during.start])) for t in problem.loads]
        dual.reset(costs + rented, -float(prices.sum()))
        decoded = dual.ascend(2 if attempt else _SWEEPS)
        if dual.bound > bound:
            bound, shifted = dual.bound, dual.shifted()
            shifted[0] = Term(shifted[0].scope, shifted[0].table - prices.sum())
        else:
            pace *= 0.7
        if decoded not in seen:
            seen.add(decoded)
            polished = problem.polished(decoded)
            if problem.fits(polished) and problem.cost(polished) < best_cost:
                best, best_cost = polished, problem.cost(polished)
        target = min(upper, best_cost)
        slope = problem.usage(decoded) / problem.capacity - 1
        slope[(prices == 0) & (slope < 0)] = 0
        if not loads or not slope.any() or bound >= target * (1 - TOLERANCE):
            break
        # Polyak's step towards the best cost known, or towards a guess at it.
        step = pace * (min(target, 1.5 * bound) - dual.bound) / (slope @ slope)
        prices = np.maximum(prices + step * slope, 0)
    return Relaxation(bound, dual.floors, best, shifted)
