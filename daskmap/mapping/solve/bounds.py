"""Lower bounds on a Problem, and on each value of each variable, with a good assignment found along the way.

Costs are passed between neighbouring terms without changing any assignment's total, as in Kolmogorov's sequential
tree-reweighted message passing (2006); the sum of the terms' minima is then a bound. It is exact for chains
and trees. The capacity enters through a Lagrange multiplier for each moment, which subgradient steps adjust.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskmap.mapping.progress import track
from daskmap.mapping.solve.problem import PROHIBITIVE, TOLERANCE, Assignment, Problem, Term, merge_terms
from daskmap.mapping.space.grids import Floats

_FIRST_SWEEPS = 12
_LATER_SWEEPS = 2
"""After the multipliers change, the old messages are a good start."""
_STEP_DECAY = 0.7
"""The steps shrink by this factor whenever one fails to raise the bound."""
_OPTIMUM_GUESS = 1.5
"""The optimum is guessed to be at most this many times the bound."""

_Edge = tuple[int, int]
"""A variable, and a neighbour with which it shares a term."""


@dataclass(frozen=True, slots=True)
class Relaxation:
    """What `relax` learnt about a Problem."""

    bound: float
    """No assignment that fits costs less."""
    lower_bounds: list[Floats]
    """For each value of each variable, the least cost of an assignment that has it and fits."""
    best: Assignment | None
    """The cheapest assignment that was seen to fit."""
    reparametrised: list[Term]
    """Terms whose sum is at most the cost of any assignment that fits, and whose minima sum to about `bound`."""
    multipliers: Floats | None = None
    """For each moment, the cost of using the whole capacity, at which `bound` was found."""
    proposals: tuple[Assignment, ...] = ()
    """The assignments that the messages suggested at each price of memory, and what a descent made of them."""


class _MessagePassing:
    """Raises a lower bound on a sum of terms. No message exceeds `ceiling`."""

    def __init__(self, problem: Problem, ceiling: float) -> None:
        self._ceiling = ceiling
        self._edges_to_earlier: list[list[_Edge]] = [[] for _ in problem.sizes]
        self._edges_to_later: list[list[_Edge]] = [[] for _ in problem.sizes]
        self._messages: dict[_Edge, Floats] = {}
        """For an edge (a, b), the cost that the term on a and b has passed to each value of a."""
        pairs = (term.scope for term in problem.costs + problem.loads if len(term.scope) == 2)
        for a, b in dict.fromkeys(pairs):
            self._edges_to_later[a].append((a, b))
            self._edges_to_earlier[b].append((b, a))
            self._messages[a, b] = np.zeros(problem.sizes[a])
            self._messages[b, a] = np.zeros(problem.sizes[b])
        self.lower_bounds = [np.full(size, -np.inf) for size in problem.sizes]

    def reset(self, terms: Sequence[Term], constant: float) -> None:
        """Take other terms and a constant to add to them, and start from the messages that suited the last ones."""
        self._tables = {term.scope: term.table for term in merge_terms(terms)}
        self._minima = {term.scope: float(term.table.min()) for term in self.reparametrise()}
        self.bound = constant + math.fsum(self._minima.values())

    def _pair_table(self, a: int, b: int) -> Floats:
        return self._tables[a, b] if a < b else self._tables[b, a].T

    def _belief(self, a: int, edges: list[_Edge]) -> Floats:
        """Return the cost of each value of a variable, with the messages along these edges."""
        return self._tables[a,] + sum(self._messages[edge] for edge in edges)

    def reparametrise(self) -> list[Term]:
        """Return the terms with each message moved from its pair to its variable. No assignment's total changes."""
        terms = []
        for scope, table in self._tables.items():
            if len(scope) == 2:
                a, b = scope
                table = table - self._messages[a, b][:, None] - self._messages[b, a]
            else:
                (a,) = scope
                table = self._belief(a, self._edges_to_earlier[a] + self._edges_to_later[a])
            terms.append(Term(scope, table))
        return terms

    def sweep(self, forward: bool, is_first: bool = False) -> None:
        """Let each variable in turn collect costs from its pairs, and hand its excess on to the pairs ahead of it.

        Sweeps alternate in direction, so after the first the pairs ahead have nothing new to give.
        """
        variables = range(len(self.lower_bounds))
        for a in variables if forward else reversed(variables):
            ahead = self._edges_to_later[a] if forward else self._edges_to_earlier[a]
            behind = self._edges_to_earlier[a] if forward else self._edges_to_later[a]
            for _, b in ahead + behind if is_first else behind:
                least_by_value = (self._pair_table(a, b) - self._messages[b, a]).min(axis=1)
                # The ceiling keeps messages finite where a value has no allowed partner.
                self._messages[a, b] = np.minimum(least_by_value, self._ceiling)
                pair = (min(a, b), max(a, b))
                self.bound -= self._minima[pair]
                self._minima[pair] = 0.0

            belief = self._belief(a, ahead + behind)
            least_cost = float(belief.min())
            self.bound += least_cost - self._minima[a,]
            self._minima[a,] = least_cost
            excess_cost = belief - least_cost
            self.lower_bounds[a] = np.maximum(self.lower_bounds[a], self.bound + excess_cost)

            chains = len(ahead) if is_first else max(len(ahead), len(behind))
            for edge in ahead:
                self._messages[edge] = self._messages[edge] - excess_cost / chains

    def decode(self) -> Assignment:
        """Decide the last variable first, and each other given those after it. A forward sweep must precede this."""
        assignment = [0] * len(self.lower_bounds)
        for a in reversed(range(len(assignment))):
            earlier_cost = self._belief(a, self._edges_to_earlier[a])
            later_cost = sum(self._tables[a, b][:, assignment[b]] for _, b in self._edges_to_later[a])
            assignment[a] = int(np.argmin(earlier_cost + later_cost))
        return tuple(assignment)

    def ascend(self, most_sweeps: int) -> Assignment:
        """Sweep back and forth until the bound stops rising, and return the assignment that the messages suggest."""
        self.sweep(forward=True, is_first=True)
        for _ in range(most_sweeps):
            before = self.bound
            self.sweep(forward=False)
            self.sweep(forward=True)
            if self.bound - before <= TOLERANCE * abs(before):
                break
        assignment = self.decode()
        self.sweep(forward=False)
        return assignment


