"""The mapping problem with tensors forgotten: pick one value for each variable, at least cost, within capacity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskmap.mapping.space.grids import Bools, Floats
from daskmap.program.items import Ints
from daskmap.program.lifetimes import peak_with, totals_by_step

Assignment = tuple[int, ...]

TOLERANCE = 1e-6
"""Costs closer than this, relatively, count as equal."""


@dataclass(frozen=True, slots=True)
class Term:
    """A table with an axis for each of one or two variables, in ascending order."""

    scope: tuple[int, ...]
    table: Floats
    during: range = range(0)

    def at(self, choice: Sequence[int]) -> float:
        return float(self.table[tuple(choice[variable] for variable in self.scope)])

    def along(self, variable: int, choice: Sequence[int]) -> Floats:
        return self.table[tuple(slice(None) if each == variable else choice[each] for each in self.scope)]

    def restricted(self, values: Sequence[Sequence[int] | Ints]) -> "Term":
        return Term(self.scope, self.table[np.ix_(*(values[variable] for variable in self.scope))], self.during)


def merge_terms(terms: Sequence[Term]) -> list[Term]:
    """One term for each scope."""
    tables: dict[tuple[int, ...], Floats] = {}
    for term in terms:
        tables[term.scope] = tables[term.scope] + term.table if term.scope in tables else term.table
    return [Term(scope, table) for scope, table in tables.items()]


@dataclass(frozen=True)
class Problem:
    """There are as many moments as variables. At each, the loads that are on must sum to at most `capacity`."""

    sizes: tuple[int, ...]
    costs: list[Term]
    """One for each scope, and one at least for each variable alone. Infinity forbids."""
    loads: list[Term]
    capacity: float

    def cost(self, choice: Assignment) -> float:
        return sum(term.at(choice) for term in self.costs)

    @property
    def is_forbidden(self) -> bool:
        """Whether some term alone rules out every choice."""
        return any(np.isinf(term.table).all() for term in self.costs)

    @cached_property
    def most_cost(self) -> float:
        """Of any choice that is not forbidden."""
        return sum(float(np.max(term.table, where=np.isfinite(term.table), initial=0)) for term in self.costs)

    def usage(self, choice: Sequence[int]) -> Floats:
        return self._by_moment([term.at(choice) for term in self.loads])

    def fits(self, choice: Assignment) -> bool:
        return bool(self.usage(choice).max() <= self.capacity)

    @cached_property
    def tight_moments(self) -> list[int]:
        """Those at which some choice might not fit."""
        most = self._by_moment([term.table.max() for term in self.loads])
        return np.flatnonzero(most > self.capacity).tolist()

    def _by_moment(self, values: Sequence[float]) -> Floats:
        return totals_by_step(zip((term.during for term in self.loads), values, strict=True), len(self.sizes))

    @cached_property
    def _touching(self) -> list[tuple[list[Term], list[Term]]]:
        touching: list[tuple[list[Term], list[Term]]] = [([], []) for _ in self.sizes]
        for kind, terms in enumerate((self.costs, self.loads)):
            for term in terms:
                for variable in term.scope:
                    touching[variable][kind].append(term)
        return touching

    def impossible(self) -> list[Bools]:
        """For each value of each variable, whether it overflows even if all else takes the least that it can."""
        masks = [np.zeros(size, bool) for size in self.sizes]
        for _ in range(3):
            least = [self._least(term, masks) for term in self.loads]
            usage = self._by_moment([lows[0].min() for lows in least])
            extra: list[list[tuple[range, Floats]]] = [[] for _ in self.sizes]
            for term, lows in zip(self.loads, least, strict=True):
                for variable, low in zip(term.scope, lows, strict=True):
                    extra[variable].append((term.during, low - lows[0].min()))
            for mask, own in zip(masks, extra, strict=True):
                mask |= peak_with(usage, own) > self.capacity
            if any(mask.all() for mask in masks):
                break
        return masks

    @staticmethod
    def _least(term: Term, masks: list[Bools]) -> list[Floats]:
        """For each of the term's variables, its least entry for each value, among the values not masked."""
        if len(term.scope) == 1:
            return [np.where(masks[term.scope[0]], np.inf, term.table)]
        table = np.where(masks[term.scope[0]][:, None] | masks[term.scope[1]], np.inf, term.table)
        return [table.min(axis=1), table.min(axis=0)]

    def polished(self, start: Assignment) -> Assignment:
        """Change one variable at a time: first to overflow less, then to cost less."""
        choice, usage = list(start), self.usage(start)
        for _ in range(4):
            before = list(choice)
            for variable, (costs, loads) in enumerate(self._touching):
                cost = np.sum([term.along(variable, choice) for term in costs], axis=0)
                if loads:
                    first, last = min(t.during.start for t in loads), max(t.during.stop for t in loads)
                    after = np.repeat(usage[first:last, None], len(cost), axis=1)
                    for term in loads:
                        change = term.along(variable, choice) - term.at(choice)
                        after[term.during.start - first : term.during.stop - first] += change
                    overflow = np.where(np.isinf(cost), np.inf, np.maximum(after - self.capacity, 0).sum(axis=0))
                    cost = np.where(overflow == overflow.min(), cost, np.inf)
                if cost.min() < cost[choice[variable]]:
                    choice[variable] = int(cost.argmin())
                    if loads:
                        usage[first:last] = after[:, choice[variable]]
            if choice == before:
                break
        return tuple(choice)

    def restricted(self, values: Sequence[Sequence[int] | Ints]) -> "Problem":
        costs, loads = ([term.restricted(values) for term in terms] for terms in (self.costs, self.loads))
        return Problem(tuple(map(len, values)), costs, loads, self.capacity)
