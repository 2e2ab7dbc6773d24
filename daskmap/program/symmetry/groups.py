"""Groups of signed permutations of a tensor's axes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from daskmap.errors import check_limit

Item = TypeVar("Item")


class Permutation(NamedTuple):
    """The claim that `x.transpose(axes) == sign * x`."""

    axes: tuple[int, ...]
    sign: int

    def apply(self, items: Sequence[Item]) -> tuple[Item, ...]:
        """Given an item for each axis, such as its index or its band, return them in the transposed order."""
        return tuple([items[axis] for axis in self.axes])


Group = tuple[Permutation, ...]
"""All the elements in ascending order, which puts the identity first."""


def trivial_group(rank: int) -> Group:
    return (Permutation(tuple(range(rank)), 1),)


def generate(rank: int, generators: Iterable[Permutation]) -> Group:
    """Return the group of these permutations. It has some with both signs if only zero has them all."""
    elements = set(trivial_group(rank))
    needed: list[Permutation] = []
    for generator in generators:
        if generator in elements:
            continue
        needed.append(generator)
        newest = set(elements)
        while newest:
            products = {Permutation(b.apply(a.axes), a.sign * b.sign) for a in newest for b in needed}
            newest = products - elements
            elements |= newest
            check_limit("permutations in one symmetry", len(elements))
    return tuple(sorted(elements, key=lambda each: (each.axes, -each.sign)))


def generators_of(group: Group) -> list[Permutation]:
    """Return a few elements from which all the others follow."""
    generators: list[Permutation] = []
    reached = {group[0]}
    for each in group:
        if each not in reached:
            generators.append(each)
            reached = set(generate(len(each.axes), generators))
    return generators


def least_image(group: Group, indices: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """Return the first of the orders into which the group takes these indices, and the sign that goes with it."""
    return min((each.apply(indices), each.sign) for each in group)


def is_contradictory(group: Group) -> bool:
    """Return whether it says that `x == -x`."""
    return Permutation(group[0].axes, -1) in group


def subgroup(group: Group, keeps: Callable[[Permutation], bool]) -> Group:
    """Return the elements that pass a test, which must hold for all products of those that pass it."""
    return tuple(filter(keeps, group))


def stabiliser(group: Group, items: Sequence[object]) -> Group:
    """Return the elements that only exchange axes with equal items."""
    return subgroup(group, lambda each: each.apply(items) == tuple(items))


def relabel(group: Group, labels: Sequence[int | None]) -> Group:
    """Return the group once each axis is that of its label. Axes with None go, and must not mix with others."""
    kept = sorted((label, axis) for axis, label in enumerate(labels) if label is not None)
    numbers = {axis: number for number, (_, axis) in enumerate(kept)}
    elements = (Permutation(tuple(numbers[each.axes[axis]] for _, axis in kept), each.sign) for each in group)
    return subgroup_without_contradictions(generate(len(kept), elements))


def extend(group: Group, labels: Sequence[int], rank: int) -> Group:
    """Return the group on more axes, among which its own have these labels. It leaves the others in place."""

    def extended(permutation: Permutation) -> Permutation:
        moves = dict(zip(labels, permutation.apply(labels), strict=True))
        return Permutation(tuple(moves.get(axis, axis) for axis in range(rank)), permutation.sign)

    return tuple(sorted(map(extended, group)))


def subgroup_without_contradictions(group: Group) -> Group:
    """Return the group. If it says that the tensor is zero, return its positive elements, which then hold too."""
    return subgroup(group, lambda each: each.sign > 0) if is_contradictory(group) else group