def relax(
    problem: Problem, known_cost: float = math.inf, subgradient_steps: int = 30, multipliers: Floats | None = None
) -> Relaxation:
    """Bound a problem from below. `known_cost` is that of some assignment that fits, if one is known.

    The `multipliers` of a similar problem are a better start than zeros.
    """
    if problem.is_forbidden:
        lower_bounds: list[Floats] = [np.full(size, np.inf) for size in problem.sizes]
        return Relaxation(math.inf, lower_bounds, best=None, reparametrised=problem.costs)
    ceiling = PROHIBITIVE * min(problem.most_cost, known_cost)
    dual = _MessagePassing(problem, ceiling)
    costs = problem.costs
    can_overflow = bool(problem.tight_moments and problem.loads)
    if can_overflow:
        masks = problem.infeasible_values()
        costs = costs + [Term((variable,), ceiling * mask) for variable, mask in enumerate(masks)]
        if not any(mask.all() for mask in masks):
            costs += [Term(scope, ceiling * mask) for scope, mask in problem.infeasible_pairs(masks) if mask.any()]
        costs = merge_terms(costs)

    if multipliers is None or not can_overflow:
        multipliers = np.zeros(problem.moments)
    least_cost = sum(float(term.table.min()) for term in costs)
    best_multipliers = multipliers
    step_scale = 1.0
    bound = -math.inf
    reparametrised: list[Term] = []
    best: Assignment | None = None
    best_cost = math.inf
    descended: dict[Assignment, Assignment] = {}
    for iteration in track("bounding the time", range(subgradient_steps)):
        # The Lagrangian is the costs, plus the cost of the loads, minus the cost of the whole capacity.
        capacity_cost = multipliers.sum()
        dual.reset(costs + _load_costs(problem, multipliers), -float(capacity_cost))
        decoded = dual.ascend(_LATER_SWEEPS if iteration else _FIRST_SWEEPS)
        if not iteration and multipliers.any() and dual.bound < least_cost:
            # The multipliers of shorter lists, in which less fits, can be so high that no step would mend them.
            multipliers = np.zeros(problem.moments)
            dual = _MessagePassing(problem, ceiling)
            dual.reset(costs, 0.0)
            capacity_cost = 0.0
            decoded = dual.ascend(_FIRST_SWEEPS)
        if dual.bound > bound:
            bound = dual.bound
            best_multipliers = multipliers
            first, *others = dual.reparametrise()
            reparametrised = [Term(first.scope, first.table - capacity_cost), *others]
        else:
            step_scale *= _STEP_DECAY

        if decoded not in descended:
            improved = descended[decoded] = problem.descend(decoded)
            if problem.fits(improved) and problem.cost(improved) < best_cost:
                best = improved
                best_cost = problem.cost(improved)

        upper_bound = min(known_cost, best_cost, problem.most_cost * (1 + 2 * TOLERANCE))  # Past that, nothing fits.
        subgradient = problem.usage(decoded) / problem.capacity - 1
        subgradient[(multipliers == 0) & (subgradient < 0)] = 0
        if not can_overflow or not subgradient.any() or bound >= upper_bound * (1 - TOLERANCE):
            break
        # This is Polyak's step towards the best cost known, or towards a guess at it.
        target_cost = min(upper_bound, _OPTIMUM_GUESS * bound)
        step = step_scale * (target_cost - dual.bound) / (subgradient @ subgradient)
        multipliers = np.maximum(multipliers + step * subgradient, 0)
    return Relaxation(
        bound, dual.lower_bounds, best, reparametrised, best_multipliers, (*descended, *descended.values())
    )


def _load_costs(problem: Problem, multipliers: Floats) -> list[Term]:
    """Return each use of memory as a cost: its fraction of the capacity, times the multipliers for its lifetime."""
    running_total = np.concatenate([[0], np.cumsum(multipliers)]) / problem.capacity
    terms = []
    for load in problem.loads:
        cost_per_byte = running_total[load.during.stop] - running_total[load.during.start]
        if cost_per_byte:
            terms.append(Term(load.scope, load.table * cost_per_byte))
    return terms
