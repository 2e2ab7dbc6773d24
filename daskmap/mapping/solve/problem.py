"""The mapping problem with tensors forgotten: pick one value for each variable, at least cost, within capacity.

A variable stands for a step, and its values for that step's candidate mappings. Costs are seconds, and loads are bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskmap.mapping.space.grids import Bools, Floats
from daskmap.program.items import Ints
from daskmap.program.lifetimes import peak_with, totals_by_step

Assignment = tuple[int, ...]
"""A value for each variable."""

TOLERANCE = 1e-6
"""Costs closer than this, relatively, count as equal."""
PROHIBITIVE = 1e3
"""A cost of this many times that of a whole assignment stands in for infinity, where sums must stay finite."""

_PROPAGATION_PASSES = 3
_REPAIR_PASSES = 6
_PRICE_GROWTH = 4
_DESCENT_PASSES = 4


@dataclass(frozen=True, slots=True)
class Term:
    """A table with an axis for each of its variables, in ascending order. The bounds take only terms on one or two."""

    scope: tuple[int, ...]
    table: Floats
    during: range = range(0)
    """For a load, the moments at which it is on."""
    least: float = 0.0
    """For a load, the least that it could be for values that the table lacks."""

    def at(self, assignment: Sequence[int]) -> float:
        return float(self.table[tuple(assignment[variable] for variable in self.scope)])

    def along(self, variable: int, assignment: Sequence[int]) -> Floats:
        """Return the entry for each value of one variable, while the others keep their assigned ones."""
        key = tuple(slice(None) if each == variable else assignment[each] for each in self.scope)
        return self.table[key]

    def restrict(self, values: Sequence[Sequence[int] | Ints]) -> "Term":
        """Return the term over just these values of each variable."""
        kept = np.ix_(*(values[variable] for variable in self.scope))
        return Term(self.scope, self.table[kept], self.during, self.least)


def merge_terms(terms: Sequence[Term]) -> list[Term]:
    """Add up the terms that have the same scope."""
    tables: dict[tuple[int, ...], Floats] = {}
    for term in terms:
        tables[term.scope] = tables[term.scope] + term.table if term.scope in tables else term.table
    return [Term(scope, table) for scope, table in tables.items()]


@dataclass(frozen=True)
class Problem:
    """Costs to minimise, and loads to keep within a capacity.

    A moment stands for the time of a step. At each, the loads that are on must sum to at most `capacity`.
    """

    sizes: tuple[int, ...]
    """The number of values of each variable."""
    costs: list[Term]
    """No two have the same scope, and each variable has one to itself. An infinite entry forbids its values."""
    loads: list[Term]
    capacity: float

    @cached_property
    def moments(self) -> int:
        return max((term.during.stop for term in self.loads), default=1)

    def cost(self, assignment: Assignment) -> float:
        return sum(term.at(assignment) for term in self.costs)

    @property
    def is_forbidden(self) -> bool:
        """Whether some term alone rules out every assignment."""
        return any(np.isinf(term.table).all() for term in self.costs)

    @cached_property
    def most_cost(self) -> float:
        """An upper bound on the cost of any assignment that is not forbidden."""
        tables = (term.table for term in self.costs)
        return sum(float(np.max(table, where=np.isfinite(table), initial=0)) for table in tables)

    def cost_by_value(self, variable: int, assignment: Sequence[int]) -> Floats:
        """Return the cost of a variable's terms for each of its values, while the others keep their assigned ones."""
        costs, _ = self._terms_by_variable[variable]
        return sum((term.along(variable, assignment) for term in costs), np.zeros(self.sizes[variable]))

    def usage(self, assignment: Sequence[int], loads: Sequence[Term] | None = None) -> Floats:
        """Return the total of the loads, or of just these, at each moment."""
        loads = self.loads if loads is None else loads
        return totals_by_step(((term.during, term.at(assignment)) for term in loads), self.moments)

    def fits(self, assignment: Assignment) -> bool:
        return bool(self.usage(assignment).max() <= self.capacity)

    @cached_property
    def tight_moments(self) -> list[int]:
        """The moments at which some assignment might not fit."""
        most = self._sum_by_moment([term.table.max() for term in self.loads])
        return np.flatnonzero(most > self.capacity).tolist()

    def _sum_by_moment(self, amounts: Sequence[float]) -> Floats:
        """Sum an amount for each load over the moments at which that load is on."""
        durations = (term.during for term in self.loads)
        return totals_by_step(zip(durations, amounts, strict=True), self.moments)

    @cached_property
    def _terms_by_variable(self) -> list[tuple[list[Term], list[Term]]]:
        """For each variable, the costs and the loads that depend on it."""

        def group(terms: list[Term]) -> list[list[Term]]:
            groups: list[list[Term]] = [[] for _ in self.sizes]
            for term in terms:
                for variable in term.scope:
                    groups[variable].append(term)
            return groups

        return list(zip(group(self.costs), group(self.loads), strict=True))

    def infeasible_values(self) -> list[Bools]:
        """Return, for each value of each variable, whether it overflows even if all else takes the least it can."""
        masks = [np.zeros(size, bool) for size in self.sizes]
        for _ in range(_PROPAGATION_PASSES):
            least_loads = []
            excesses: list[list[tuple[range, Floats]]] = [[] for _ in self.sizes]
            for term in self.loads:
                marginals = _min_marginals(term, masks)
                least = marginals[0].min()
                least_loads.append(least)
                for variable, marginal in zip(term.scope, marginals, strict=True):
                    excesses[variable].append((term.during, marginal - least))
            least_usage = self._sum_by_moment(least_loads)
            for mask, excess in zip(masks, excesses, strict=True):
                mask |= peak_with(least_usage, excess) > self.capacity
            if any(mask.all() for mask in masks):
                break
        return masks

    def infeasible_pairs(self, masks: Sequence[Bools]) -> Iterator[tuple[tuple[int, ...], Bools]]:
        """Yield scopes of two variables, each with the pairs of values that overflow however little all else takes.

        The `masks` have the values that are known to be infeasible. A load on a pair is tested at its last moment.
        """
        least_loads = [float(_min_marginals(term, masks)[0].min()) for term in self.loads]
        least_usage = self._sum_by_moment(least_loads)
        excesses: dict[tuple[int, ...], list[tuple[Term, float]]] = {}
        for term, least in zip(self.loads, least_loads, strict=True):
            excesses.setdefault(term.scope, []).append((term, least))

        def excess(scope: tuple[int, ...], moment: int) -> Any:
            return sum(term.table - least for term, least in excesses.get(scope, ()) if moment in term.during)

        tight = set(self.tight_moments)
        for scope, moment in dict.fromkeys((term.scope, term.during.stop - 1) for term in self.loads):
            if len(scope) == 2 and moment in tight:
                first, second = (np.ravel(excess((variable,), moment)) for variable in scope)
                yield scope, excess(scope, moment) + first[:, None] + second > self.capacity - least_usage[moment]

    def descend(self, start: Assignment) -> Assignment:
        """Improve an assignment by changing one variable at a time: first until it fits, then to cost less.

        Overflow has a price that rises with each pass. So the cheapest ways to save memory are taken first.
        """
        assignment = list(start)
        usage = self.usage(start)
        price = self.cost(start) / len(start) / self.capacity
        for _ in range(_REPAIR_PASSES if math.isfinite(price) else 0):
            if usage.max() <= self.capacity:
                break
            self._improve_each(assignment, usage, price)
            price *= _PRICE_GROWTH
        for _ in range(_DESCENT_PASSES):
            before = list(assignment)
            self._improve_each(assignment, usage, math.inf)
            if assignment == before:
                break
        return tuple(assignment)

    def _improve_each(self, assignment: list[int], usage: Floats, price: float) -> None:
        """Give each variable in turn its best value, and update `assignment` and `usage` in place.

        `price` is the cost of one unit of overflow at one moment.
        """
        for variable, (_, loads) in enumerate(self._terms_by_variable):
            if self.sizes[variable] == 1:
                continue
            cost = self.cost_by_value(variable, assignment)
            if loads:
                start = min(term.during.start for term in loads)
                stop = max(term.during.stop for term in loads)
                usage_by_value = np.repeat(usage[start:stop, None], len(cost), axis=1)
                for term in loads:
                    change = term.along(variable, assignment) - term.at(assignment)
                    usage_by_value[term.during.start - start : term.during.stop - start] += change
                overflow = np.maximum(usage_by_value - self.capacity, 0).sum(axis=0)
                if math.isfinite(price):
                    cost = cost + price * overflow
                else:
                    least_overflow = overflow.min(where=np.isfinite(cost), initial=np.inf)
                    cost = np.where(overflow == least_overflow, cost, np.inf)
            if cost.min() < cost[assignment[variable]]:
                assignment[variable] = int(cost.argmin())
                if loads:
                    usage[start:stop] = usage_by_value[:, assignment[variable]]

    def restrict(self, values: Sequence[Sequence[int] | Ints]) -> "Problem":
        """Return the problem over just these values of each variable."""
        costs = [term.restrict(values) for term in self.costs]
        loads = [term.restrict(values) for term in self.loads]
        return Problem(tuple(map(len, values)), costs, loads, self.capacity)


def unrestrict(assignment: Assignment, values: Sequence[Ints]) -> Assignment:
    """Turn an assignment of a problem that was restricted to these values into one of the whole problem."""
    return tuple(int(kept[position]) for kept, position in zip(values, assignment, strict=True))


def _min_marginals(term: Term, masks: Sequence[Bools]) -> list[Floats]:
    """Return, for each of the term's variables, the least entry for each value. Masked values count as infinite."""
    if len(term.scope) == 1:
        return [np.where(masks[term.scope[0]], np.inf, term.table)]
    first, second = term.scope
    table = np.where(masks[first][:, None] | masks[second], np.inf, term.table)
    return [table.min(axis=1), table.min(axis=0)]
