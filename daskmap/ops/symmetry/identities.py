"""Finds the permutations that a sum or a product has because of how it was made.

`x + x.T` is symmetric, whatever `x` is. To see that, each tensor is known as a linear combination of transposed
*atoms*. An atom is an input, the result of a nonlinear function, or a product of such atoms.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from daskmap.program.box import Shape
from daskmap.program.symmetry.groups import Group, Permutation, generate, least_image, subgroup_without_contradictions

_MOST_ATOMS = 256
_MOST_COEFFICIENT_BITS = 512
_MOST_ARRANGEMENTS = 5040
_MOST_FACTORS = 12


@dataclass(frozen=True)
class Atom:
    """Atoms with equal keys have equal elements."""

    key: Hashable
    group: Group = field(compare=False)
    factors: tuple["Placed", ...] = field(default=(), compare=False)
    """Those of a product. Their indices are the product's axes, and then the summed ones."""

    @property
    def rank(self) -> int:
        return len(self.group[0].axes)


class Placed(NamedTuple):
    """An atom, with an index along each of its axes."""

    atom: Atom
    indices: Shape

    def relabel(self, labels: Sequence[int]) -> "Placed":
        return Placed(self.atom, tuple([labels[index] for index in self.indices]))

    def canonical(self) -> tuple["Placed", int]:
        """Return the first of the forms that the atom's group makes equal to this, and the sign between the two."""
        indices, sign = least_image(self.atom.group, self.indices)
        return Placed(self.atom, indices), sign


Identity = dict[Placed, Fraction]
"""A tensor as a linear combination of canonical forms, whose indices are the tensor's axes.

Its coefficients are exact, since floats that had overflowed would all be equal.
"""


def identity_of(key: Hashable, group: Group) -> Identity:
    """Return the identity of a tensor that is an atom."""
    return {Placed(Atom(key, group), group[0].axes): Fraction(1)}


def add_identities(parts: Iterable[tuple[float | Fraction, Identity, Shape]]) -> Identity:
    """Return a linear combination of tensors, each of which has an axis of the result along each of its own."""
    total: defaultdict[Placed, Fraction] = defaultdict(Fraction)
    for coefficient, identity, indices in parts:
        for placed, own in identity.items():
            canonical, sign = placed.relabel(indices).canonical()
            total[canonical] += sign * Fraction(coefficient) * own
    return dict(total)


def is_too_long(identity: Identity) -> bool:
    """Return whether a tensor with this identity had better count as an atom of its own."""
    bits = max(each.numerator.bit_length() + each.denominator.bit_length() for each in identity.values())
    return len(identity) > _MOST_ATOMS or bits > _MOST_COEFFICIENT_BITS


def _permutations_of(identity: Identity) -> Iterator[Permutation]:
    """Yield generators of the permutations that map the combination onto itself, or onto its negative."""
    by_atom = defaultdict(list)
    for placed in identity:
        by_atom[placed.atom].append(placed)
    rarest = min(by_atom.values(), key=lambda forms: len(forms) * len(forms[0].atom.group))
    first = rarest[0]
    found: set[Permutation] = set()
    for other, permutation in itertools.product(rarest, first.atom.group):
        moves = dict(zip(first.indices, permutation.apply(other.indices), strict=True))
        axes = tuple(moves[axis] for axis in range(len(moves)))
        if (
            abs(identity[other]) != abs(identity[first])
            or Permutation(axes, 1) in found
            or Permutation(axes, -1) in found
        ):
            continue
        image = add_identities([(1, identity, axes)])
        for sign in (1, -1):
            if all(identity.get(placed) == sign * coefficient for placed, coefficient in image.items()):
                yield Permutation(axes, sign)
                found = set(generate(len(axes), [*found, Permutation(axes, sign)]))
                break


def group_of(identity: Identity, rank: int, known: Group = ()) -> Group:
    """Return the group of a tensor with this identity, which has the `known` permutations too."""
    return subgroup_without_contradictions(generate(rank, [*known, *_permutations_of(identity)]))


