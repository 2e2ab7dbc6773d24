"""Indexing of symmetric tensors, for keys that pick positions along each axis on its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daskmap.kernels.indexing.positions import check_bounds
from daskmap.ops.indexing.keys import Key, Selector, parse_key
from daskmap.ops.movement import reshape
from daskmap.ops.symmetry.nodes import Node, Symmetric, number_long_axes
from daskmap.ops.symmetry.regathering import regather
from daskmap.program.box import Shape
from daskmap.program.items import Ints
from daskmap.program.symmetry.banding import Banding
from daskmap.program.symmetry.groups import Group, relabel, stabiliser
from daskmap.program.symmetry.selection import Selection
from daskmap.program.symmetry.structure import BlockStructure, PositionLaw
from daskmap.program.values import View


def getitem(tensor: Symmetric, key: Any) -> Symmetric | View | None:
    """Return `tensor[key]` for slices, integers, one list, or the lists of `numpy.ix_`. Otherwise return None."""
    parsed = parse_key(key, tensor.shape)
    found = _positions_of(parsed, tensor.shape)
    if found is None:
        return None
    positions, order = found
    by_node_axis = {own: positions[axis] for axis, own in enumerate(tensor.axes) if own is not None}
    repeats_unit_axis = any(len(positions[axis]) != 1 for axis, own in enumerate(tensor.axes) if own is None)
    if repeats_unit_axis or not all(map(len, by_node_axis.values())):
        return None
    return take(tensor.node, by_node_axis).select([None if axis is None else tensor.axes[axis] for axis in order])


def _positions_of(key: Key, shape: Shape) -> tuple[list[Ints], list[int | None]] | None:
    """Return the positions that a key takes along each axis, and the axis that each of the result's comes from."""
    positions: list[Ints] = []
    order: list[int | None] = []
    for entry in key.basic:
        if not isinstance(entry, int):
            order.append(None if entry is None else len(positions))
        if entry is not None:
            positions.append(np.atleast_1d(np.arange(shape[len(positions)])[entry]))
    for number, selector in enumerate(key.selectors):
        listed = _outer_list(selector, number, len(key.selectors))
        axis = order[selector.axis]
        if listed is None or axis is None:
            return None
        if len(listed):
            check_bounds(int(listed.min()), int(listed.max()), shape[axis], axis)
        positions[axis] = positions[axis][listed]
    selected = [order[each.axis] for each in key.selectors]
    others = [axis for axis in order if axis is None or axis not in selected]
    return positions, [*others[: key.place], *selected, *others[key.place :]]


def _outer_list(selector: Selector, number: int, count: int) -> Ints | None:
    """Return the positions in one of so many selectors, if it is a NumPy array that varies only along its own axis."""
    array = selector.array
    if not isinstance(array, np.ndarray) or array.ndim != count or array.size != array.shape[number]:
        return None
    if selector.is_mask:
        return np.flatnonzero(array) if count == 1 else None
    return array.ravel()


def take(node: Node, positions: Mapping[int, Ints]) -> Symmetric | View:
    """Return the elements at these positions along each axis. A single element is dense."""
    old = node.structure
    changed = {axis: each for axis, each in positions.items() if not np.array_equal(each, np.arange(old.extents[axis]))}
    if not changed:
        return Symmetric.of(node)
    shape = tuple(len(positions[axis]) for axis in range(old.rank))
    laws = [
        law._replace(charges=tuple(own[positions[axis]] for axis, own in enumerate(law.charges)))
        for law in old.position_laws
    ]
    group = stabiliser(old.group, [positions[axis].tobytes() for axis in range(old.rank)])
    unchanged = {axis: banding for axis, banding in enumerate(old.bandings) if axis not in changed}
    new = structure_without_unit_axes(shape, laws, group, unchanged)
    axes = number_long_axes(shape)
    stored = regather("select", Selection.of(old, new.with_unit_axes(axes), changed), node.stored())
    return Symmetric(Node(new, node.dtype, stored), axes) if new.rank else reshape(View.of(stored), shape)


def structure_without_unit_axes(
    shape: Shape, laws: Sequence[PositionLaw], group: Group, given: Mapping[int, Banding] | None = None
) -> BlockStructure:
    """Return the structure of a tensor's other axes. They have their usual bandings, or else those `given`."""
    numbers = number_long_axes(shape)
    long = [axis for axis, number in enumerate(numbers) if number is not None]
    shortened = [
        PositionLaw(
            law.modulus,
            tuple(law.charges[axis] for axis in long),
            law.total - sum(int(own[0]) for own in law.charges if len(own) == 1),
        )
        for law in (laws if long else ())
    ]
    bandings = {number: given[axis] for number, axis in enumerate(long) if given and axis in given}
    return BlockStructure.of_positions(
        tuple(shape[axis] for axis in long), shortened, relabel(group, numbers), bandings
    )
