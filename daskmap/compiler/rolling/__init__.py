"""Rolls the long sums that a Python loop has built into loops, whose body is planned once.

`for i, j in pairs: total += f(a[i], b[j], c)` leaves a sum whose terms are *alike*: they differ only in their integer
indices, their scalars and their NumPy operands. Those go into tables with an entry for each trip.

Terms stay as written inside a `fori_loop`, if the loop does not fit, or if `columns` finds that it would be wasteful.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from daskmap.compiler.rolling.columns import is_wasteful
from daskmap.compiler.rolling.likeness import Likeness, written_operands
from daskmap.compiler.rolling.loop import Link, roll
from daskmap.program.values import OpResult, Value
from daskmap.program.walk import post_order

_LONG_PROGRAM = 1000
"""A program of up to so many operations is planned as it is written."""
_LEAST_TRIPS = 8


def roll_sums(roots: Sequence[Value]) -> list[Value]:
    """Return values that equal the roots. If the program is long, the alike terms of each sum are added by a loop."""
    operands: dict[Value, Sequence[Value]] = {}
    for root in roots:
        for value, its_operands in post_order(root, written_operands, operands):
            operands[value] = its_operands
    if sum(isinstance(value, OpResult) for value in operands) <= _LONG_PROGRAM:
        return list(roots)
    rebuilt = _Roller(operands, roots).rebuild()
    return [rebuilt[root] for root in roots]


class _Roller:
    """Rebuilds a graph, which is given as the operands of each value, each after those."""

    def __init__(self, operands: dict[Value, Sequence[Value]], roots: Sequence[Value]) -> None:
        self._operands = operands
        self._readers = Counter([*roots, *(each for of_value in operands.values() for each in of_value)])
        self._likeness = Likeness()
        self._rebuilt: dict[Value, Value] = {}
        self._total_reads: dict[Value, int] = {}
        """For each link of a sum, which of its two reads is the total so far."""
        self._lengths: Counter[Value] = Counter()
        """For each link, how many lead up to it."""

    def rebuild(self) -> dict[Value, Value]:
        for value in self._operands:
            self._note_if_link(value)
        totals_so_far = {self._operands[link][read] for link, read in self._total_reads.items()}
        for value, operands in self._operands.items():
            rebuilt = [self._rebuilt[each] for each in operands]
            if rebuilt == list(operands):
                self._rebuilt[value] = value
            else:
                self._rebuilt[value] = (
                    replace(value, inputs=tuple(rebuilt)) if isinstance(value, OpResult) else rebuilt[0]
                )
            is_whole_sum = value not in totals_so_far or self._readers[value] > 1
            if is_whole_sum and self._lengths[value] >= _LEAST_TRIPS:
                self._roll_sum(value)
        return self._rebuilt

    def _note_if_link(self, value: Value) -> None:
        if not isinstance(value, OpResult) or len(value.inputs) != 2 or value.op.scalars or not value.op.addends:
            return
        lengths = {read: self._length_behind(value.inputs[read]) for read in value.op.addends}
        read = max(lengths, key=lengths.__getitem__)
        if value.inputs[read].shape == value.shape:
            self._total_reads[value] = read
            self._lengths[value] = lengths[read] + 1

    def _length_behind(self, total: Value) -> int:
        """Return how many links lead up to a total. If another value reads it too, a new sum begins there."""
        return self._lengths[total] if self._readers[total] == 1 else 0

    def _roll_sum(self, last: Value) -> None:
        links = []
        total = last
        for _ in range(self._lengths[last]):
            assert isinstance(total, OpResult)
            read = self._total_reads[total]
            links.append(Link(total.op, read, term=self._rebuilt[total.inputs[1 - read]]))
            total = total.inputs[read]
        groups = self._alike_groups(links[::-1])
        are_rolled = [_is_worth_a_loop(group) for group in groups]
        if not any(are_rolled):
            return
        total = self._rebuilt[total]
        for group, is_rolled in zip(groups, are_rolled, strict=True):
            if is_rolled:
                total = roll(group, total)
            else:
                for link in group:
                    total = link.add(total, link.term)
        self._rebuilt[last] = total

    def _alike_groups(self, links: Sequence[Link]) -> list[list[Link]]:
        """Return the links in groups of alike ones. They change places only if the rounding depends on the plan."""

        def kind_of(link: Link) -> Hashable:
            return link.op, link.op.kernel, link.total_read, self._likeness.number_of(link.term)

        if not all(self._likeness.depends_on_a_merge(link.term) for link in links):
            return [list(run) for _, run in itertools.groupby(links, kind_of)]
        by_kind: defaultdict[Hashable, list[Link]] = defaultdict(list)
        for link in links:
            by_kind[kind_of(link)].append(link)
        return list(by_kind.values())


def _is_worth_a_loop(links: Sequence[Link]) -> bool:
    return len(links) >= _LEAST_TRIPS and not is_wasteful(tuple(link.term for link in links))