def multiply_identities(factors: Sequence[tuple[Identity, Atom, Shape]], rank: int) -> Identity:
    """Return the identity of a product.

    Each factor has its identity, an atom that stands for all of it, and its indices. The first `rank` indices are the
    product's axes, and the others are summed.
    """
    coefficient = Fraction(1)
    atoms = []
    for identity, whole, indices in factors:
        (placed, own), *others = identity.items()
        atoms.append(Placed(whole, indices) if others else placed.relabel(indices))
        coefficient *= 1 if others else own
    flattened = _flatten(atoms, rank)
    if len(flattened) <= _MOST_FACTORS and _count_arrangements(flattened) <= _MOST_ARRANGEMENTS:
        atoms = flattened
    placed, sign = _canonical_product(atoms, rank)
    return add_identities([(sign * coefficient, {placed: Fraction(1)}, tuple(range(rank)))])


def _flatten(factors: Sequence[Placed], rank: int) -> list[Placed]:
    """Return the factors with each product among them replaced by its own factors."""
    unused = itertools.count(max([rank, *(index for each in factors for index in each.indices)]) + 1)
    flattened = []
    for placed in factors:
        inner = placed.atom.factors
        summed = len({index for each in inner for index in each.indices}) - placed.atom.rank
        labels = [*placed.indices, *itertools.islice(unused, max(summed, 0))]
        flattened += [each.relabel(labels) for each in inner] or [placed]
    return flattened


def _by_atom(factors: Sequence[Placed]) -> list[list[Placed]]:
    by_atom = defaultdict(list)
    for placed in sorted(factors, key=lambda each: hash(each.atom)):
        by_atom[placed.atom].append(placed)
    return list(by_atom.values())


def _count_arrangements(factors: Sequence[Placed]) -> int:
    orders = math.prod(math.factorial(len(equal)) for equal in _by_atom(factors))
    return orders * math.prod(len(each.atom.group) for each in factors)


def _canonical_product(factors: Sequence[Placed], rank: int) -> tuple[Placed, int]:
    """Return a product as an atom that equal products share, and the sign between the two.

    It writes the product in each way that reorders equal factors and permutes their axes, and names the indices as they
    appear. The least of those forms is the atom's key. Two ways that give it differ by a permutation of the product.
    """
    equals = _by_atom(factors)
    atoms = [each.atom for equal in equals for each in equal]
    least: Shape | None = None
    ways: set[tuple[Shape, int]] = set()
    orders = itertools.product(*map(itertools.permutations, equals))
    groups = [atom.group for atom in atoms]
    arrangements = ((order, permutations) for order in orders for permutations in itertools.product(*groups))
    for order, permutations in itertools.islice(arrangements, _MOST_ARRANGEMENTS):
        pairs = zip(itertools.chain(*order), permutations, strict=True)
        indices = [index for placed, permutation in pairs for index in permutation.apply(placed.indices)]
        appearing = dict.fromkeys(indices)
        free = tuple([index for index in appearing if index < rank])
        names = {index: name for name, index in enumerate([*free, *(each for each in appearing if each >= rank)])}
        form = tuple([names[index] for index in indices])
        if least is None or form < least:
            least, ways = form, set()
        if form == least:
            ways.add((free, math.prod(each.sign for each in permutations)))

    assert least is not None
    free, sign = min(ways)
    generators = [Permutation(tuple(map(free.index, other)), sign * other_sign) for other, other_sign in ways]
    group = subgroup_without_contradictions(generate(rank, generators))
    remaining = iter(least)
    named = tuple(Placed(atom, tuple(itertools.islice(remaining, atom.rank))) for atom in atoms)
    # A key has only a few factors, none of which is a product, or else repeated squaring would double it each time.
    if len(named) > _MOST_FACTORS // 2 or any(atom.factors for atom in atoms):
        return Placed(Atom(object(), group), free), sign
    return Placed(Atom((rank, named), group, named), free), sign
