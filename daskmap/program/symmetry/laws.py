"""Conservation laws, and what follows from several of them.

Sums and multiples of laws hold too, so the laws of one modulus form a module over the integers. Row reduction gives it
a unique basis (Howell's form, for a cyclic group), and finds the laws that do without some axes.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from daskmap.program.box import Shape
from daskmap.program.symmetry.groups import Group

_Row = list[int]


class Law(NamedTuple):
    """A block can be nonzero only if the charges of its bands add up to the total."""

    modulus: int
    """It is 0 for U(1)."""
    charges: tuple[tuple[int, ...], ...]
    """For each axis, the charge of each band."""
    total: int

    def relabel(self, labels: Sequence[int], counts: Shape) -> "Law":
        """Return the law on axes with so many bands, where each of its own axes lies along the axis of its label."""
        charges = [(0,) * count for count in counts]
        for label, own in zip(labels, self.charges, strict=True):
            charges[label] = tuple(map(sum, zip(charges[label], own, strict=True)))
        return Law(self.modulus, tuple(charges), self.total)


Laws = tuple[Law, ...]


def close_laws(laws: Iterable[Law], group: Group) -> Laws:
    """Return the unique basis of what these laws say of a tensor that also has this group."""
    permuted = (law._replace(charges=each.apply(law.charges)) for law in laws for each in group)
    return reduce_laws(tuple(dict.fromkeys(permuted)))


@lru_cache(maxsize=1024)
def reduce_laws(laws: Laws, summed: int = 0) -> Laws:
    """Return the unique basis of the laws that hold after a sum over the `summed` last axes."""
    if not laws:
        return ()
    counts = tuple(map(len, laws[0].charges))
    kept = len(counts) - summed
    hidden_columns = sum(counts[kept:])
    bases = {}
    for modulus in _moduli(laws):
        summed_first = [law._replace(charges=law.charges[kept:] + law.charges[:kept]) for law in laws]
        bases[modulus] = _eliminate(_rows(summed_first, modulus), modulus, hidden_columns)
    return _to_laws(bases, counts[:kept])


@lru_cache(maxsize=1024)
def common_laws(first: Laws, second: Laws) -> Laws:
    """Return the laws that follow from both of these, by Zassenhaus's algorithm. They hold for a sum."""
    if not first or not second:
        return ()
    counts = tuple(map(len, first[0].charges))
    width = sum(counts) + 1
    bases = {}
    for modulus in _moduli(first + second):
        rows = [row + row for row in _rows(first, modulus)] + [row + [0] * width for row in _rows(second, modulus)]
        bases[modulus] = _eliminate(rows, modulus, width)
    return _to_laws(bases, counts)


def _moduli(laws: Laws) -> list[int]:
    """Return the moduli in use, each after all that it divides."""
    return sorted({law.modulus for law in laws}, key=lambda modulus: (modulus != 0, -modulus))


def _implies(modulus: int, other: int) -> bool:
    """Return whether a law of this modulus holds with the other too."""
    return modulus == other or (other != 0 and modulus % other == 0)


def _rows(laws: Iterable[Law], modulus: int) -> list[_Row]:
    """Return the laws that hold with this modulus as rows, which end in the total. Each first band has charge 0."""
    rows = []
    for law in laws:
        if _implies(law.modulus, modulus):
            row = [charge - axis[0] for axis in law.charges for charge in axis]
            row.append(law.total - sum(axis[0] for axis in law.charges))
            divisor = 1 if law.modulus else max(math.gcd(*row), 1)
            rows.append([entry // divisor for entry in row])
    return rows


def _to_laws(bases: dict[int, list[_Row]], counts: Shape) -> Laws:
    """Return the rows of each modulus as laws, except where those of the earlier moduli say it all."""
    bounds = list(itertools.pairwise(itertools.accumulate(counts, initial=0)))
    laws: list[Law] = []
    for modulus, rows in bases.items():
        new = [Law(modulus, tuple(tuple(row[start:stop]) for start, stop in bounds), row[-1]) for row in rows]
        if _eliminate(_rows(laws + new, modulus), modulus, 0) != _eliminate(_rows(laws, modulus), modulus, 0):
            laws += new
    return tuple(laws)


def _eliminate(rows: list[_Row], modulus: int, hidden_columns: int) -> list[_Row]:
    """Return the basis of those combinations of the rows whose first columns are zero, without these columns."""

    def combine(a: _Row, times: int, b: _Row) -> _Row:
        row = [x + times * y for x, y in zip(a, b, strict=True)]
        return [entry % modulus for entry in row] if modulus else row

    pending = [combine(row, 0, row) for row in rows]
    basis: list[_Row] = []
    while pending := [row for row in pending if any(row)]:
        column = min(next(n for n, entry in enumerate(row) if entry) for row in pending)
        # The pivot starts as the modulus, so that Euclid's algorithm ends at a divisor of it.
        pivot = [modulus * (n == column) for n in range(len(pending[0]))]
        rest = []
        for row in pending:
            while row[column]:
                pivot, row = row, combine(pivot, -(pivot[column] // row[column]), row)
            rest.append(row)
        pending = rest
        if pivot[column] < 0:
            pivot = [-entry for entry in pivot]
        if column >= hidden_columns:
            basis = [combine(row, -(row[column] // pivot[column]), pivot) for row in basis]
            basis.append(pivot)
    shortened = [row[hidden_columns:] for row in basis]
    return shortened if modulus else _clear_above_pivots(shortened)


def _clear_above_pivots(rows: list[_Row]) -> list[_Row]:
    """Return the reduced echelon form, in the least integers. A law of U(1) may be divided, so only that is unique."""
    reduced: list[_Row] = []
    for row in reversed(rows):
        for lower in reduced:
            column = next(n for n, entry in enumerate(lower) if entry)
            row = [lower[column] * x - row[column] * y for x, y in zip(row, lower, strict=True)]
        divisor = math.gcd(*row)
        reduced.insert(0, [entry // divisor for entry in row])
    return reduced
